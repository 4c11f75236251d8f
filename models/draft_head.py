"""One layer that guesses a model's next state, from a token and the model's state at the position before it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from baton.kernels.batch import Batch
from baton.models.attention import Mixer
from baton.models.decoder import Decoder, DecoderConfig
from baton.models.mlp import FeedForward
from baton.models.weights import Shapes, Weights


class Head(ABC):
    """It borrows its target's embedding, and as a rule its output layer. States are [rows, hidden]."""

    attention: Mixer
    mlp: FeedForward

    def __init__(self, target: Decoder) -> None:
        self.target = target

    @abstractmethod
    def join(self, embedded: Tensor, before: Tensor) -> tuple[Tensor, Tensor | None]:
        """The layer's `x` and `residual`."""

    def state_of(self, hidden: Tensor, tapped: Tensor) -> Tensor:
        """The target's state, from its final one or from the outputs of the `tapped_layers`, side by side."""
        return hidden

    def conclude(self, x: Tensor, residual: Tensor) -> Tensor:
        return x + residual

    def logits(self, states: Tensor) -> Tensor:
        return self.target.logits(states)

    def store(self, token_ids: Tensor, before: Tensor, batch: Batch, cache: Tensor) -> tuple[Any, Tensor]:
        """Writes the tokens' KV, which in a single layer takes no attention."""
        # Position 0 follows no state, so a head was trained without it. With zeros it depends on no token.
        is_first = batch.positions[:, None] == 0
        embedded = self.target.embedding.index_select(0, token_ids).masked_fill(is_first, 0)
        return self.attention.store(*self.join(embedded, before.masked_fill(is_first, 0)), batch, cache)

    def forward(self, token_ids: Tensor, before: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        q, residual = self.store(token_ids, before, batch, cache)
        x = self.attention.output(self.attention.attend(q, batch, cache), batch)
        return self.conclude(*self.mlp(x, residual, batch))


@dataclass(frozen=True)
class HeadConfig(ABC):
    # The shape of its layer.
    layer: DecoderConfig
    # None for random weights.
    folder: Path | None

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return ()

    @abstractmethod
    def tensor_shapes(self) -> Shapes: ...

    @abstractmethod
    def tensor_name(self, stored: str) -> str | None: ...

    @abstractmethod
    def build(self, weights: Weights, rotations: Tensor, target: Decoder) -> Head: ...
