"""One prompt's KV moved between two processes that run no model, and the limits to compare that with.

The sender is this module, run as a program.
"""

import math
import queue
import secrets
import socket
import subprocess
import sys
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
import torch

from baton.bench.limits import copy_bandwidth
from baton.bootstrap.choice import choose_transports
from baton.bootstrap.greeter import Greeter
from baton.bootstrap.room import Delivery, LinkDown
from baton.bootstrap.service import Bootstrap
from baton.bootstrap.shared_memory import NodeMemory
from baton.bootstrap.tcp import SENT_BLOCK_BYTES
from baton.bootstrap.transport import Transport, warm_up_copies
from baton.cluster.addresses import join_address, listen
from baton.cluster.errors import StartError
from baton.cluster.process import follow_parent, spawn
from baton.cluster.settings import Settings
from baton.engine.device import pick_device
from baton.prefill.shipment import Shipment
from baton.proto.bootstrap_pb2 import Join, Pages, RoomFrame
from baton.proto.cluster_pb2 import Capacity, Fingerprint
from baton.proto.node_pb2 import Peer

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}

# As in `measure_handoff`.
OnCores = Callable[[int], AbstractContextManager[None]]
Allowed = Literal["auto", "tcp", "ipc", "nixl"]


@dataclass(frozen=True)
class _Spec:
    shape: tuple[int, ...]
    number_bytes: int
    device: str
    secret: str
    listener_fd: int
    transport: Allowed


class _End:
    """A pool with room for just the prompt, and its transports."""

    def __init__(self, spec: _Spec) -> None:
        self.memory = NodeMemory(shared=spec.transport in ("auto", "ipc"))
        self.pool = self.memory.allocate_pool(spec.shape, INTEGERS[spec.number_bytes], pick_device(spec.device))
        self.events: queue.SimpleQueue[Delivery | LinkDown] = queue.SimpleQueue()
        transports = choose_transports(Settings(transport=spec.transport))(self.pool, self.memory.leases)
        self.transports = {transport.name: transport for transport in transports}
        self._secret = spec.secret
        warm_up_copies(self.pool)

    def bootstrap(self, name: str, transports: list[Transport]) -> Bootstrap:
        greeter = Greeter(name, Fingerprint(), self._secret, None)
        return Bootstrap(greeter, transports, self.memory.describe(self.pool), self.events.put)

    def fill(self, pool: torch.Tensor) -> torch.Tensor:
        return pool.random_(generator=torch.Generator(pool.device).manual_seed(0))

    def settle(self) -> None:
        if self.pool.is_cuda:
            torch.cuda.synchronize(self.pool.device)


class BareTransfer:
    """The receiving end. Each measurement is a function that runs once and returns its seconds."""

    def __init__(self, end: _End, peer: Peer, on_cores: OnCores) -> None:
        self.size_bytes = end.pool.nbytes
        self._end = end
        self._peer = peer
        self._on_cores = on_cores
        self._expected = end.fill(torch.empty_like(end.pool))

    def transfer(self, name: str) -> Callable[[], float]:
        """From the request for the pages until the last has landed."""
        end = self._end
        bootstrap = end.bootstrap("receiver", [end.transports[name]])
        layers, pages = end.pool.shape[:2]
        bootstrap.landings.open(1, range(pages), array("i", range(pages)))
        with self._on_cores(1):
            link = bootstrap.dial(self._peer)

        def timed() -> float:
            end.pool.zero_()
            end.settle()
            missing, start = layers * pages, time.perf_counter()
            link.send(RoomFrame(attempt=1, join=Join(by_layer=True)))
            while missing:
                event = end.events.get()
                if isinstance(event, LinkDown) or not event.frame.HasField("pages"):
                    cause = event.message if isinstance(event, LinkDown) else event.frame.close.message
                    raise StartError(f"the transfer over {name} failed: {cause}")
                missing -= event.frame.pages.layer_count * len(event.frame.pages.source_pages)
            elapsed_s = time.perf_counter() - start
            assert torch.equal(end.pool, self._expected), "the pages changed on their way"
            return elapsed_s

        return timed

    def limit(self, name: str) -> tuple[str, Callable[[], float]]:
        if name == "ipc":
            copy_s = 2 * self.size_bytes / copy_bandwidth(self._end.pool.device)
            return "a plain copy", lambda: copy_s
        lanes = self._end.transports[name].lanes
        return f"raw sockets x {lanes}", lambda: _raw_sockets_s(self.size_bytes, lanes, self._on_cores)


@contextmanager
def bare_transfer(
    capacity: Capacity,
    tokens: int,
    sender_device: str,
    receiver_device: str,
    on_cores: OnCores,
    transport: Allowed = "auto",
) -> Iterator[BareTransfer]:
    """For the KV of `tokens`, laid out as on the node that has this capacity."""
    page_size = capacity.fingerprint.page_size
    layers, *page_shape = map(int, capacity.fingerprint.kv_layout.split("x"))
    number_bytes = capacity.kv_bytes_per_token * page_size // (layers * math.prod(page_shape))
    with listen("127.0.0.1", 0) as listener:
        shape = (layers, -(-tokens // page_size), *page_shape)
        spec = _Spec(shape, number_bytes, sender_device, secrets.token_hex(16), listener.fileno(), transport)
        peer = Peer(id="sender", bootstrap_address=join_address(*listener.getsockname()))
        argv = [sys.executable, "-P", "-m", __name__]
        with on_cores(0):
            process = spawn(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[listener.fileno()])
    with process:
        assert process.stdin and process.stdout
        process.stdin.write(msgspec.json.encode(spec) + b"\n")
        process.stdin.flush()
        try:
            bare = BareTransfer(_End(replace(spec, device=receiver_device)), peer, on_cores)
            if not process.stdout.readline():
                raise StartError("the sending process did not start")
            yield bare
        finally:
            process.kill()


def _raw_sockets_s(size_bytes: int, lanes: int, on_cores: OnCores) -> float:
    """Host memory to host memory on loopback, with no checksum."""
    share = size_bytes // lanes
    blocks = [min(SENT_BLOCK_BYTES, share - start) for start in range(0, share, SENT_BLOCK_BYTES)]

    def send(sock: socket.socket, buffer: memoryview) -> None:
        with on_cores(0):
            for size in blocks:
                sock.sendall(buffer[:size])

    def receive(sock: socket.socket, buffer: memoryview) -> None:
        with on_cores(1):
            for size in blocks:
                sock.recv_into(buffer, size, socket.MSG_WAITALL)

    with ExitStack() as stack, listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(2 * lanes) as threads:
        ends = []
        for _ in range(lanes):
            for move, sock in (send, socket.create_connection(listener.getsockname())), (receive, listener.accept()[0]):
                ends.append((move, stack.enter_context(sock), memoryview(bytearray(b"x") * blocks[0])))
        start = time.perf_counter()
        for future in [threads.submit(*end) for end in ends]:
            future.result()
        return time.perf_counter() - start


def _send_forever() -> None:
    follow_parent()
    spec = msgspec.json.decode(sys.stdin.buffer.readline(), type=_Spec)
    end = _End(spec)
    end.fill(end.pool)
    end.settle()
    end.bootstrap("sender", list(end.transports.values())).serve(socket.socket(fileno=spec.listener_fd))
    layers, leases = len(end.pool), end.memory.leases
    pages = Pages(source_pages=range(end.pool.shape[1]), lease=leases.grant())
    print("ready", flush=True)
    while True:
        if isinstance(event := end.events.get(), Delivery):
            Shipment(event.link, event.frame.attempt, pages, layers, leases).send_up_to(layers)


if __name__ == "__main__":
    _send_forever()
