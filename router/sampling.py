"""Sampling values: their ranges, the model's defaults, and the form that a kernel may trust."""

import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from baton.cluster.errors import RequestError, StartError
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Sampling
from baton.router.limits import Limits, check_size, check_token_ids


class Range(NamedTuple):
    lowest: float
    highest: float
    neutral: float


# Within these, no logit overflows float32 however the values are combined.
RANGES = {
    "temperature": Range(0, 1000, neutral=1),
    "top_p": Range(0, 1, neutral=1),
    "top_k": Range(-1, 2**63 - 1, neutral=0),
    "min_p": Range(0, 1, neutral=0),
    "presence_penalty": Range(-2, 2, neutral=0),
    "frequency_penalty": Range(-2, 2, neutral=0),
    "repetition_penalty": Range(0.01, 100, neutral=1),
}
# Keys of generation_config.json that make Transformers generate otherwise than we do.
UNAPPLIED_DEFAULTS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
)
# Below either of these, only the likeliest token is left.
GREEDY_TEMPERATURE = 1e-5
GREEDY_TOP_P = 1e-9
MAX_TOP_LOGPROBS = 20
MAX_BIAS = 100
MAX_BIASED_TOKENS = 16384
MAX_PROCESSOR_PARAMS_CHARACTERS = 65536


def read_defaults(generation_config: Mapping[str, Any]) -> dict[str, float]:
    """The value of every field that a request leaves unset."""
    defaults = {name: allowed.neutral for name, allowed in RANGES.items()}
    if unapplied := [name for name in UNAPPLIED_DEFAULTS if generation_config.get(name)]:
        logging.getLogger(__name__).warning(
            "generation_config.json sets %s, which Baton does not apply", ", ".join(unapplied)
        )
    for name in RANGES:
        if (value := generation_config.get(name)) is not None:
            if fault := _describe_fault(name, value):
                raise StartError(f"generation_config.json: {fault}")
            defaults[name] = value
    do_sample = generation_config.get("do_sample")
    if not isinstance(do_sample, bool | None):
        raise StartError(f"generation_config.json: do_sample must be true or false, not {do_sample!r}")
    if do_sample is False:
        defaults["temperature"] = 0
    return defaults


def check_sampling(request: pb.GenerateRequest) -> None:
    for name, value in _given_values(request.sampling_params).items():
        if fault := _describe_fault(name, value):
            raise RequestError(fault, name)
    params = request.sampling_params
    if params.logit_bias:
        _check_biases(params.logit_bias)
    if params.custom_params_json:
        _check_processor_params(params)
    count = request.top_logprobs_num
    if count > MAX_TOP_LOGPROBS:
        raise RequestError(f"top_logprobs_num must be at most {MAX_TOP_LOGPROBS}, not {count}", "top_logprobs_num")
    if count and not request.return_logprob:
        raise RequestError("top_logprobs_num needs return_logprob", "top_logprobs_num")
    if request.logprobs_after_temperature and not (request.return_logprob or request.return_entropy):
        field = "logprobs_after_temperature"
        raise RequestError(f"{field} needs return_logprob or return_entropy", field)


def resolve_sampling(
    request: pb.GenerateRequest, defaults: Mapping[str, float], seed: int, vocab_size: int
) -> Sampling:
    """For a request that has passed `check_sampling`."""
    values: dict[str, Any] = {**defaults, **_given_values(request.sampling_params)}
    # Whatever the filters leave, so that scoring a reply takes its temperature and nothing else.
    if request.logprobs_after_temperature and values["temperature"] >= GREEDY_TEMPERATURE:
        values["logprob_temperature"] = values["temperature"]
    if values["temperature"] < GREEDY_TEMPERATURE or values["top_p"] < GREEDY_TOP_P:
        values.update(temperature=0, top_p=1, top_k=0, min_p=0)
    values["top_k"] = int(values["top_k"]) if 0 < values["top_k"] < vocab_size else 0
    top_logprobs = min(request.top_logprobs_num, vocab_size)
    return Sampling(**values, seed=seed, logprobs=request.return_logprob, top_logprobs=top_logprobs)


def add_extras(sampling: Sampling, request: pb.GenerateRequest, limits: Limits, max_new_tokens: int) -> None:
    """Adds what few requests ask for, and checks it against the nodes."""
    params = request.sampling_params
    if least := params.min_new_tokens:
        if least > max_new_tokens:
            message = f"min_new_tokens is {least}, but the reply may have only {max_new_tokens} tokens"
            raise RequestError(message, "min_new_tokens")
        sampling.min_new_tokens = least
    if biases := params.logit_bias:
        tokens = sorted(biases)
        check_token_ids("logit_bias", tokens, limits.vocab_size)
        sampling.bias_tokens.extend(tokens)
        sampling.biases.extend(biases[token] for token in tokens)
    if listed := request.token_ids_logprob:
        check_token_ids("token_ids_logprob", listed, limits.vocab_size)
        sampling.listed_tokens.extend(listed[:])
    if name := params.custom_logit_processor:
        if name not in limits.processors:
            installed = ", ".join(sorted(limits.processors)) or "none"
            message = f"no custom_logit_processor is named {name[:200]!r}; --logit-processors has installed {installed}"
            raise RequestError(message, "custom_logit_processor")
        sampling.processor, sampling.processor_params_json = name, params.custom_params_json
    sampling.entropy, sampling.hidden_states = request.return_entropy, request.return_hidden_states


def choice_seed(seed: int, index: int) -> int:
    """Hashed, so that the choices of neighbouring seeds differ. The first choice is the reply that `n=1` gives."""
    if index == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest())


def _check_biases(biases: Mapping[int, float]) -> None:
    check_size("logit_bias", len(biases), MAX_BIASED_TOKENS, "tokens")
    for token, bias in biases.items():
        if not abs(bias) <= MAX_BIAS:
            raise RequestError(f"logit_bias[{token}] must be from {-MAX_BIAS} to {MAX_BIAS}, not {bias}", "logit_bias")


def _check_processor_params(params: pb.SamplingParams) -> None:
    field, source = "custom_params_json", params.custom_params_json
    check_size(field, len(source), MAX_PROCESSOR_PARAMS_CHARACTERS, "characters")
    if not params.custom_logit_processor:
        raise RequestError(f"{field} needs custom_logit_processor", field)
    try:
        is_object = isinstance(json.loads(source), dict)
    except (ValueError, RecursionError):
        is_object = False
    if not is_object:
        raise RequestError(f"{field} must hold a JSON object", field)


def _given_values(params: pb.SamplingParams) -> dict[str, float]:
    return {field.name: value for field, value in params.ListFields() if field.name in RANGES}


def _describe_fault(name: str, value: Any) -> str:
    """Empty if the value is allowed."""
    lowest, highest, _ = RANGES[name]
    in_range = type(value) in (int, float) and lowest <= value <= highest  # NaN is in no range
    if name == "top_k":
        return "" if in_range and value == int(value) else f"top_k must be a whole number, -1 or more, not {value!r}"
    return "" if in_range else f"{name} must be a number from {lowest} to {highest}, not {value!r}"
