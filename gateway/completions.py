"""POST /v1/completions."""

import codecs
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar

from msgspec.json import encode

from baton.gateway.batch import copies
from baton.gateway.fields import Count, Neutral, set_prompt, split_prompts
from baton.gateway.openai import OpenAIReply, OpenAIRequest, StreamOptions
from baton.gateway.reply import Call, Json
from baton.proto import inference_pb2 as pb

DEFAULT_MAX_TOKENS = 16
PLAIN_CHOICE = b'{"index":%d,"text":%b,"token_ids":%b,"logprobs":null,"finish_reason":null}'
NAMES = {
    "max_new_tokens": "max_tokens",
    "text": "prompt",
    "input_ids": "prompt",
    "return_logprob": "logprobs",
    "top_logprobs_num": "logprobs",
    "logprob_start_len": "echo",
}


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[Any]
    logprobs: Count | None = None
    echo: bool = False
    suffix: str = ""

    unsupported: ClassVar[Neutral] = {**OpenAIRequest.unsupported, "add_special_tokens": (True,), "prompt_embeds": ()}


def translate(body: Any) -> Call:
    fields = CompletionRequest.parse(body)
    shared = fields.generate_request("cmpl-", fields.max_tokens)
    if fields.max_tokens is None:
        shared.sampling_params.default_max_new_tokens = DEFAULT_MAX_TOKENS
    shared.echo, shared.suffix = fields.echo, fields.suffix
    if fields.logprobs is not None:
        shared.return_logprob, shared.top_logprobs_num = True, fields.logprobs
        if fields.echo:
            shared.logprob_start_len = 0
    prompts = split_prompts(fields.prompt)
    requests = copies(shared, len(prompts), "prompt")
    for index, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
        set_prompt(request, [prompt], f"prompt[{index}]" if len(prompts) > 1 else "prompt")
    reply = CompletionReply(shared, fields.options(), fields.return_token_steps)
    return Call.batch(requests, reply, fields.stream, NAMES | fields.names(), shared.rid)


class CompletionReply(OpenAIReply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: pb.GenerateRequest, options: StreamOptions, with_steps: bool = False) -> None:
        super().__init__(request, options, with_steps)
        self._offsets: dict[int, _TextOffsets] = defaultdict(_TextOffsets)

    def whole_choice(self, event: pb.GenerateEvent, finish_reason: str | None) -> Json:
        return {
            "index": event.choice,
            "text": event.prompt.text + event.text,
            "token_ids": event.prompt.token_ids[:] + event.token_ids[:],
            "logprobs": self._logprobs(event) if self.with_logprobs else None,
            "finish_reason": finish_reason,
        }

    def chunk_choices(self, event: pb.GenerateEvent, finish_reason: str | None) -> list[Json]:
        # Tokens go out even with no text, which is all that a model without a tokenizer has.
        return [self.whole_choice(event, finish_reason)] if event.token_ids or event.text or finish_reason else []

    def plain_choice(self, event: pb.GenerateEvent) -> bytes:
        text, token_ids = event.text, event.token_ids[:]
        return PLAIN_CHOICE % (event.choice, encode(text), encode(token_ids)) if token_ids or text else b""

    def _logprobs(self, event: pb.GenerateEvent) -> Json:
        prompt = event.prompt
        rows = [*prompt.logprobs, *event.logprobs]
        logprobs: list[float | None] = [row.logprob for row in rows]
        tops: list[dict[str, float] | None] = [_top(row) for row in rows]
        if prompt.first_is_unscored:
            logprobs[0] = tops[0] = None
        return {
            "tokens": [_token_name(row) for row in rows],
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": prompt.text_offsets[:] + self._offsets[event.choice].add(prompt.text, event.logprobs),
        }


class _TextOffsets:
    """Where a choice's tokens start in its text. The tokens that share a character all start at it."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def add(self, echoed: str, rows: Iterable[pb.TokenLogprob]) -> list[int]:
        self._length += len(echoed)
        offsets = []
        for row in rows:
            offsets.append(self._length)
            self._length += len(self._decoder.decode(row.raw))
        return offsets


def _top(row: pb.TokenLogprob) -> dict[str, float]:
    top: dict[str, float] = {}
    for each in (*row.top, row):  # the chosen token is always listed
        top.setdefault(_token_name(each), each.logprob)
    return top


def _token_name(row: pb.TokenLogprob) -> str:
    """These are keys, so tokens that have no text of their own must still differ."""
    if not row.raw:
        return row.text or f"token_id:{row.token_id}"
    try:
        return row.raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in row.raw)
