"""What the scheduler and the node know of images and audio."""

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from baton.engine.core.sequence import Sequence


class SequenceMedia(Protocol):
    def ready(self, start: int) -> bool:
        """Whether the embeddings from position `start` on are there. It begins any that are not, and forgets others."""

    def take(self, start: int, end: int, first_row: int) -> list[tuple[int, Any]]:
        """Once it is ready from `start`: the embeddings among these positions, each with its first row."""


class Encoders(Protocol):
    @property
    def busy(self) -> bool:
        """Whether an encoder may be reading the weights."""

    def new(self, sequence: "Sequence") -> SequenceMedia:
        """Raises ValueError if the job's media cannot be served."""

    def take_failed(self) -> list[tuple["Sequence", str]]:
        """Those that will never be ready, and why."""

    def forget(self) -> None:
        """Drops what is kept of earlier requests' embeddings."""


class NoEncoders:
    busy = False

    def new(self, sequence: "Sequence") -> SequenceMedia:
        raise ValueError("this model takes no images or audio")

    def take_failed(self) -> list[tuple["Sequence", str]]:
        return []

    def forget(self) -> None:
        pass
