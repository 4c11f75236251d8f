"""The requests that a keeper holds: those that are open, and the latest that have ended. Time is passed in."""

import hmac
from collections import deque
from dataclasses import dataclass

import msgspec
from google.protobuf import json_format

from baton.cluster.dump_format import UNFINISHED, Record, request_to_json
from baton.proto import inference_pb2 as pb
from baton.router.dumps import notes

RECENT_S = 300.0
MAX_RECENT_BYTES = 128 << 20


@dataclass(slots=True)
class OpenRecord:
    opened: notes.Opened
    accepted: notes.Accepted | None = None


class Lines:
    """Makes a record's line."""

    def __init__(self, router_id: str, mask_key: bytes) -> None:
        self._router_id = router_id
        self._mask_key = mask_key

    def line(self, entry: OpenRecord, end: notes.Ended | None = None) -> bytes:
        """Empty for a request that JSON cannot spell, such as one with an infinite template variable."""
        request = pb.GenerateRequest.FromString(entry.opened.request)
        end = end or notes.Ended(entry.opened.number, UNFINISHED)
        record = Record(
            rid=request.rid,
            router=self._router_id,
            traceparent=request.traceparent,
            arrived_at=entry.opened.arrived_at,
            first_token_s=end.first_token_s,
            duration_s=end.duration_s,
            outcome=end.outcome,
            error=end.error,
            resumed=request.HasField("resume"),
            weight_versions=end.weight_versions,
            adapter_digest=end.adapter_digest,
            request={},
            answers=end.answers,
        )
        if accepted := entry.accepted or (request.resume.accepted if record.resumed else None):
            record.seed, record.max_new_tokens = accepted.seed, accepted.max_new_tokens
        for name in ("rid", "traceparent", "resume"):
            request.ClearField(name)
        # Whoever knows a salt can probe a tenant's cache, and whoever knows a session's id can continue it.
        if request.cache_salt:
            request.cache_salt = self._masked(request.cache_salt)
        if session_id := request.session_params.id:
            request.session_params.id = self._masked(session_id)
            record.error = record.error and "the session's request failed"  # the router's message names the session
        try:
            record.request = request_to_json(request)
        except (ValueError, json_format.Error):
            return b""
        return msgspec.json.encode(record) + b"\n"

    def _masked(self, secret: str) -> str:
        return hmac.digest(self._mask_key, secret.encode(), "sha256")[:16].hex()


class Recent:
    """The lines of the requests that ended in the last `RECENT_S`, as far as they fit."""

    def __init__(self, max_bytes: int = MAX_RECENT_BYTES) -> None:
        self._max_bytes = max_bytes
        self._lines: deque[tuple[float, bytes]] = deque()
        self._bytes = 0
        # How many lines had to go early, by the second in which they ended.
        self._left_out: dict[int, int] = {}

    def add(self, line: bytes, now: float) -> None:
        self._lines.append((now, line))
        self._bytes += len(line)
        self._trim(now)

    def read(self, now: float) -> tuple[list[bytes], int]:
        """The lines, and how many more there would be."""
        self._trim(now)
        return [line for _, line in self._lines], sum(self._left_out.values())

    def _trim(self, now: float) -> None:
        while self._lines and (self._bytes > self._max_bytes or self._lines[0][0] < now - RECENT_S):
            ended, line = self._lines.popleft()
            self._bytes -= len(line)
            if ended >= now - RECENT_S:
                self._left_out[int(ended)] = self._left_out.get(int(ended), 0) + 1
        while self._left_out and (second := next(iter(self._left_out))) < now - RECENT_S:
            del self._left_out[second]
