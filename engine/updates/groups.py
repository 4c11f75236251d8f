"""The torch.distributed groups that a node shares with trainers. `receiver` holds its rank in each."""

import json
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import torch

from baton.engine.updates import receiver
from baton.engine.updates.cuda import OutOfReach
from baton.engine.updates.layout import Spec
from baton.engine.updates.staging import Staged, Staging
from baton.models.config import ModelError
from baton.proto.model_pb2 import JoinGroup

# For all ranks to join, and for each tensor to arrive.
TIMEOUT_S = 60.0
MAX_GROUPS = 8
MAX_WORLD_SIZE = 2**16
MAX_TENSOR_BYTES = 2**35
SKIP_BYTES = 2**20


class Group:
    """After a broadcast has failed, the ranks are out of step, and it refuses all others."""

    def __init__(self, name: str, device: torch.device, timeout_s: float) -> None:
        self.name = name
        self.failure: str | None = None
        self._timeout_s = timeout_s
        self._skipping: threading.Thread | None = None
        self._receiving = threading.Lock()
        self._link, theirs = socket.socketpair()
        self._link.settimeout(timeout_s)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", receiver.__name__, str(theirs.fileno()), str(device)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the node, whose end ends this
            )

    def join(self, join: JoinGroup) -> None:
        self._send(join.SerializeToString())
        self._await_message(f"all {join.world_size} ranks at {join.master_address}:{join.master_port}")

    def stage(self, specs: list[Spec], begin: Callable[[list[Spec]], Staging]) -> Staged:
        # Two readers would each get some of the bytes, and nothing says for which the trainer means them.
        if not self._receiving.acquire(blocking=False):
            raise ModelError(f"{self._fail('still waited for an update that was given up')}; make the group again")
        try:
            staging = self._receive_all(specs, begin)
        finally:
            self._receiving.release()
        return staging.finish()

    def close(self) -> None:
        self.failure = self.failure or f"group {self.name!r} was destroyed"
        self._process.kill()
        self._process.wait()
        self._link.close()

    def _receive_all(self, specs: list[Spec], begin: Callable[[list[Spec]], Staging]) -> Staging:
        if self._skipping:
            self._skipping.join()
        if self.failure:
            raise ModelError(f"{self.failure}; make the group again")
        if huge := [spec.name for spec in specs if spec.size_bytes > MAX_TENSOR_BYTES]:
            raise ModelError(f"tensor {huge[0]!r} is larger than {MAX_TENSOR_BYTES >> 30} GiB")
        awaited = deque(specs)
        self._send(json.dumps([spec.size_bytes for spec in specs]).encode())
        try:
            staging = begin(specs)
            while awaited:
                data = staging.buffer(awaited[0]) if staging.wants(awaited[0]) else None
                spec = awaited.popleft()
                self._receive(spec, None if data is None else data.numpy().data)
                if data is not None:
                    staging.add(spec, data)
        except ModelError:
            # The trainer goes on broadcasting, and would hang if nobody took the rest.
            self._skipping = threading.Thread(target=self._skip, args=(awaited,), name="baton-skip", daemon=True)
            self._skipping.start()
            raise
        return staging

    def _skip(self, specs: deque[Spec]) -> None:
        with suppress(ModelError):  # `failure` keeps it
            while specs and not self.failure:
                self._receive(specs.popleft(), None)

    def _receive(self, spec: Spec, into: memoryview | None) -> None:
        awaited = f"tensor {spec.name!r}"
        self._await_message(awaited)
        if into is not None:
            self._fill(into, awaited)
            return
        scrap = memoryview(bytearray(SKIP_BYTES))
        for offset in range(0, spec.size_bytes, SKIP_BYTES):
            self._fill(scrap[: spec.size_bytes - offset], awaited)

    def _await_message(self, awaited: str) -> None:
        length = int.from_bytes(
            self._fill(memoryview(bytearray(receiver.LENGTH_BYTES)), awaited), "little", signed=True
        )
        if length < 0:
            text = bytes(self._fill(memoryview(bytearray(-length)), awaited)).decode(errors="replace")
            raise self._fail(f"lost the trainer or another rank while waiting for {awaited} ({text})")

    def _fill(self, buffer: memoryview, awaited: str) -> memoryview:
        rest = buffer
        try:
            while rest and (count := self._link.recv_into(rest)):
                rest = rest[count:]
        except TimeoutError:
            raise self._fail(f"waited {self._timeout_s:g} s in vain for {awaited}") from None
        except OSError:
            pass
        if rest:
            raise self._fail(f"lost the trainer, or got more bytes than announced, while waiting for {awaited}")
        return buffer

    def _send(self, data: bytes) -> None:
        with suppress(OSError):  # the next read finds the cause
            receiver.send(self._link, data)

    def _fail(self, cause: str) -> ModelError:
        self.failure = self.failure or f"group {self.name!r} {cause}"
        self.close()
        return ModelError(self.failure)


class Groups:
    """Any thread may call it."""

    def __init__(self, device: torch.device, timeout_s: float = TIMEOUT_S) -> None:
        self._device = device
        self._timeout_s = timeout_s
        self._groups: dict[str, Group] = {}
        self._lock = threading.Lock()

    def join(self, request: JoinGroup) -> None:
        """Takes the rank `rank_offset`. A group of the same name is left, since its trainer may have died unseen."""
        join = self._checked(request)
        self.leave(join.group_name)
        with self._lock:
            self._groups = {name: group for name, group in self._groups.items() if not group.failure}
            if len(self._groups) >= MAX_GROUPS:
                raise ModelError(f"the node is in {MAX_GROUPS} groups already; destroy one first")
            group = self._groups[join.group_name] = Group(join.group_name, self._device, self._timeout_s)
        try:
            group.join(join)
        except ModelError:
            with self._lock:
                self._groups = {name: other for name, other in self._groups.items() if other is not group}
            raise

    def get(self, name: str) -> Group:
        if (group := self._groups.get(name)) is None:
            raise OutOfReach(f"the node is in no group {name[:80]!r}; call /init_weights_update_group first")
        return group

    def leave(self, name: str) -> bool:
        """Whether the node was in it."""
        with self._lock:
            group = self._groups.pop(name, None)
        if group:
            group.close()
        return group is not None

    def close(self) -> None:
        for name in list(self._groups):
            self.leave(name)

    def _checked(self, request: JoinGroup) -> JoinGroup:
        join = JoinGroup()
        join.CopyFrom(request)
        on_gpu = self._device.type == "cuda"
        join.backend = join.backend or ("nccl" if on_gpu else "gloo")
        if join.backend not in (("nccl", "gloo") if on_gpu else ("gloo",)):
            raise ModelError(f"backend must be gloo, or on a GPU nccl, not {join.backend[:40]!r}")
        if not (join.master_address and 0 < join.master_port < 2**16):
            raise ModelError("master_address and master_port must name where the trainer listens")
        if not 0 < join.rank_offset < join.world_size <= MAX_WORLD_SIZE:
            raise ModelError(
                f"a node cannot take rank {join.rank_offset} in a world_size of {join.world_size}: "
                f"the trainer has rank 0, and a group has at most {MAX_WORLD_SIZE}"
            )
        return join
