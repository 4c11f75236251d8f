"""POST /v1/completions."""

from typing import Any, ClassVar

from msgspec.json import encode

from baton.gateway.fields import Count, Neutral, set_prompt
from baton.gateway.openai import OpenAIReply, OpenAIRequest, StreamOptions
from baton.gateway.reply import Call, Json
from baton.proto import inference_pb2 as pb

DEFAULT_MAX_TOKENS = 16
PLAIN_CHOICE = b'{"index":0,"text":%b,"token_ids":%b,"logprobs":null,"finish_reason":null}'
NAMES = {
    "max_new_tokens": "max_tokens",
    "text": "prompt",
    "input_ids": "prompt",
    "return_logprob": "logprobs",
    "top_logprobs_num": "logprobs",
}


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[Any]
    logprobs: Count | None = None

    unsupported: ClassVar[Neutral] = {**OpenAIRequest.unsupported, "best_of": (1,), "suffix": ("",)}


def translate(body: Any) -> Call:
    fields = CompletionRequest.parse(body)
    request = fields.generate_request("cmpl", DEFAULT_MAX_TOKENS if fields.max_tokens is None else fields.max_tokens)
    set_prompt(request, fields.prompt, "prompt")
    request.return_logprob = fields.logprobs is not None
    request.top_logprobs_num = fields.logprobs or 0
    return Call(request, CompletionReply(request.return_logprob, fields.options()), fields.stream, NAMES)


class CompletionReply(OpenAIReply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, with_logprobs: bool, options: StreamOptions) -> None:
        super().__init__(with_logprobs, options)
        self._text_offset = 0

    def whole_choice(self, event: pb.GenerateEvent, finish_reason: str | None) -> Json:
        return {
            "index": 0,
            "text": event.text,
            "token_ids": event.token_ids[:],
            "logprobs": self._logprobs(event) if self.with_logprobs else None,
            "finish_reason": finish_reason,
        }

    def chunk_choices(self, event: pb.GenerateEvent, finish_reason: str | None) -> list[Json]:
        # Tokens go out even with no text, which is all that a model without a tokenizer has.
        return [self.whole_choice(event, finish_reason)] if event.token_ids or event.text or finish_reason else []

    def plain_choice(self, event: pb.GenerateEvent) -> bytes:
        text, token_ids = event.text, event.token_ids[:]
        return PLAIN_CHOICE % (encode(text), encode(token_ids)) if token_ids or text else b""

    def _logprobs(self, event: pb.GenerateEvent) -> Json:
        offsets, tops = [], []
        for row in event.logprobs:
            offsets.append(self._text_offset)
            self._text_offset += len(row.text)
            top: dict[str, float] = {}
            for each in (*row.top, row):  # the chosen token is always listed
                top.setdefault(_token_name(each), each.logprob)
            tops.append(top)
        return {
            "tokens": [_token_name(row) for row in event.logprobs],
            "token_logprobs": [row.logprob for row in event.logprobs],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


def _token_name(row: pb.TokenLogprob) -> str:
    """These are keys, so tokens that have no text of their own must still differ."""
    if not row.raw:
        return row.text or f"token_id:{row.token_id}"
    try:
        return row.raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in row.raw)
