"""What a route makes of a request's events."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import msgspec

from baton.proto import inference_pb2 as pb

Json = dict[str, Any]

FINISH_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_ABORT: "abort"}
DONE = b"data: [DONE]\n\n"


class Reply(ABC):
    """Sees each choice as a request of its own, with `accepted` in its first event and `finish` in its last.

    `event.choice` counts through the whole batch: the first request's choices, then the second's.
    """

    @abstractmethod
    def whole(self, *events: pb.GenerateEvent) -> Any:
        """The body. There is one event for each choice, in order, into which all of its events are merged."""

    def before_merge(self, event: pb.GenerateEvent) -> None:  # noqa: B027
        """Sees each event of a whole reply as it comes, for what the merge loses: the tokens' weight versions."""

    def chunks(self, event: pb.GenerateEvent) -> list[Json]:
        """What a stream sends for an event. Those of different choices interleave."""
        raise NotImplementedError("This route has no stream.")

    def frames(self, event: pb.GenerateEvent) -> bytes:
        """`chunks`, as they are sent."""
        return frames(self.chunks(event))

    def middle_frames(self, event: pb.GenerateEvent) -> bytes:
        """The same for an event that is neither its choice's first nor its last. Nearly every token comes here."""
        return self.frames(event)

    def closing_frames(self, failure: Json | None) -> bytes:
        """A stream's end, after every choice has finished or with an error object."""
        return frames([failure]) + DONE if failure else DONE


def encoded(value: Any) -> msgspec.Raw:
    """For the parts of a large reply, which as Python objects would take ten times the memory and one long encoding."""
    return msgspec.Raw(msgspec.json.encode(value))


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
    rest_of_batch: Sequence[pb.GenerateRequest] = ()
    # The id from which the requests' own were made, if any.
    batch_rid: str = ""

    @classmethod
    def batch(
        cls, requests: Sequence[pb.GenerateRequest], reply: Reply, stream: bool, names: Mapping[str, str], rid: str
    ) -> Self:
        """`rid` is the id that the caller has for the whole."""
        return cls(requests[0], reply, stream, names, requests[1:], "" if rid == requests[0].rid else rid)

    @property
    def requests(self) -> list[pb.GenerateRequest]:
        return [self.request, *self.rest_of_batch]


def choice_ranges(requests: Sequence[pb.GenerateRequest]) -> list[range]:
    """Each request's values of `event.choice`."""
    counts = [request.sampling_params.n or 1 for request in requests]
    return [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]
