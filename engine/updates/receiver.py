"""The program that holds a node's rank in a trainer's group, and passes on what rank 0 broadcasts.

It is a process of its own because gloo and NCCL end or hang a process whose peer sends the wrong size or dies. That
also leaves the node's own torch.distributed alone.

Its arguments are a socket's descriptor and the node's device. Each message, either way, is 8 bytes of length and then
the data. The node sends a `JoinGroup`, which is answered with an empty message. Then it sends lists of sizes in JSON,
and each size is answered with that many bytes. A negative length heads the text of an error, which ends the program.
"""

import json
import os
import select
import socket
import sys
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from baton.proto.model_pb2 import JoinGroup

LENGTH_BYTES = 8
POLL_S = 0.02
# The node has the deadlines, and ends this process at them.
PATIENCE = timedelta(hours=1)


class Rank:
    def __init__(self, join: JoinGroup, device: torch.device) -> None:
        self._join = join
        self._device = device if join.backend == "nccl" else torch.device("cpu")
        self._store = dist.TCPStore(join.master_address, join.master_port, join.world_size, timeout=PATIENCE)

    def connect(self) -> None:
        """Waits for rank 0, which under NCCL may only turn up at its first broadcast."""
        store, rank, size = self._group_store(), self._join.rank_offset, self._join.world_size
        # torch's stubs lack a part of these classes.
        make: Any = dist.ProcessGroupNCCL if self._join.backend == "nccl" else dist.ProcessGroupGloo
        self._backend = make(store, rank, size, PATIENCE)
        if self._join.backend == "nccl":
            torch.cuda.set_device(self._device)
            self._backend.eager_connect_single_device(self._device)

    def receive(self, size_bytes: int) -> memoryview:
        # These bits are NaN in every float, so a tensor that is shorter than announced is refused.
        data = torch.full((size_bytes,), 0xFF, dtype=torch.uint8, device=self._device)
        work = self._backend.broadcast(data, 0)
        checked_at = time.monotonic()
        while data.is_cuda and not work.is_completed():
            time.sleep(POLL_S / 100)
            if time.monotonic() > checked_at + 1:
                self._store.num_keys()  # raises once the trainer is dead, which NCCL may never notice
                checked_at = time.monotonic()
        work.wait()
        return data.cpu().numpy().data

    def _group_store(self) -> dist.Store:
        """A named group and a default one keep their keys under different prefixes. Rank 0's first key tells which."""
        name, first_key = self._join.group_name, "0/0" if self._device.type == "cpu" else "0"
        stores = [
            dist.PrefixStore(f"{group}//{self._device.type}/", self._store)
            for group in (f"{name}/{name}", "default_pg/0")
        ]
        while True:
            for store in stores:
                if store.check([first_key]):
                    return store
            time.sleep(POLL_S)


def send(link: socket.socket, data: bytes | memoryview, is_error: bool = False) -> None:
    link.sendall((-len(data) if is_error else len(data)).to_bytes(LENGTH_BYTES, "little", signed=True))
    link.sendall(data)


def _serve(link: socket.socket, device: torch.device) -> None:
    reader = link.makefile("rb")

    def message() -> bytes:
        return reader.read(int.from_bytes(reader.read(LENGTH_BYTES), "little"))

    join = JoinGroup.FromString(message())
    rank = Rank(join, device)
    if join.backend == "nccl":
        send(link, b"")
        rank.connect()
    else:
        rank.connect()
        send(link, b"")
    while sizes := message():
        for size_bytes in json.loads(sizes):
            send(link, rank.receive(size_bytes))


def _end_with_node(link: socket.socket) -> None:
    poll = select.poll()
    poll.register(link, select.POLLRDHUP)
    poll.poll()
    os._exit(0)


def main() -> None:
    link = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=_end_with_node, args=(link,), daemon=True).start()
    torch.set_num_threads(1)
    try:
        _serve(link, torch.device(sys.argv[2]))
    except RuntimeError as error:
        send(link, " ".join(f"{type(error).__name__}: {error}".split())[:300].encode(), is_error=True)
    finally:
        os._exit(1)  # a backend's destructor would wait for its peers


if __name__ == "__main__":
    main()
