"""What a route makes of a request's events."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from baton.proto import inference_pb2 as pb

Json = dict[str, Any]

FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_ABORT: "abort"}


class Reply(ABC):
    """Gets each event in order, or for a whole reply, all of them merged into one."""

    @abstractmethod
    def chunks(self, event: pb.GenerateEvent) -> list[Json]: ...

    @abstractmethod
    def whole(self, event: pb.GenerateEvent) -> Json: ...

    def middle_frames(self, event: pb.GenerateEvent) -> bytes:
        """The chunks of an event that is neither first nor last, as they are sent. Nearly every token comes here."""
        return frames(self.chunks(event))


def frames(chunks: list[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks])


@dataclass
class Call:
    """An HTTP request, translated."""

    request: pb.GenerateRequest
    reply: Reply
    stream: bool
    # The caller's names for the request's fields, where they differ.
    names: Mapping[str, str]
