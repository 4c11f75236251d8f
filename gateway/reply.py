"""What a route makes of a request's events."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton.proto import inference_pb2 as pb

Json = dict[str, Any]

FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_ABORT: "abort"}


class Reply(ABC):
    """Gets each event in order, or for a whole reply, all of them merged into one."""

    @abstractmethod
    def chunks(self, event: pb.GenerateEvent) -> list[Json]: ...

    @abstractmethod
    def whole(self, event: pb.GenerateEvent) -> Json: ...


@dataclass
class Call:
    """An HTTP request, translated."""

    request: pb.GenerateRequest
    reply: Reply
    stream: bool
    # The caller's names for the request's fields, where they differ.
    names: Mapping[str, str]
