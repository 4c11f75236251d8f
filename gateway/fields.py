"""How a JSON object becomes a typed request, and the fields that all routes share.

Each name that a caller may send is in one of three places: a field, which is honoured; `ignored`, if it cannot change
the answer; or `unsupported`, with the values that ask for nothing. Any other name is refused.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from msgspec import Meta

from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb

T = TypeVar("T")
Neutral = Mapping[str, tuple[Any, ...]]

MAX_LIST_ITEMS = 1024
MAX_NAME_CHARS = 1024

# These bounds are the wire types'. The router knows which values make sense.
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Int32 = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**32 - 1)]
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]


class Fields(msgspec.Struct, kw_only=True):
    ignored: ClassVar[frozenset[str]] = frozenset()
    unsupported: ClassVar[Neutral] = {}

    @classmethod
    def parse(cls, value: Any, path: str = "") -> Self:
        """`path` is where `value` lies in the body. A null counts as absent."""
        if not isinstance(value, dict):
            raise RequestError(f"{path or 'The body'} must be a JSON object.", path)
        honoured = {}
        for name, item in value.items():
            if name in cls.__struct_fields__:
                if item is not None:
                    honoured[name] = item
            elif name in cls.unsupported:
                _require_neutral(item, cls.unsupported[name], _join(path, name))
            elif item is not None and name not in cls.ignored:
                param = _join(path, name[:100])
                raise RequestError(f"Unknown field {param!r}.", param)
        return convert(honoured, cls, path)


class Sampling(Fields, kw_only=True):
    """At the top of an OpenAI request, and in `sampling_params` of a native one."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: Int64 | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: str | Annotated[list[str], Meta(max_length=MAX_LIST_ITEMS)] | None = None
    stop_token_ids: Annotated[list[Int64], Meta(max_length=MAX_LIST_ITEMS)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None

    unsupported: ClassVar[Neutral] = {
        "n": (1,),
        "logit_bias": ({},),
        "json_schema": (),
        "regex": (),
        "ebnf": (),
        "stop_regex": ([],),
        "custom_params": ({},),
        "spaces_between_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "use_beam_search": (False,),
    }

    def sampling_params(self, max_new_tokens: int | None) -> pb.SamplingParams:
        values = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        if self.seed is not None:
            values["seed"] = self.seed % 2**64
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        values["stop"] = [stop for stop in stops if stop]
        return pb.SamplingParams(max_new_tokens=max_new_tokens, **values)


def convert(value: Any, kind: type[T], path: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$")
        param = (path + where.removesuffix("`")).removeprefix(".")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
            param = _join(param, missing[1])
            raise RequestError(f"{param} is required.", param) from None
        raise RequestError(f"Invalid {param}: {problem[:200]}.", param) from None


def set_prompt(request: pb.GenerateRequest, prompt: str | list[Any], param: str) -> None:
    """Takes text, token ids, or a list that holds one of either."""
    if isinstance(prompt, list) and prompt and all(isinstance(item, str | list) for item in prompt):
        if len(prompt) > 1:
            raise RequestError(f"{param} holds several prompts, which is not supported; send one a request.", param)
        prompt = prompt[0]
    if isinstance(prompt, str):
        request.text = prompt
    else:
        request.input_ids.SetInParent()
        request.input_ids.ids.extend(convert(prompt, list[Int64], param))


def either(fields: Fields, name: str, synonym: str) -> Any:
    """The value of a field that has two names."""
    value, other = getattr(fields, name), getattr(fields, synonym)
    if value is not None and other is not None and value != other:
        raise RequestError(f"{name} and {synonym} differ; give only one.", synonym)
    return other if value is None else value


def _require_neutral(value: Any, neutral: tuple[Any, ...], param: str) -> None:
    # In Python, True == 1.
    if value is None or any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral):
        return
    allowed = " or ".join(msgspec.json.encode(each).decode() for each in neutral)
    raise RequestError(f"{param} is not supported{f', except as {allowed}' if neutral else ''}.", param)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
