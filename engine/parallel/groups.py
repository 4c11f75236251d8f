"""A rank's part in torch.distributed: NCCL on a GPU, and Gloo on a CPU.

Every call is ordered on the caller's stream, so on a GPU the host never waits, and a CUDA graph can capture it. None
has a deadline that would be reached: the node's server ends all ranks when one is lost.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from baton.engine.parallel.layout import Layout

PATIENCE = timedelta(days=1)


def open_store(listener: socket.socket, size: int) -> dist.Store:
    """Rank 0's. Left to itself, torch would listen on every address."""
    host, port = listener.getsockname()[:2]
    return dist.TCPStore(host, port, size, True, PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach())


def reach_store(host: str, port: int, size: int) -> dist.Store:
    return dist.TCPStore(host, port, size, False, PATIENCE)


class Groups:
    """All ranks make theirs at once. `own_address` is the one at which the others reach this rank."""

    def __init__(
        self, store: dist.Store, layout: Layout, rank: int, own_address: str, device: torch.device, exact: bool
    ) -> None:
        self._stage_ranks = layout.ranks_of_stage(layout.stage_of(rank))
        self._earlier, self._later = rank + layout.tp_size, rank - layout.tp_size
        # Two terms have one sum, in whichever order the library adds them.
        self._sums_in_order = exact and layout.tp_size > 2
        if device.type == "cuda":
            torch.cuda.set_device(device)
        interface = _interface_of(own_address)
        with _unless_set(
            GLOO_SOCKET_IFNAME=interface,
            NCCL_SOCKET_IFNAME=f"={interface}",  # a bare name is a prefix, so eth1 would admit eth10
            NCCL_RUNTIME_CONNECT="0",  # or each algorithm would take its buffers when a step first needs it
            TORCH_NCCL_ASYNC_ERROR_HANDLING="0",  # torch's manual asks it of those who capture collective calls
        ):
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=PATIENCE, world_size=layout.size, rank=rank, store=store)
            stages = [list(layout.ranks_of_stage(stage)) for stage in range(layout.pp_size)]
            self._stage, _ = dist.new_subgroups_by_enumeration(stages, PATIENCE)
            # torch makes each communicator at its first use, which must come before the pool's sizing and a capture.
            x = torch.zeros(1, device=device)
            self.all_reduce(x)
            self.broadcast(x)
            if self._earlier < layout.size:
                self.take_over(x)
            if self._later >= 0:
                self.hand_on(x)

    def all_reduce(self, x: Tensor) -> None:
        """In place, over the ranks of this stage."""
        if self._sums_in_order:  # a ring's order depends on where in the batch a row is
            parts = self.stack(x)
            x.copy_(sum(parts[1:], parts[0].float()))
        elif len(self._stage_ranks) > 1:
            dist.all_reduce(x, group=self._stage)

    def stack(self, x: Tensor) -> Tensor:
        """[ranks of this stage, *x.shape]"""
        stacked = x.new_empty(len(self._stage_ranks), *x.shape)
        dist.all_gather(list(stacked), x, self._stage)
        return stacked

    def broadcast(self, x: Tensor) -> None:
        """In place, from the first rank of this stage."""
        if len(self._stage_ranks) > 1:
            dist.broadcast(x, self._stage_ranks[0], self._stage)

    def take_over(self, x: Tensor) -> None:
        """Fills `x` from the rank that has this one's place in the stage before."""
        dist.recv(x, self._earlier)

    def hand_on(self, x: Tensor) -> None:
        dist.send(x, self._later)


def _interface_of(address: str) -> str:
    wanted = "127.0.0.1" if address.startswith("127.") else address
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, entries in interfaces if any(e.address.partition("%")[0] == wanted for e in entries))


@contextmanager
def _unless_set(**variables: str) -> Iterator[None]:
    """Not for good, since the process that joins a trainer's group would inherit them."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
