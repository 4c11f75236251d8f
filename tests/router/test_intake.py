import math
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from baton.cluster.errors import RequestError, StartError
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job, Sampling
from baton.router.intake import MAX_PROMPT_BYTES, Intake, Limits
from tests.router.text_models import quick_intake, text_model, write_json, write_model

LIMITS = Limits(vocab_size=300, context_length=64, kv_tokens=128, hidden_size=2, processors=frozenset({"p"}))
BAD_JSON = ("[]", "{", "[" * 5000)
ACCEPTED = {"rid": "r", "model": "served", "seed": 5, "prompt_tokens": 3, "max_new_tokens": 4}


def request(**fields):
    """Sampling fields may be given by their own names. The prompt is three token ids unless one is given."""
    params = {name: fields.pop(name) for name in list(fields) if name in pb.SamplingParams.DESCRIPTOR.fields_by_name}
    if not {"text", "chat", "input_ids", "input_embeds", "pair"} & set(fields):
        fields["input_ids"] = {"ids": [7, 8, 9]}
    return pb.GenerateRequest(sampling_params=params, **fields)


def embeds(*rows):
    return {"columns": len(rows[0]), "data": np.array(rows, "<f4").tobytes()}


def resume(output_ids=(), **changes):
    return {"accepted": ACCEPTED | changes, "output_ids": output_ids}


def prepare(limits=LIMITS, **fields):
    return text_model("llama2").intake.prepare(request(**fields), limits)


def refusal(call, *args, **kwargs):
    with pytest.raises(RequestError) as caught:
        call(*args, **kwargs)
    return caught.value


def bare_intake(folder, **generation_config):
    write_json(folder, "config", model_type="qwen2")
    write_json(folder, "generation_config", **generation_config)
    return Intake(folder, "served")


def test_every_field_reaches_the_job():
    values = {"temperature": 0.5, "top_p": 0.25, "top_k": 9, "min_p": 0.125, "seed": 2**64 - 1}
    values |= {"presence_penalty": -2, "frequency_penalty": 2, "repetition_penalty": 1.5}
    others = {"rid": "r", "model": "served", "cache_salt": "tenant", "priority": -100, "stop_token_ids": [11]}
    prepared = prepare(max_new_tokens=4, return_logprob=True, top_logprobs_num=20, **values, **others)
    assert prepared.accepted == pb.Accepted(**ACCEPTED | {"seed": 2**64 - 1})
    assert prepared.job == Job(
        tokens=[7, 8, 9],
        prompt_length=3,
        max_length=7,
        stop_token_ids=[2, 11],
        sampling=Sampling(logprobs=True, top_logprobs=20, **values),
        cache_namespace="tenant",
        priority=-100,
    )


def test_an_unset_rid_and_seed_are_fresh_and_seed_zero_is_a_seed():
    first, second = prepare(), prepare()
    assert first.accepted.rid != second.accepted.rid
    assert first.job.sampling.seed == first.accepted.seed != second.accepted.seed
    assert prepare(seed=0).accepted.seed == 0


def test_a_resumed_request_is_the_same_job_with_a_longer_list():
    first = prepare(text="the cat")
    roomier = Limits(300, 100, 200)
    again = prepare(roomier, text="the cat", resume={"accepted": first.accepted, "output_ids": [20, 21]})
    first.job.tokens.extend([20, 21])
    assert again == first


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        *[("temperature", {"temperature": value}) for value in (-1e-9, 1e39, math.inf, math.nan)],
        *[(name, {name: value}) for name in ("top_p", "min_p") for value in (-0.1, 1.1, math.nan)],
        *[(name, {name: value}) for name in ("presence_penalty", "frequency_penalty") for value in (-math.inf, 2.1)],
        *[("repetition_penalty", {"repetition_penalty": value}) for value in (0, 1e-50, 1e39, math.nan)],
        *[(name, {name: -1}) for name in ("max_new_tokens", "min_new_tokens")],
        *[("logit_bias", {"logit_bias": {5: value}}) for value in (-101, math.inf, math.nan)],
        ("logit_bias", {"logit_bias": dict.fromkeys(range(16385), 1)}),
        *[("custom_params_json", {"custom_logit_processor": "p", "custom_params_json": text}) for text in BAD_JSON],
        ("custom_params_json", {"custom_params_json": "{}"}),
        ("n", {"n": 129}),
        ("n", {"n": 2, "session_params": {"id": "s"}}),
        ("session_params", {"session_params": {}}),
        ("token_ids_logprob", {"token_ids_logprob": [1]}),
        ("token_ids_logprob", {"token_ids_logprob": [1] * 1025, "return_logprob": True}),
        ("logprob_start_len", {"logprob_start_len": 0}),
        ("logprobs_after_temperature", {"logprobs_after_temperature": True}),
        ("suffix", {"suffix": "x"}),
        ("pair", {"pair": {"first": "a", "second": "b"}}),
        *[("input_embeds", {"input_embeds": {"columns": n, "data": bytes(m)}}) for n, m in ((0, 8), (2, 0), (2, 12))],
        ("echo", {"input_embeds": embeds([1, 2]), "echo": True}),
        ("choices", {"resume": resume() | {"choices": [{}]}}),
        *[("choices", {"n": 2, "resume": resume() | {"choices": each}}) for each in ([], [{}, {}], [{"index": 2}])],
        ("output_ids", {"n": 2, "resume": resume() | {"choices": [{"output_ids": [5] * 4}]}}),
        *[("priority", {"priority": value}) for value in (-101, 101)],
        *[("stop", {"stop": value}) for value in ([""], ["x"] * 65, ["x" * 1025])],
        ("top_k", {"top_k": -2}),
        ("top_logprobs_num", {"return_logprob": True, "top_logprobs_num": 21}),
        ("top_logprobs_num", {"top_logprobs_num": 1}),
        ("stop_token_ids", {"stop_token_ids": [1] * 1025}),
        ("rid", {"rid": "x" * 257}),
        ("cache_salt", {"cache_salt": "x" * 1025}),
        ("prompt", {"text": None}),
        ("text", {"text": ""}),
        ("text", {"text": "é" * (MAX_PROMPT_BYTES // 2 + 1)}),
        ("input_ids", {"input_ids": {}}),
        ("messages", {"chat": {}}),
        ("messages", {"chat": {"messages": [{"role": "user"}] * 10_001}}),
        ("messages", {"chat": {"messages": [{"role": "user", "name": "x" * MAX_PROMPT_BYTES}]}}),
        ("role", {"chat": {"messages": [{"content": "hi"}]}}),
        ("accepted", {"resume": {"output_ids": [5]}}),
        ("rid", {"resume": resume(), "rid": "other"}),
        ("rid", {"resume": resume(rid="x" * 257)}),
        ("seed", {"resume": resume(), "seed": 6}),
        ("max_new_tokens", {"resume": resume(), "max_new_tokens": 5}),
        ("output_ids", {"resume": resume([5] * 4)}),
        ("output_ids", {"resume": resume(max_new_tokens=0)}),
        ("cached_tokens", {"resume": resume() | {"cached_tokens": 4}}),
    ],
)
def test_a_bad_field_is_refused_by_name_without_a_node(param, fields):
    error = refusal(text_model("llama2").intake.check, request(**fields))
    assert (error.param, error.code) == (param, pb.ERROR_CODE_INVALID_REQUEST)
    assert refusal(prepare, **fields).message == error.message


@pytest.mark.parametrize(
    ("param", "number", "fields"),
    [
        *[("input_ids", token, {"input_ids": {"ids": [1, token]}}) for token in (-1, 300, 2**40)],
        *[("stop_token_ids", token, {"stop_token_ids": [token]}) for token in (-1, 300)],
        *[("logit_bias", token, {"logit_bias": {token: 1}}) for token in (-1, 300)],
        ("token_ids_logprob", 300, {"token_ids_logprob": [300], "return_logprob": True}),
        ("logprob_start_len", 4, {"logprob_start_len": 4, "return_logprob": True}),
        ("min_new_tokens", 5, {"min_new_tokens": 5, "max_new_tokens": 4}),
        ("custom_logit_processor", "installed p", {"custom_logit_processor": "q"}),
        ("input_embeds", 3, {"input_embeds": embeds([1, 2, 3])}),
        *[("input_embeds", "finite", {"input_embeds": embeds([1, value])}) for value in (math.nan, -math.inf, 1e30)],
        ("output_ids", 2, {"n": 2, "resume": resume() | {"choices": [{"output_ids": [2]}]}}),
        ("output_ids", 300, {"resume": resume([300])}),
        ("output_ids", 2, {"resume": resume([5, 2])}),
        ("prompt_tokens", 9, {"resume": resume(prompt_tokens=9)}),
        ("text", 276, {"text": "the", "limits": Limits(270, 64, 64)}),
    ],
)
def test_bad_tokens_are_refused_with_the_number(param, number, fields):
    error = refusal(prepare, **fields)
    assert error.param == param and f" {number}" in error.message


@pytest.mark.parametrize("fields", [{"model": "other"}, {"resume": resume(model="other")}])
def test_another_model_is_not_found(fields):
    error = refusal(prepare, **fields)
    assert (error.param, error.code) == ("model", pb.ERROR_CODE_MODEL_NOT_FOUND)
    assert "'other'" in error.message and "'served'" in error.message


@pytest.mark.parametrize(("limits", "bound"), [(Limits(300, 10, 99), "context"), (Limits(300, 99, 10), "KV pool")])
def test_a_request_may_fill_the_context_or_the_pool_and_no_more(limits, bound):
    assert prepare(limits).accepted.max_new_tokens == 7
    assert prepare(limits, max_new_tokens=7).job.max_length == 10
    assert prepare(limits, input_ids={"ids": [1] * 9}).accepted.max_new_tokens == 1
    for param, fields in [
        ("max_new_tokens", {"max_new_tokens": 8}),
        ("max_new_tokens", {"resume": resume(max_new_tokens=8)}),
        ("input_ids", {"input_ids": {"ids": [1] * 10}}),
    ]:
        error = refusal(prepare, limits, **fields)
        assert (error.param, error.code) == (param, pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED)
        assert bound in error.message and " 10 tokens" in error.message
    assert refusal(prepare, limits, max_new_tokens=2**63 - 1).param == "max_new_tokens"


@pytest.mark.parametrize(
    "prompt", [{"text": "a" * 999}, {"chat": {"messages": [{"role": "user", "content": "a" * 999}]}}]
)
def test_text_that_cannot_fit_is_refused_before_it_is_tokenised(prompt):
    with patch.object(text_model("llama2").intake.tokenizer, "encode", side_effect=AssertionError):
        assert refusal(prepare, **prompt).code == pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED


def test_text_made_of_the_longest_token_still_fits():
    model = text_model("qwen2")
    longest = max((model.reference.decode(token) for token in range(len(model.reference))), key=len)
    assert model.intake.prepare(request(text=longest * 63), Limits(999, 64, 64)).accepted.prompt_tokens == 63


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"temperature": 1e-40}, {"top_p": 0}, {"top_p": 1e-50}])
def test_values_that_leave_one_token_are_greedy(fields):
    assert prepare(seed=0, **fields).job.sampling == Sampling(temperature=0, top_p=1, repetition_penalty=1)


@pytest.mark.parametrize("top_k", [-1, 0, 300, 2**63 - 1])
def test_top_k_outside_the_vocabulary_is_no_limit(top_k):
    assert prepare(top_k=top_k).job.sampling.top_k == 0


def test_unset_values_come_from_the_model_and_then_are_neutral(tmp_path):
    defaults = {"temperature": 0.5, "top_p": 0.75, "top_k": 20, "min_p": 0.25, "repetition_penalty": 1.5}
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}

    def sampling(generation_config, **fields):
        return bare_intake(tmp_path, **generation_config).prepare(request(seed=0, **fields), LIMITS).job.sampling

    assert sampling(defaults) == Sampling(**defaults)
    assert sampling(defaults, **neutral) == sampling({}) == sampling({"top_k": None}) == Sampling(**neutral)
    assert sampling(defaults | {"do_sample": False}).temperature == 0
    assert sampling(defaults | {"do_sample": False}, temperature=2).temperature == 2


def test_an_unset_length_is_the_models_default_or_what_every_node_holds(tmp_path, caplog):
    def default_length(limits, **generation_config):
        return bare_intake(tmp_path, **generation_config).prepare(request(), limits).job.max_length

    prompt_length = len(request().input_ids.ids)
    assert default_length(LIMITS, max_new_tokens=7, suppress_tokens=[3]) == prompt_length + 7
    assert "suppress_tokens" in caplog.text
    assert default_length(Limits(1000, 4096, 2048, common_length=512)) == 512


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", "hot"), ("top_p", 2), ("top_k", 1.5), ("min_p", True), ("do_sample", 0), ("eos_token_id", ["x"])],
)
def test_a_bad_default_stops_the_start(tmp_path, name, value):
    with pytest.raises(StartError, match=rf"generation_config\.json: {name}"):
        bare_intake(tmp_path, **{name: value})


def test_end_tokens_come_from_both_configs_and_the_tokenizer(tmp_path):
    write_model("llama2", tmp_path)
    write_json(tmp_path, "config", model_type="llama", eos_token_id=0)
    write_json(tmp_path, "generation_config", eos_token_id=[4, 5, 151_643])
    intake = quick_intake(tmp_path)
    assert intake.prepare(request(stop_token_ids=[9]), LIMITS).job.stop_token_ids == [0, 2, 4, 5, 9]
    assert intake.prepare(request(stop_token_ids=[9], ignore_eos=True), LIMITS).job.stop_token_ids == [9]


@pytest.mark.parametrize(
    ("param", "fields"),
    [("text", {"text": "hi"}), ("messages", {"chat": {"messages": [{"role": "user"}]}}), ("stop", {"stop": ["x"]})],
)
def test_a_model_without_a_tokenizer_takes_no_text(tmp_path, param, fields):
    error = refusal(bare_intake(tmp_path).check, request(**fields))
    assert error.param == param and "no tokenizer" in error.message


def test_the_rarer_fields_reach_the_job():
    asked = {"return_logprob": True, "token_ids_logprob": [4, 4], "return_entropy": True, "return_hidden_states": True}
    asked |= {"logit_bias": {9: -100, 3: 0.5}, "custom_logit_processor": "p", "custom_params_json": "{}"}
    job = prepare(min_new_tokens=2, logprob_start_len=0, **asked).job
    sampling = job.sampling
    assert (sampling.bias_tokens, sampling.biases, sampling.listed_tokens) == ([3, 9], [0.5, -100], [4, 4])
    assert (sampling.min_new_tokens, sampling.processor, sampling.processor_params_json) == (2, "p", "{}")
    assert sampling.entropy and sampling.hidden_states and job.readout.hidden_states and job.readout.logprobs_from == 1


def test_logprobs_take_the_temperature_if_asked_whatever_the_filters():
    def taken(asked=True, **params):
        return prepare(return_logprob=True, logprobs_after_temperature=asked, **params).job.sampling.logprob_temperature

    assert taken(temperature=0.5) == taken(temperature=0.5, top_p=0) == taken(temperature=0.5, max_new_tokens=0) == 0.5
    assert taken(False, temperature=0.5) == taken(temperature=0) == taken(temperature=1e-6) == 0


def test_a_prompt_that_wants_no_token_may_fill_the_context():
    assert prepare(input_ids={"ids": [1] * 64}, max_new_tokens=0).job.max_length == 64
    assert refusal(prepare, input_ids={"ids": [1] * 65}, max_new_tokens=0).code == pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED


def test_embeddings_share_pages_only_with_their_equals():
    def namespace(*rows, **fields):
        return prepare(input_embeds=embeds(*rows), **fields).job.cache_namespace

    assert namespace([1, 2]) == namespace([1, 2]) not in (namespace([1, 3]), namespace([1, 2], cache_salt="tenant"))
    assert refusal(prepare, cache_salt=namespace([1, 2])).param == "cache_salt"


@pytest.mark.parametrize(
    ("param", "length", "fields"),
    [
        ("logprob_start_len", 30_000, {"return_logprob": True, "top_logprobs_num": 20, "logprob_start_len": 0}),
        ("return_hidden_states", 4000, {"return_hidden_states": True}),
        ("return_hidden_states", 1000, {"return_hidden_states": True, "n": 4}),
        ("max_new_tokens", 1, {"return_hidden_states": True, "max_new_tokens": 100_000}),
        ("n", 1, {"input_embeds": {"columns": 4096, "data": bytes(2**21)}, "n": 128}),
    ],
)
def test_what_would_outgrow_a_message_or_the_routers_memory_is_refused(param, length, fields):
    limits = replace(LIMITS, context_length=2**17, kv_tokens=2**17, hidden_size=4096)
    error = refusal(prepare, limits, **{"input_ids": {"ids": [1] * length}, "max_new_tokens": 1} | fields)
    assert error.param == param and "MiB" in error.message


def test_an_unknown_field_beside_the_token_ids_stays_out_of_the_job():
    asked = request(input_ids={"ids": [0, 127, 128, 299]})
    asked.input_ids.MergeFromString(Job(session="other").SerializeToString())
    job = text_model("llama2").intake.prepare(asked, LIMITS).job
    assert (job.tokens, job.session) == ([0, 127, 128, 299], "")


def test_preferred_values_come_after_the_requests_and_before_the_models(tmp_path):
    bare_intake(tmp_path, temperature=0.5, top_p=0.5, eos_token_id=2)
    preferred = '{"temperature": 0.25, "top_k": 7, "ignore_eos": true, "max_new_tokens": 62, "logit_bias": {"4": 1}}'
    intake = Intake(tmp_path, "served", preferred_sampling_params=preferred)
    assert prepare(default_max_new_tokens=5).job.max_length == 8
    job = intake.prepare(request(default_max_new_tokens=5), LIMITS).job
    assert (job.sampling.temperature, job.sampling.top_p, job.sampling.bias_tokens) == (0.25, 0.5, [4])
    assert job.max_length == 64 and not job.stop_token_ids
    job = intake.prepare(request(temperature=2, ignore_eos=False, logit_bias={5: 1}), LIMITS).job
    assert (job.sampling.temperature, job.sampling.top_k, job.sampling.bias_tokens) == (2, 7, [5])
    assert job.stop_token_ids == [2]


@pytest.mark.parametrize(
    "preferred", ["{", "[]", '{"n": 2}', '{"heat": 1}', '{"top_p": 2}', '{"top_k": "x"}', '{"stop": "x"}']
)
def test_a_bad_preference_stops_the_start(tmp_path, preferred):
    bare_intake(tmp_path)
    with pytest.raises(StartError, match="--preferred-sampling-params"):
        Intake(tmp_path, "served", preferred_sampling_params=preferred)
