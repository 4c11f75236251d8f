"""POST /tokenize and POST /detokenize. One body and one reply serve SGLang's clients and vLLM's."""

import asyncio
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from baton.client.client import Client
from baton.cluster.errors import RequestError
from baton.gateway import chat
from baton.gateway.errors import in_callers_terms
from baton.gateway.fields import Fields, Int64, Name, Neutral, convert
from baton.gateway.reply import Json
from baton.proto import inference_pb2 as pb

MAX_ITEMS = 4096
# What shapes a chat's prompt. The chat route reads these, so both count the same tokens.
CHAT_FIELDS = frozenset(
    {"messages", "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"}
    | {"add_generation_prompt", "continue_final_message"}
)


class TokenizeRequest(Fields):
    model: Name = ""
    prompt: str | Annotated[list[str], Meta(min_length=1, max_length=MAX_ITEMS)] | None = None
    add_special_tokens: bool | None = None

    ignored: ClassVar[frozenset[str]] = CHAT_FIELDS
    unsupported: ClassVar[Neutral] = {"return_token_strs": (False,), "chat_template": (), "mm_processor_kwargs": ({},)}


class DetokenizeRequest(Fields):
    tokens: list[Any]
    model: Name = ""
    skip_special_tokens: bool | None = None


async def tokenize(client: Client, body: Any) -> Json:
    fields = TokenizeRequest.parse(body)
    chat_body = {name: value for name, value in body.items() if name in CHAT_FIELDS and value is not None}
    if (fields.prompt is None) != ("messages" in chat_body):
        raise RequestError("Give exactly one of prompt and messages.", "prompt")
    if fields.prompt is None:
        if fields.add_special_tokens:
            raise RequestError(
                "add_special_tokens is for a prompt; a chat template adds its own.", "add_special_tokens"
            )
        call = await asyncio.to_thread(chat.translate, chat_body)  # its images may be large
        requests = [pb.TokenizeRequest(model=fields.model, chat=call.request.chat)]
    elif chat_body:
        raise RequestError(f"{min(chat_body)} is for messages, not for a prompt.", min(chat_body))
    else:
        texts = [fields.prompt] if isinstance(fields.prompt, str) else fields.prompt
        special = fields.add_special_tokens
        requests = [pb.TokenizeRequest(model=fields.model, text=text, add_special_tokens=special) for text in texts]
    replies = [await client.tokenize(request) for request in requests]
    tokens = [reply.token_ids[:] for reply in replies]
    limit = replies[0].context_length or None
    if isinstance(fields.prompt, list):
        return {"tokens": tokens, "count": [len(each) for each in tokens], "max_model_len": limit}
    return {"tokens": tokens[0], "count": len(tokens[0]), "max_model_len": limit}


async def detokenize(client: Client, body: Any) -> Json:
    """SGLang answers in `text` and by default skips special tokens; vLLM answers in `prompt` and keeps them."""
    fields = DetokenizeRequest.parse(body)
    is_batch = bool(fields.tokens) and isinstance(fields.tokens[0], list)
    if is_batch and len(fields.tokens) > MAX_ITEMS:
        raise RequestError(f"tokens holds more than {MAX_ITEMS} lists.", "tokens")
    items = [convert(each, list[Int64], "tokens") for each in (fields.tokens if is_batch else [fields.tokens])]

    async def texts(skip: bool) -> str | list[str]:
        requests = (pb.DetokenizeRequest(model=fields.model, token_ids=ids, skip_special_tokens=skip) for ids in items)
        try:
            found = [(await client.detokenize(request)).text for request in requests]
        except RequestError as error:
            raise in_callers_terms(error, {"token_ids": "tokens"}) from None
        return found if is_batch else found[0]

    if fields.skip_special_tokens is None:
        return {"text": await texts(skip=True), "prompt": await texts(skip=False)}
    return dict.fromkeys(("text", "prompt"), await texts(fields.skip_special_tokens))
