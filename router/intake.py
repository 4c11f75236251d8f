"""Checks a request and turns it into a job for the nodes. No request value gets past here unchecked."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from baton.cluster.errors import RequestError, StartError
from baton.cluster.model_files import read_json_object
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job
from baton.router.sampling import check_sampling, read_defaults, resolve_sampling
from baton.router.tokenizer import load_tokenizer

MAX_RID_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_MESSAGES = 10_000
MAX_PROMPT_BYTES = 8 * 2**20
MAX_PRIORITY = 100
# Up to here, a loop is quicker than a call into numpy.
FEW_TOKENS = 512


@dataclass(frozen=True)
class Limits:
    """What the nodes can serve."""

    vocab_size: int
    context_length: int
    kv_tokens: int
    # What even the smallest node holds. A reply with no limit of its own stops there, so that any node can serve it.
    common_length: int = 0

    @property
    def max_length(self) -> int:
        return min(self.context_length, self.kv_tokens)


@dataclass(frozen=True)
class Prepared:
    accepted: pb.Accepted
    # Has all that is the same for every attempt.
    job: Job


class Intake:
    """Never changes once built, so any number of threads may use it."""

    def __init__(self, folder: str | Path, served_model_name: str) -> None:
        self._model_name = served_model_name
        config = read_json_object(Path(folder, "config.json"))
        generation_path = Path(folder, "generation_config.json")
        generation_config = read_json_object(generation_path) if generation_path.exists() else {}
        self._defaults = read_defaults(generation_config)
        self._default_new_tokens = generation_config.get("max_new_tokens") or sys.maxsize
        if type(self._default_new_tokens) is not int or self._default_new_tokens < 1:
            raise StartError(f"{generation_path.name}: max_new_tokens must be a positive integer")
        self._end_tokens = _end_tokens(config, "config.json") | _end_tokens(generation_config, generation_path.name)
        self.tokenizer = load_tokenizer(folder)
        if self.tokenizer and self.tokenizer.eos_token_id is not None:
            self._end_tokens.add(self.tokenizer.eos_token_id)

    def check(self, request: pb.GenerateRequest) -> None:
        """Refuses whatever can be refused without tokenising and without a node."""
        for model in (request.model, request.resume.accepted.model):
            if model and model != self._model_name:
                message = f"the model {model[:200]!r} is not served here; this cluster serves {self._model_name!r}"
                raise RequestError(message, "model", pb.ERROR_CODE_MODEL_NOT_FOUND)
        _check_prompt(request)
        _check_ending(request.sampling_params)
        check_sampling(request)
        _check_size("rid", len(request.rid), MAX_RID_CHARACTERS, "characters")
        _check_size("cache_salt", len(request.cache_salt), MAX_SALT_CHARACTERS, "characters")
        if abs(request.priority) > MAX_PRIORITY:
            message = f"priority must be from {-MAX_PRIORITY} to {MAX_PRIORITY}, not {request.priority}"
            raise RequestError(message, "priority")
        if request.HasField("resume"):
            _check_resume(request)
        if self.tokenizer is None:
            if not request.HasField("input_ids"):
                raise RequestError(
                    "this model has no tokenizer, so its prompt must be token ids", _prompt_field(request)
                )
            if request.sampling_params.stop:
                raise RequestError(
                    "this model has no tokenizer, so it takes stop_token_ids but no stop strings", "stop"
                )

    def prepare(self, request: pb.GenerateRequest, limits: Limits) -> Prepared:
        """Checks everything, and tokenises. A long prompt takes a while, so call this in a thread."""
        self.check(request)
        return self.prepare_checked(request, limits)

    def prepare_checked(self, request: pb.GenerateRequest, limits: Limits) -> Prepared:
        """The same, for a request that has passed `check`."""
        params, output_ids = request.sampling_params, request.resume.output_ids
        prompt = self._tokenize(request, limits)
        accepted = self._accept(request, len(prompt), limits)
        _check_token_ids(_prompt_field(request), request.input_ids.ids or prompt, limits.vocab_size)
        _check_token_ids("stop_token_ids", params.stop_token_ids, limits.vocab_size)
        _check_token_ids("output_ids", output_ids, limits.vocab_size)

        stop_token_ids = set(params.stop_token_ids)
        if not params.ignore_eos:
            stop_token_ids.update(token for token in self._end_tokens if 0 <= token < limits.vocab_size)
        if ended_by := stop_token_ids.intersection(output_ids):
            raise RequestError(f"the reply has ended: output_ids holds the stop token {min(ended_by)}", "output_ids")

        job = Job(
            tokens=prompt,
            prompt_length=len(prompt),
            max_length=len(prompt) + accepted.max_new_tokens,
            stop_token_ids=sorted(stop_token_ids),
            sampling=resolve_sampling(request, self._defaults, accepted.seed, limits.vocab_size),
            cache_namespace=request.cache_salt,
            priority=request.priority,
        )
        job.tokens.extend(output_ids)
        return Prepared(accepted, job)

    def _tokenize(self, request: pb.GenerateRequest, limits: Limits) -> Sequence[int]:
        if request.HasField("input_ids"):
            ids = request.input_ids.ids
            # A list is much quicker to copy from, but one that will be refused is not worth its memory.
            return ids[:] if len(ids) < limits.max_length else ids
        assert self.tokenizer is not None
        is_chat = request.HasField("chat")
        text = self.tokenizer.render_chat(request.chat) if is_chat else request.text
        fewest_tokens = len(text) // self.tokenizer.vocabulary.longest_token_bytes
        if fewest_tokens >= limits.max_length:
            size = f"the prompt has {len(text)} characters, so at least {fewest_tokens} tokens"
            raise _too_long(size, fewest_tokens + 1, limits, _prompt_field(request))
        if tokens := self.tokenizer.encode(text, add_special_tokens=not is_chat):
            return tokens
        raise RequestError("the prompt is empty once tokenised", _prompt_field(request))

    def _accept(self, request: pb.GenerateRequest, prompt_tokens: int, limits: Limits) -> pb.Accepted:
        """Makes the choices that the request left open, or takes those of the router that began it."""
        params, earlier = request.sampling_params, request.resume.accepted
        room = limits.max_length - prompt_tokens
        if room < 1:
            size = f"the prompt has {prompt_tokens} tokens and the reply needs at least 1"
            raise _too_long(size, prompt_tokens + 1, limits, _prompt_field(request))
        if request.HasField("resume"):
            if earlier.prompt_tokens != prompt_tokens:
                message = f"the prompt has {prompt_tokens} tokens, but had {earlier.prompt_tokens} when it was accepted"
                raise RequestError(message, "prompt_tokens")
            rid, seed, max_new_tokens = earlier.rid, earlier.seed, earlier.max_new_tokens
        else:
            rid = request.rid or secrets.token_hex(16)
            # 53 bits survive a JSON reader that has only doubles.
            seed = params.seed if params.HasField("seed") else secrets.randbits(53)
            default = limits.common_length - prompt_tokens if limits.common_length > prompt_tokens else room
            default = min(default, self._default_new_tokens)
            max_new_tokens = params.max_new_tokens if params.HasField("max_new_tokens") else default
        if max_new_tokens > room:
            total = prompt_tokens + max_new_tokens
            size = f"the prompt's {prompt_tokens} tokens and {max_new_tokens} new tokens make {total}"
            raise _too_long(size, total, limits, "max_new_tokens")
        return pb.Accepted(
            rid=rid, model=self._model_name, seed=seed, prompt_tokens=prompt_tokens, max_new_tokens=max_new_tokens
        )


def _end_tokens(config: Mapping[str, Any], file_name: str) -> set[int]:
    value = config.get("eos_token_id")
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise StartError(f"{file_name}: eos_token_id must be a token id or a list of them, not {value!r}")
    return set(tokens)


def _prompt_field(request: pb.GenerateRequest) -> str:
    return "messages" if request.HasField("chat") else request.WhichOneof("prompt") or "prompt"


def _check_prompt(request: pb.GenerateRequest) -> None:
    field, text, messages = _prompt_field(request), request.text, request.chat.messages
    if not request.HasField("prompt"):
        raise RequestError("the request has no prompt: give text, chat or input_ids", field)
    if not (text or messages or request.input_ids.ids):
        raise RequestError(f"the prompt is empty: {field} has nothing in it", field)
    _check_size("text", len(text.encode()), MAX_PROMPT_BYTES, "bytes")
    _check_size("messages", len(messages), MAX_MESSAGES, "items")
    _check_size("messages", request.chat.ByteSize(), MAX_PROMPT_BYTES, "bytes")
    for index, message in enumerate(messages):
        if not message.role:
            raise RequestError(f"messages[{index}] has no role", "role")


def _check_ending(params: pb.SamplingParams) -> None:
    if params.HasField("max_new_tokens") and params.max_new_tokens < 1:
        raise RequestError(f"max_new_tokens must be at least 1, not {params.max_new_tokens}", "max_new_tokens")
    _check_size("stop_token_ids", len(params.stop_token_ids), MAX_STOP_TOKEN_IDS, "ids")
    _check_size("stop", len(params.stop), MAX_STOP_STRINGS, "strings")
    for index, stop in enumerate(params.stop):
        if not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
            message = f"stop[{index}] must have from 1 to {MAX_STOP_CHARACTERS} characters, not {len(stop)}"
            raise RequestError(message, "stop")


def _check_resume(request: pb.GenerateRequest) -> None:
    resume, earlier, params = request.resume, request.resume.accepted, request.sampling_params
    if not earlier.rid:
        raise RequestError("resume needs the `accepted` record of the request's first event", "accepted")
    _check_size("rid", len(earlier.rid), MAX_RID_CHARACTERS, "characters")
    if request.rid and request.rid != earlier.rid:
        raise RequestError(f"rid is {request.rid!r}, but was accepted as {earlier.rid!r}", "rid")
    for name in ("seed", "max_new_tokens"):
        asked, accepted = getattr(params, name), getattr(earlier, name)
        if params.HasField(name) and asked != accepted:
            raise RequestError(f"{name} is {asked}, but was accepted as {accepted}", name)
    if len(resume.output_ids) >= earlier.max_new_tokens:
        message = f"the reply has ended: it has {len(resume.output_ids)} of at most {earlier.max_new_tokens} tokens"
        raise RequestError(message, "output_ids")
    if resume.cached_tokens > earlier.prompt_tokens:
        message = f"cached_tokens is {resume.cached_tokens}, but the prompt has {earlier.prompt_tokens} tokens"
        raise RequestError(message, "cached_tokens")


def _check_size(field: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise RequestError(f"{field} has {size} {unit}; the limit is {limit}", field)


def _check_token_ids(field: str, tokens: Sequence[int], vocab_size: int) -> None:
    if not tokens:
        return
    for token in _extremes(tokens):
        if not 0 <= token < vocab_size:
            message = f"token id {token} from {field} is outside the model's vocabulary, 0 to {vocab_size - 1}"
            raise RequestError(message, field)


def _extremes(tokens: Sequence[int]) -> tuple[int, int]:
    if len(tokens) <= FEW_TOKENS:
        return min(tokens), max(tokens)
    ids = np.asarray(tokens)  # protobuf fills it in one copy, with no object for each id
    return int(ids.min()), int(ids.max())


def _too_long(size: str, total_tokens: int, limits: Limits, field: str) -> RequestError:
    if total_tokens > limits.context_length:
        bound = f"the model's maximum context length is {limits.context_length} tokens"
    else:
        bound = f"the KV pool holds {limits.kv_tokens} tokens"
    return RequestError(f"{size}, but {bound}", field, pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED)
