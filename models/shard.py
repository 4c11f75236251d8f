"""Which part of a model one rank of a node computes. `cuts` says what that means for each tensor."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor
from torch.nn.functional import pad

from baton.models.config import ModelError


class Peers(Protocol):
    """A node's other ranks."""

    def all_reduce(self, x: Tensor) -> None:
        """Sums `x` over the ranks of this stage, in place."""

    def stack(self, x: Tensor) -> Tensor:
        """[ranks of this stage, *x.shape]: each one's `x`, which is contiguous."""

    def broadcast(self, x: Tensor) -> None:
        """Fills `x` from the first rank of this stage."""

    def all_gather(self, data: bytes) -> list[bytes]:
        """What each rank of the node gave, by rank. For the time of loading."""

    def call(self, rank: int, data: bytes) -> bytes:
        """Another rank's answer. For any thread of rank 0, apart from the steps."""


class Alone:
    """The peers of a node's only rank."""

    def all_reduce(self, x: Tensor) -> None:
        pass

    def stack(self, x: Tensor) -> Tensor:
        return x[None]

    def broadcast(self, x: Tensor) -> None:
        pass

    def all_gather(self, data: bytes) -> list[bytes]:
        return [data]

    def call(self, rank: int, data: bytes) -> bytes:
        raise AssertionError("there is no other rank")


@dataclass(frozen=True)
class Shard:
    """A method that takes a model's count of something returns this rank's, and refuses one that does not divide."""

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    ep_size: int = 1
    peers: Peers = field(default_factory=Alone, compare=False)

    @property
    def rank(self) -> int:
        """Counted from the last stage, so that rank 0 has the final hidden states."""
        return (self.pp_size - 1 - self.pp_rank) * self.tp_size + self.tp_rank

    @property
    def ranks(self) -> int:
        return self.pp_size * self.tp_size

    @property
    def leads(self) -> bool:
        """Whether it is the rank that samples, which holds the head and any encoder of media."""
        return self.rank == 0

    @property
    def embeds(self) -> bool:
        return self.pp_rank == self.tp_rank == 0

    @property
    def ranks_per_expert(self) -> int:
        if self.tp_size % self.ep_size:
            raise ModelError(f"--ep-size {self.ep_size} must divide --tp-size {self.tp_size}")
        return self.tp_size // self.ep_size

    def layers(self, total: int) -> range:
        """Earlier stages take the layers that are left over, since the last also has the head."""
        if total < self.pp_size:
            raise ModelError(f"--pp-size {self.pp_size} is more than the model's {total} layers")
        each, left_over = divmod(total, self.pp_size)
        return range(*(stage * each + min(stage, left_over) for stage in (self.pp_rank, self.pp_rank + 1)))

    def heads(self, total: int) -> range:
        return self.part(total, "attention heads")

    def kv_heads(self, total: int) -> range:
        """Where ranks outnumber them, neighbours hold the same one."""
        if self.tp_size % total == 0:
            first = self.tp_rank * total // self.tp_size
            return range(first, first + 1)
        if total % self.tp_size:
            raise ModelError(f"--tp-size {self.tp_size} must divide the model's {total} KV heads, or be a multiple")
        return self.part(total, "KV heads")

    def experts(self, total: int) -> range:
        return _part(total, "experts", self.tp_rank // self.ranks_per_expert, self.ep_size, "--ep-size")

    def part(self, total: int, of: str) -> range:
        return _part(total, of, self.tp_rank, self.tp_size, "--tp-size")

    def part_of_expert(self, total: int, of: str) -> range:
        parts = self.ranks_per_expert
        return _part(
            total, of, self.tp_rank % parts, parts, "--tp-size / --ep-size =" if self.ep_size > 1 else "--tp-size"
        )

    def joined(self, own: Tensor, blocks: int = 1) -> Tensor:
        """The stage's ranks' columns, in the whole model's order. Each rank has its part of `blocks` side by side."""
        return self.peers.stack(own.contiguous()).unflatten(2, (blocks, -1)).permute(1, 2, 0, 3).flatten(1)

    def as_term(self, own: Tensor) -> Tensor:
        """This rank's columns among zeros, so that a sum over the ranks joins them and rounds nothing."""
        width = own.shape[1]
        return pad(own, (self.tp_rank * width, (self.tp_size - 1 - self.tp_rank) * width))


WHOLE = Shard()


def _part(total: int, of: str, index: int, parts: int, flag: str) -> range:
    if total % parts:
        raise ModelError(f"{flag} {parts} must divide the model's {total} {of}")
    return range(total // parts * index, total // parts * (index + 1))
