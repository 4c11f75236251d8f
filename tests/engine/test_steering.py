"""Biases, bans, masks, processors and the further readings of a row, on each path of the sampling kernels."""
# ruff: noqa: F811

import numpy as np
import pytest
import torch

from baton.cluster.errors import StartError
from baton.engine.core.sequence import Sequence, Status
from baton.engine.processors import load_processors
from baton.engine.sampler import Sampler
from baton.kernels import sampling, sampling_triton
from baton.kernels.sampling import NO_EXTRAS, ROW
from baton.proto.node_pb2 import Job, Sampling
from tests.engine.test_sampler import VOCAB, draw, last_span, path, span_of, tokens_of  # noqa: F401
from tests.kernels.paths import device_of, random

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


def steered_span(output=(), stop_token_ids=(), **options):
    sampling = Sampling(**{"top_p": 1, **options})
    job = Job(tokens=[0, *output], prompt_length=1, stop_token_ids=stop_token_ids, sampling=sampling)
    return last_span(Sequence(job, now=0))


def test_biases_and_bans_move_the_pick_but_not_its_logprob(path):
    logits = torch.zeros(VOCAB)
    logits[[7, 2400, 9]] = torch.tensor([1e30, 3, 2])
    many = {"bias_tokens": [*range(1500, 2100), 7], "biases": [0.5] * 599 + [3.25, 100]}
    spans = [
        steered_span([1], [7], min_new_tokens=2),
        steered_span([1, 1], [7], min_new_tokens=2),
        steered_span([], [7], min_new_tokens=1, logprobs=True, **many),
        # The penalty comes first: 2 / 2 + 1.5 loses to 3, and 2 / 2 + 2.5 wins, as (2 + 2.5) / 2 would not.
        steered_span([9], [7], min_new_tokens=9, repetition_penalty=2, bias_tokens=[9], biases=[1.5]),
        steered_span([9], [7], min_new_tokens=9, repetition_penalty=2, bias_tokens=[9], biases=[2.5]),
    ]
    samples = draw(path, logits, spans)
    assert [sampled.token for sampled in samples] == [2400, 7, 2099, 2400, 9]
    assert samples[2].logprob == pytest.approx(-1e30)


def test_a_mask_draws_as_if_the_other_tokens_did_not_exist(path):
    filters = [(0, 0, 1), (1, 0, 1), (1, 50, 0.9), (1, 2, 1), (1e-20, 0, 0.5), (1e30, 3, 1)]
    rows = np.zeros(len(filters), ROW)
    rows["inverse_temperature"], rows["top_k"], rows["top_p"] = zip(*filters, strict=True)
    rows["seed"], rows["log_min_p"] = range(len(rows)), -np.inf
    # Few, and for every other row all in the second block.
    allowed = np.random.default_rng(0).random((len(rows), 2528)) < 0.01
    allowed[::2, :2048] = allowed[:, VOCAB:] = False
    extras = NO_EXTRAS._replace(masks=np.packbits(allowed[::-1], 1, "little").view(np.int32))
    allowed, nothing = torch.from_numpy(allowed[:, :VOCAB]), np.empty((0, 2), np.int32)
    logits = random(len(rows), VOCAB)
    expected = sampling.sample(logits.masked_fill(~allowed, -torch.inf), rows, nothing)[0]

    rows["mask"] = range(len(rows), 0, -1)
    sample = (sampling_triton if path == "interpreter" else sampling).sample
    assert sample(logits.to(device_of(path)), rows, nothing, extras)[0].tolist() == expected.tolist()
    hopeless = torch.where(allowed, torch.nan, torch.inf).to(device_of(path))
    assert allowed[range(len(rows)), sample(hopeless, rows, nothing, extras)[0].tolist()].all()


def test_listed_tokens_entropy_and_scores_agree_with_torch_and_with_each_other(path):
    logits = (random(3, VOCAB, dtype=torch.bfloat16) * 4).to(device_of(path))
    logits[:, 64:192] = -torch.inf
    listed = [2500, *range(200, 400), 2500]
    asked = {"logprobs": True, "top_logprobs": 3, "listed_tokens": listed}
    spans = [span_of(logprobs=True, listed_tokens=[5]), span_of(entropy=True, **asked), span_of(entropy=True)]
    few, full, bare = samples = draw(path, logits, spans)
    reference = torch.distributions.Categorical(logits=logits.double().cpu())
    assert few.listed_logprobs == pytest.approx([reference.logits[0, 5].item()], abs=1e-5)
    assert full.listed_logprobs == pytest.approx(reference.logits[1, listed].tolist(), abs=1e-5)
    assert [few.entropy, full.entropy, bare.entropy] == pytest.approx([0, *reference.entropy()[1:].tolist()], abs=1e-5)

    targets = torch.tensor([sampled.token for sampled in samples], dtype=torch.int32, device=logits.device)
    scores = Sampler(VOCAB, logits.device).score(logits[1:], targets[1:], Sampling(**asked))
    assert [part[0].tolist() for part in scores] == [full.logprob, *map(list, full[2:5])]


def count_up(logits, prompt, output, params):
    logits[params.pop("first") + len(prompt) + sum(output)] += 100
    return logits


def test_a_processor_steers_its_own_request_and_fails_it_alone(path):
    sampler = Sampler(VOCAB, device_of(path))
    sampler.processors = {
        "count": count_up,
        "nan": lambda logits, *_: torch.cat([logits[:1] * torch.nan, logits[1:]]),
        "nothing": lambda logits, *_: logits - torch.inf,
        "short": lambda logits, *_: logits[1:],
    }
    logits = random(7, VOCAB, device=device_of(path))
    spans = [steered_span([2, 3], processor="count", processor_params_json='{"first": 2040}', logprobs=True)]
    spans += [steered_span(), *(steered_span(processor=name) for name in [*sampler.processors, "absent"])]
    steered, plain, *failed = sampler.sample(logits, spans).wait()
    assert (steered.token, steered.error, plain.token, plain.error) == (2046, "", logits[1].argmax(), "")
    assert steered.logprob == pytest.approx(logits[0].log_softmax(0)[2046].item(), abs=1e-5)
    causes = ["raised KeyError: 'first'", "returned NaN", "left no token", "must return a tensor", "not installed"]
    assert [cause in sampled.error for cause, sampled in zip(causes, failed, strict=True)] == [True] * 5


def test_the_step_after_a_failure_survives_the_missing_token():
    span = steered_span(presence_penalty=1, processor="absent")
    span.sequence.status = Status.ENDED
    assert len(draw("cpu", torch.zeros(8), [span._replace(end=span.end + 1)])) == 1


def test_processors_load_by_name_and_a_bad_flag_stops_the_start(monkeypatch):
    monkeypatch.setattr("sys.path", [])
    assert load_processors("a=torch:Tensor.neg, b=torch:abs") == {"a": torch.Tensor.neg, "b": torch.abs}
    for flag in ["torch:abs", "a=torch", "a=no_such_module:f", "a=torch:none", "a=torch:pi", "a=torch:abs,a=torch:neg"]:
        with pytest.raises(StartError, match="--logit-processors"):
            load_processors(flag)


@pytest.mark.gpu
def test_steering_makes_no_host_sync():
    sampler, logits = Sampler(128256, "cuda"), random(2, 128256, dtype=torch.bfloat16, device="cuda")
    sampler.processors = {"negate": lambda logits, *_: -logits}
    sampler.warm_up(logits.dtype)
    asked = Sampling(logprobs=True, listed_tokens=[3])
    spans = [steered_span(processor="negate"), steered_span(bias_tokens=[5], biases=[100], entropy=True)]
    rows = np.zeros(2, ROW)
    rows["mask"] = 1
    masks = np.zeros((1, 4008), np.int32)
    masks[0, -1] = -(2**31)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step = sampler.sample(logits, spans)
        sampler.score(logits, step.tokens, asked)
        masked = sampling.sample(logits, rows, np.empty((0, 2), np.int32), NO_EXTRAS._replace(masks=masks))[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    negated, biased = step.wait()
    assert (logits[0, negated.token], biased.token, masked.tolist()) == (logits[0].min(), 5, [128255] * 2)
