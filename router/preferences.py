"""--preferred-sampling-params: the operator's values for what a request leaves unset."""

import json

from google.protobuf import json_format

from baton.cluster.errors import RequestError, StartError
from baton.proto import inference_pb2 as pb
from baton.router.checks import check_ending
from baton.router.limits import check_token_ids
from baton.router.sampling import check_sampling

FLAG = "--preferred-sampling-params"
# These change the reply's form, which its caller must know, or speak for the caller.
CALLERS_OWN = ("n", "json_schema", "regex", "ebnf", "choices", "default_max_new_tokens")


class Preferences:
    def __init__(self, source: str) -> None:
        params = _parse(source)
        try:
            check_ending(params)
            check_sampling(pb.GenerateRequest(sampling_params=params))
        except RequestError as error:
            raise StartError(f"{FLAG}: {error.message}") from None
        self.json = source if params.ListFields() else ""
        # Unlike a request's own, this one gives way to a long prompt.
        self.max_new_tokens = params.max_new_tokens
        if params.HasField("max_new_tokens") and not params.max_new_tokens:
            raise StartError(f"{FLAG}: max_new_tokens must be at least 1")
        params.ClearField("max_new_tokens")
        self._params = params
        self._names = [field.name for field, _ in params.ListFields()]

    def check_model(self, vocab_size: object, has_tokenizer: bool) -> None:
        """Stops the start for a value that would fail every request. `vocab_size` is what config.json says."""
        if self._params.stop and not has_tokenizer:
            raise StartError(f"{FLAG}: stop needs a tokenizer, and the model has none")
        if not isinstance(vocab_size, int):
            return
        try:
            for name in ("stop_token_ids", "logit_bias"):
                check_token_ids(name, list(getattr(self._params, name)), vocab_size)
        except RequestError as error:
            raise StartError(f"{FLAG}: {error.message}") from None

    def apply(self, request: pb.GenerateRequest) -> None:
        """Fills the request in. Safe to call twice."""
        if not self._names or request.HasField("task"):
            return
        params, missing = request.sampling_params, pb.SamplingParams()
        missing.CopyFrom(self._params)
        for field, _ in params.ListFields():
            missing.ClearField(field.name)
        if params.custom_logit_processor not in ("", self._params.custom_logit_processor):
            missing.ClearField("custom_params_json")
        if params.HasField("max_new_tokens") and missing.min_new_tokens > params.max_new_tokens >= 0:
            missing.min_new_tokens = params.max_new_tokens
        params.MergeFrom(missing)


def _parse(source: str) -> pb.SamplingParams:
    try:
        values = json.loads(source)
    except (ValueError, RecursionError) as error:
        raise StartError(f"{FLAG} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise StartError(f"{FLAG} must be a JSON object")
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    if "custom_params" in values:
        values["custom_params_json"] = json.dumps(values.pop("custom_params"))
    params = pb.SamplingParams()
    for name, value in values.items():
        if name in CALLERS_OWN or name not in pb.SamplingParams.DESCRIPTOR.fields_by_name:
            raise StartError(f"{FLAG} cannot set {name!r}")
        try:
            json_format.ParseDict({name: value}, params)
        except (json_format.ParseError, OverflowError):
            raise StartError(f"{FLAG}: {value!r} is no value for {name}") from None
    return params
