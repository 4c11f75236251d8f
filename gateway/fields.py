"""How a JSON object becomes a typed request, and the fields that all routes share.

Each name that a caller may send is in one of three places: a field, which is honoured; `ignored`, if it cannot change
the answer; or `unsupported`, with the values that ask for nothing. Any other name is refused.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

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

# Fields that go into `SamplingParams` as they are.
PLAIN_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop_token_ids", "ignore_eos", "skip_special_tokens"),
)
FORMS = {
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "ebnf",
    "choices": "choices",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "ebnf",
    "guided_choice": "choices",
}
STRUCTURED_OUTPUTS = {"json": "json_schema", "regex": "regex", "grammar": "ebnf", "choice": "choices"}
ANY_OBJECT = '{"type":"object"}'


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
                if isinstance(item, float) and item.is_integer():  # in JSON, 40.0 is 40
                    honoured[name] = int(item)
                elif item is not None:
                    honoured[name] = item
            elif name in cls.unsupported:
                _require_neutral(item, cls.unsupported[name], _join(path, name))
            elif item is not None and name not in cls.ignored:
                param = _join(path, name[:100])
                raise RequestError(f"Unknown field {param!r}.", param)
        return convert(honoured, cls, path)


class StructuredOutputs(Fields):
    """vLLM's way to ask for a form."""

    json: str | dict[str, Any] | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    # There is one grammar library, and nothing to fall back to.
    ignored: ClassVar[frozenset[str]] = frozenset({"disable_fallback"})
    unsupported: ClassVar[Neutral] = {
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
        "whitespace_pattern": (),
        "structural_tag": (),
    }


class Form(NamedTuple):
    """The form that a reply must have."""

    # The caller's field, and the one in `SamplingParams`.
    param: str
    kind: str
    value: Any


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
    include_stop_str_in_output: bool | None = None
    n: Annotated[int, Meta(ge=1, le=2**32 - 1)] = 1
    min_new_tokens: Int64 | None = None
    min_tokens: Int64 | None = None
    logit_bias: dict[str, float] | None = None
    custom_params: dict[str, Any] | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    choices: list[str] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: list[str] | None = None
    structured_outputs: dict[str, Any] | None = None

    unsupported: ClassVar[Neutral] = {
        "stop_regex": ([],),
        "spaces_between_special_tokens": (True,),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "structural_tag": (),
        "guided_decoding_backend": ("auto", "guidance"),
        "guided_whitespace_pattern": (),
    }

    def sampling_params(self, max_new_tokens: int | None) -> pb.SamplingParams:
        values = {name: value for name in PLAIN_SAMPLING if (value := getattr(self, name)) is not None}
        params = pb.SamplingParams(
            max_new_tokens=max_new_tokens,
            min_new_tokens=either(self, "min_new_tokens", "min_tokens"),
            no_stop_trim=either(self, "no_stop_trim", "include_stop_str_in_output"),
            **values,
        )
        if self.n > 1:
            params.n = self.n
        if self.seed is not None:
            params.seed = self.seed % 2**64
        if self.stop:
            params.stop.extend(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        if self.logit_bias:
            params.logit_bias.update({_token_id(key): bias for key, bias in self.logit_bias.items()})
        if self.custom_params:
            params.custom_params_json = json_text(self.custom_params)
        if forms := self.forms():
            _set_form(params, forms)
        return params

    def forms(self) -> list[Form]:
        """Every one that the caller has asked for."""
        forms = [Form(name, kind, value) for name, kind in FORMS.items() if (value := getattr(self, name)) is not None]
        if self.structured_outputs:
            asked = StructuredOutputs.parse(self.structured_outputs, "structured_outputs")
            for name, kind in STRUCTURED_OUTPUTS.items():
                if (value := getattr(asked, name)) is not None:
                    forms.append(Form(f"structured_outputs.{name}", kind, value))
            if asked.json_object:
                forms.append(Form("structured_outputs.json_object", "json_schema", ANY_OBJECT))
        return forms

    def names(self) -> dict[str, str]:
        """For `Call.names`."""
        names = {form.kind: form.param for form in self.forms()}
        names["custom_params_json"] = "custom_params"
        if self.min_tokens is not None:
            names["min_new_tokens"] = "min_tokens"
        return names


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


def json_text(value: str | dict[str, Any]) -> str:
    """A string is taken to be JSON already."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def split_prompts(prompt: str | list[Any]) -> list[Any]:
    """Takes text, token ids, or a list of either."""
    if isinstance(prompt, list) and prompt and all(isinstance(item, str | list) for item in prompt):
        return prompt
    return [prompt]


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


def _set_form(params: pb.SamplingParams, forms: list[Form]) -> None:
    (param, kind, value), *others = forms
    if others:
        raise RequestError(f"{param} and {others[0].param} each give the reply a form; give only one.", others[0].param)
    if kind == "choices":
        params.choices.CopyFrom(pb.Choices(texts=value))
    else:
        setattr(params, kind, json_text(value))


def _token_id(key: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", key):
        raise RequestError(f"logit_bias has the key {key[:100]!r}, which is not a token id.", "logit_bias")
    return int(key)


def _require_neutral(value: Any, neutral: tuple[Any, ...], param: str) -> None:
    # In Python, True == 1.
    if value is None or any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral):
        return
    allowed = " or ".join(msgspec.json.encode(each).decode() for each in neutral)
    raise RequestError(f"{param} is not supported{f', except as {allowed}' if neutral else ''}.", param)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
