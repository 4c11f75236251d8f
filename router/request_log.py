"""What a router logs of its requests: each failover, and if asked, each arrival and end."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct

from baton.cluster.logs import about
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job
from baton.router.choice import Choice
from baton.router.observers import Observer
from baton.router.open_request import OpenRequest
from baton.router.tokenizer import Tokenizer

METADATA, PARAMETERS, CUT_TEXT, EVERYTHING = range(4)
CUT_CHARS = 2048
# A character may take a token for each of its bytes.
CUT_TOKENS = 4 * CUT_CHARS
# Fields that are no parameters: the prompt, what the caller has received, its cache's salt and its session's id.
CONTENT = frozenset(
    {"text", "input_ids", "input_embeds", "pair", "suffix", "messages", "tools", "chat_template_kwargs"}
    | {"media", "resume", "cache_salt", "id", "rid", "traceparent"}
)

log = logging.getLogger(__name__)
requests_log = logging.getLogger("baton.requests")


@dataclass(slots=True)
class _Logged:
    is_in_session: bool
    tokenized_at: float | None = None
    attempts: int = 0
    nodes: dict[str, None] = field(default_factory=dict)
    versions: dict[str, None] = field(default_factory=dict)
    completion_tokens: int = 0
    outputs: list[dict[str, Any]] = field(default_factory=list)


class RequestLog(Observer):
    """`enabled` and `level` may change at any time. Only a request whose arrival was logged has its end logged."""

    def __init__(self, tokenizer: Tokenizer | None, enabled: bool = False, level: int | None = None) -> None:
        self.enabled = enabled
        self.level = CUT_TEXT if level is None else level
        self._tokenizer = tokenizer
        self._open: dict[OpenRequest, _Logged] = {}
        requests_log.setLevel(logging.INFO)  # these were asked for, whatever --log-level says

    def on_open(self, request: OpenRequest, message: pb.GenerateRequest) -> None:
        if not self.enabled:
            return
        self._open[request] = _Logged(message.HasField("session_params"))
        fields: dict[str, Any] = {"prompt_kind": message.WhichOneof("prompt"), "bytes": message.ByteSize()}
        if message.HasField("resume"):
            fields["resumed"] = True
        if self.level == EVERYTHING:
            fields["request"] = _plain(message, is_whole=True)
        elif self.level >= PARAMETERS:
            fields["request"] = _plain(message, is_whole=False) | (_prompt(message) if self.level == CUT_TEXT else {})
        requests_log.info("request arrived", extra=about(request.rid, request.traceparent, **fields))

    def on_run(self, request: OpenRequest, message: pb.GenerateRequest) -> None:
        if logged := self._open.get(request):
            logged.tokenized_at = time.monotonic()

    def on_attempt(self, request: OpenRequest, choice: Choice, job: Job) -> None:
        journal = choice.journal
        assert journal.attempt is not None
        nodes = journal.attempt.placement.nodes
        if journal.cause != "new":
            level = logging.INFO if journal.cause == "failover" else logging.DEBUG
            names, ids = " and ".join(node.id for node in nodes), about(request.rid, request.traceparent)
            log.log(level, "%s: %s; the request goes on at %s", journal.cause, journal.cause_details, names, extra=ids)
        if logged := self._open.get(request):
            logged.attempts += 1
            logged.versions[journal.version] = None
            logged.nodes.update(dict.fromkeys(node.id for node in nodes))

    def on_finish(self, request: OpenRequest, choice: Choice) -> None:
        if logged := self._open.get(request):
            self._add_output(logged, choice, choice.completion_tokens)

    def on_end(self, request: OpenRequest) -> None:
        if not ((logged := self._open.pop(request, None)) and self.enabled):
            return
        for choice in request.choices:
            self._add_output(logged, choice, len(choice.journal.job.tokens) - choice.journal.job.prompt_length)
        now = time.monotonic()
        times = {"tokenize_s": logged.tokenized_at, "first_token_s": request.first_token_at, "total_s": now}
        fields: dict[str, Any] = {
            "outcome": request.outcome,
            "prompt_tokens": request.accepted.prompt_tokens,
            "cached_tokens": request.cached_tokens,
            "completion_tokens": logged.completion_tokens,
            **{name: round(at - request.arrived, 6) for name, at in times.items() if at},
            "attempts": logged.attempts,
            "nodes": list(logged.nodes),
            "weight_versions": list(logged.versions),
        }
        if request.accepted.adapter_digest:
            fields["adapter"] = request.accepted.model
        if self.level >= PARAMETERS and logged.tokenized_at:
            fields["seed"] = request.accepted.seed
        if self.level >= CUT_TEXT:
            # An error may quote the prompt, or a session's id, with which anyone could continue that session.
            if request.error and (self.level == EVERYTHING or not logged.is_in_session):
                fields["error"] = request.error.message[: None if self.level == EVERYTHING else CUT_CHARS]
            fields["outputs"] = logged.outputs
        requests_log.info("request ended", extra=about(request.rid, request.traceparent, **fields))

    def _add_output(self, logged: _Logged, choice: Choice, count: int) -> None:
        logged.completion_tokens += count
        if self.level < CUT_TEXT:
            return
        job, is_whole = choice.journal.job, self.level == EVERYTHING
        tokens = job.tokens[job.prompt_length : job.prompt_length + (count if is_whole else min(count, CUT_TOKENS))]
        most = None if is_whole else CUT_CHARS
        output: dict[str, Any] = {"index": choice.index}
        if self._tokenizer:
            output["text"] = self._tokenizer.decode(tokens, skip_special_tokens=False)[:most]
        if is_whole or not self._tokenizer:
            output["token_ids"] = tokens[:most]
        logged.outputs.append(output)


def _prompt(message: pb.GenerateRequest) -> dict[str, Any]:
    """The prompt's start, as one text however many parts it has."""
    if message.HasField("input_ids"):
        return {"input_ids": message.input_ids.ids[:CUT_CHARS]}
    if message.HasField("chat"):
        turns = message.chat.messages[:CUT_CHARS]
        parts = (f"{turn.role}: {turn.content}{''.join(turn.parts[:CUT_CHARS])}" for turn in turns)
    else:
        parts = (part for part in (message.text, message.suffix, message.pair.first, message.pair.second) if part)
    return {"text": "\n".join(part[:CUT_CHARS] for part in parts)[:CUT_CHARS]}


def _plain(value: Any, is_whole: bool) -> Any:
    """As JSON's types. Unless `is_whole`, without `CONTENT`, and with each text and list cut."""
    most = None if is_whole else CUT_CHARS
    match value:
        case Struct():
            return MessageToDict(value)
        case Message():
            kept = ((each.name, held) for each, held in value.ListFields() if is_whole or each.name not in CONTENT)
            return {name: _plain(held, is_whole) for name, held in kept}
        case str():
            return value[:most]
        case bytes():
            return f"{len(value)} bytes"
        case float() if not math.isfinite(value):
            return str(value)
        case int() | float():
            return value
    if hasattr(value, "items"):
        return {key: _plain(value[key], is_whole) for key in list(value)[:most]}
    return [_plain(each, is_whole) for each in value[:most]]
