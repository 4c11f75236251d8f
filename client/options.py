"""From plain Python values to a request."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

from baton.client.media import media_input
from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE

# A message or a tool, as OpenAI's API spells it.
Json = Mapping[str, Any]
Prompt = str | Sequence[int] | Sequence[Json] | pb.GenerateRequest

TOOL_CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}
GRAMMARS = ("json_schema", "regex", "ebnf", "choices")
MEDIA_OPTIONS = {"image_data": MEDIA_KIND_IMAGE, "audio_data": MEDIA_KIND_AUDIO}
# By a part's type: its kind, and the key of its source.
MEDIA_PARTS = {
    "image_url": (MEDIA_KIND_IMAGE, "url"),
    "audio_url": (MEDIA_KIND_AUDIO, "url"),
    "input_audio": (MEDIA_KIND_AUDIO, "data"),
}


class Options(TypedDict, total=False):
    """Most are the fields of the same name in proto/inference.proto. None counts as absent."""

    max_new_tokens: int | None
    min_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    skip_special_tokens: bool
    no_stop_trim: bool
    json_schema: str | Json
    regex: str
    ebnf: str
    choices: Sequence[str]
    custom_logit_processor: str
    custom_params: Json

    rid: str
    traceparent: str
    # A loaded adapter's name.
    lora_path: str | None
    cache_salt: str
    priority: int
    data_parallel_rank: int | None
    suffix: str
    # A file's bytes, its base64 or a URL, for each placeholder in a prompt of text or token ids.
    image_data: bytes | str | Sequence[bytes | str] | None
    audio_data: bytes | str | Sequence[bytes | str] | None
    return_logprob: bool
    top_logprobs_num: int
    logprob_start_len: int
    token_ids_logprob: Sequence[int]
    logprobs_after_temperature: bool
    return_entropy: bool
    return_hidden_states: bool
    # A session's id, and the rid of the request in it that this one continues.
    session: str
    after: str | None

    tools: Sequence[Json]
    tool_choice: Literal["auto", "none", "required"] | Json
    parallel_tool_calls: bool
    chat_template_kwargs: Json
    continue_final_message: bool
    add_generation_prompt: bool
    separate_reasoning: bool

    timeout_s: float | None


def build_request(prompt: Prompt, options: Options, n: int = 1) -> pb.GenerateRequest:
    """`options` are laid over a prompt that is a request already."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}")
    given = {name: value for name, value in options.items() if value is not None and name != "timeout_s"}
    if len(grammars := [name for name in GRAMMARS if name in given]) > 1:
        raise RequestError(f"{grammars[0]} and {grammars[1]} each give the reply a form; give only one.", grammars[1])
    if "after" in given and "session" not in given:
        raise RequestError("after needs a session.", "after")
    if n < 1:
        raise RequestError("n must be at least 1.", "n")
    request = pb.GenerateRequest()
    for name, value in {"prompt": prompt, **given, **({"n": n} if n > 1 else {})}.items():
        try:
            part = _part(name, value)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise RequestError(f"Invalid {name}: {error!r}.", name) from None
        if name != "prompt" and part.HasField("chat") and not request.HasField("chat"):
            raise RequestError(f"{name} needs a prompt of messages.", name)
        request.MergeFrom(part)
    return request


def _part(name: str, value: Any) -> pb.GenerateRequest:
    if name == "prompt":
        return _prompt(value)
    fields = _wire_fields(name, value)
    for holder, kind in (("sampling_params", pb.SamplingParams), ("chat", pb.Chat)):
        if all(field in kind.DESCRIPTOR.fields_by_name for field in fields):
            fields = {holder: fields}
            break
    return pb.GenerateRequest(**fields)


def _wire_fields(name: str, value: Any) -> dict[str, Any]:
    match name:
        case "stop" if isinstance(value, str):
            return {name: [value]}
        case "json_schema" if not isinstance(value, str):
            return {name: json.dumps(value)}
        case "choices":
            return {name: {"texts": [value] if isinstance(value, str) else value}}
        case "custom_params":
            return {"custom_params_json": json.dumps(value)}
        case "session" | "after":
            return {"session_params": {"id" if name == "session" else "rid": value}}
        case "image_data" | "audio_data":
            sources = [value] if isinstance(value, bytes | str) else value
            return {"media": [media_input(MEDIA_OPTIONS[name], source, name) for source in sources]}
        case "tools":
            return {name: [_tool(**tool.get("function", tool)) for tool in value]}
        case "tool_choice" if isinstance(value, str):
            return {name: TOOL_CHOICES[value]}
        case "tool_choice":
            return {name: pb.TOOL_CHOICE_NAMED, "tool_name": value.get("function", value)["name"]}
    return {name: value}


def _prompt(prompt: Prompt) -> pb.GenerateRequest:
    if isinstance(prompt, pb.GenerateRequest):
        return prompt
    if isinstance(prompt, str):
        return pb.GenerateRequest(text=prompt)
    if len(prompt) and isinstance(prompt[0], Mapping):
        return pb.GenerateRequest(chat=pb.Chat(messages=[_message(each) for each in cast(Sequence[Json], prompt)]))
    return pb.GenerateRequest(input_ids=pb.TokenIds(ids=cast(Sequence[int], prompt)))


def _message(message: Json) -> pb.ChatMessage:
    fields = {name: value for name, value in message.items() if value is not None}
    if not isinstance(fields.get("content", ""), str):
        fields |= _parts(fields.pop("content"))
    fields["tool_calls"] = [{"id": call.get("id"), **call["function"]} for call in fields.get("tool_calls", ())]
    return pb.ChatMessage(**fields)


def _parts(content: Sequence[Json]) -> dict[str, Any]:
    texts: list[str] = []
    media = []
    for part in content:
        if (name := part.get("type")) not in MEDIA_PARTS:
            texts.append(part["text"])
            continue
        (kind, key), held = MEDIA_PARTS[name], part[name]
        source, detail = (held[key], held.get("detail")) if isinstance(held, Mapping) else (held, part.get("detail"))
        media.append({"input": media_input(kind, source, name, detail), "after_texts": len(texts)})
    return {"parts": texts, "media": media}


def _tool(parameters: Json | None = None, **fields: Any) -> pb.Tool:
    return pb.Tool(parameters_json="" if parameters is None else json.dumps(parameters), **fields)
