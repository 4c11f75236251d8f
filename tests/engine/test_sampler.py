import gc
import weakref

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from baton.engine.core.plan import Sampled, Span
from baton.engine.core.sequence import Sequence
from baton.engine.sampler import Sampler
from baton.kernels import sampling_triton
from baton.kernels.sampling import gumbel_noise
from baton.proto.node_pb2 import Job, Sampling
from tests.kernels.paths import DTYPES, PATHS, device_of, random, threads

# The interpreter computes with numpy, which warns of the infinities that kernels rely on.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

# Two blocks of the GPU's kernel, the second partly filled.
VOCAB = 2501
FILTERS = [
    {"temperature": 0.7},
    {"top_k": 5},
    {"top_p": 0.6},
    {"min_p": 0.2},
    {"temperature": 2.0, "top_k": 12, "top_p": 0.7},
    {"temperature": 1.5, "top_k": 100, "top_p": 0.9, "min_p": 0.1},
    {"top_p": 0.8, "repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": -0.25},
]


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    if request.param == "interpreter":
        monkeypatch.setattr("baton.engine.sampler.sample", sampling_triton.sample)
        monkeypatch.setattr("baton.engine.sampler.score", sampling_triton.score)
    return request.param


def span_of(prompt=(0,), output=(), **options):
    sampling = Sampling(**{"temperature": 1, "top_p": 1, "repetition_penalty": 1, **options})
    return last_span(Sequence(Job(tokens=[*prompt, *output], prompt_length=len(prompt), sampling=sampling), now=0))


def last_span(sequence):
    return Span(sequence, len(sequence.tokens) - 1, len(sequence.tokens), sequence.pages, samples=True)


def draw(path, logits, spans):
    device = device_of(path)
    return Sampler(logits.shape[-1], device).sample(logits.to(device).expand(len(spans), -1), spans).wait()


def tokens_of(path, logits, spans):
    return [sampled.token for sampled in draw(path, logits, spans)]


def reference_scores(logits, span):
    """Transformers' processors in Transformers' order, with OpenAI's penalties after the first."""
    sampling, history = span.sequence.sampling, torch.tensor([span.sequence.tokens[: span.end].tolist()])
    scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(history, logits[None].float())
    counts = history[0, span.sequence.prompt_length :].bincount(minlength=len(logits))
    scores = scores - counts * sampling.frequency_penalty - (counts > 0) * sampling.presence_penalty
    if sampling.temperature:
        for warper in (
            TemperatureLogitsWarper(sampling.temperature),
            TopKLogitsWarper(sampling.top_k or len(logits)),
            TopPLogitsWarper(sampling.top_p),
            MinPLogitsWarper(sampling.min_p),
        ):
            scores = warper(history, scores)
    return scores[0].numpy()


def reference_token(logits, span):
    sampling = span.sequence.sampling
    noise = gumbel_noise(sampling.seed, span.end, np.arange(len(logits), dtype=np.uint32))
    return (reference_scores(logits, span) + (noise if sampling.temperature else 0)).argmax()


def assert_frequencies_fit(observed, probabilities):
    """Pearson's test, at about five standard deviations."""
    possible = probabilities > 0
    assert not observed[~possible].any()
    expected, freedom = probabilities[possible] * observed.sum(), possible.sum() - 1
    assert ((observed[possible] - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5 + 5


@pytest.mark.parametrize("options", FILTERS)
def test_a_draw_is_the_best_noisy_score_that_transformers_keeps(path, options):
    rows, vocab = {"cpu": (24, VOCAB), "interpreter": (3, VOCAB), "cuda": (64, 128256)}[path]
    # From flat rows to peaked ones.
    logits = random(rows, vocab) * torch.linspace(0.3, 4, rows)[:, None]
    likely = logits.topk(6).indices.tolist()
    spans = [
        span_of(ids[:4], ids[2:] + ids[2:4] * row, seed=2**64 - 1 - row, **options) for row, ids in enumerate(likely)
    ]
    assert tokens_of(path, logits, spans) == list(map(reference_token, logits, spans))


def test_filters_that_keep_thousands_of_tokens_or_very_few_are_exact(path):
    logits = random(9000) / 4 - 5
    spans = [span_of(top_k=4000, top_p=0.3, seed=1), span_of(top_p=0.002, seed=2), span_of(min_p=0.5, seed=3)]
    assert tokens_of(path, logits, spans) == [reference_token(logits, span) for span in spans]


@pytest.mark.parametrize("path", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", FILTERS)
def test_draws_follow_the_filtered_distribution(path, options):
    logits = random(24)
    spans = [span_of([1, 2], [2, 3, 3], seed=seed, **options) for seed in range(2000)]
    probabilities = torch.from_numpy(reference_scores(logits, spans[0])).softmax(0).numpy()
    assert_frequencies_fit(np.bincount(tokens_of(path, logits, spans), minlength=24), probabilities)


@pytest.mark.parametrize(("seed_step", "position_step"), [(0, 1), (1, 0), (2**32, 0), (1, -1)])
def test_neighbouring_seeds_and_positions_draw_independently(seed_step, position_step):
    tokens = np.arange(8, dtype=np.uint32)
    winners = np.array([gumbel_noise(n * seed_step, 4000 + n * position_step, tokens).argmax() for n in range(4000)])
    assert_frequencies_fit(np.bincount(8 * winners[::2] + winners[1::2], minlength=64), np.full(64, 1 / 64))


def test_a_tokens_noise_ignores_the_other_tokens_and_the_thread_count():
    tokens = np.arange(49151, dtype=np.uint32)
    with threads(2):
        noise = gumbel_noise(5, 6, tokens)
    with threads(1):
        assert np.array_equal(gumbel_noise(5, 6, tokens), noise)
        assert [gumbel_noise(5, 6, tokens[n : n + 1])[0] for n in range(300)] == list(noise[:300])


def test_noise_is_gumbel_across_a_large_vocabulary():
    uniform = np.exp(-np.exp(-gumbel_noise(0, 1, np.arange(2**18, dtype=np.uint32)).astype(float)))
    bins = (uniform * 16).astype(int)
    assert_frequencies_fit(np.bincount(16 * bins[::2] + bins[1::2]), np.full(256, 1 / 256))


@pytest.mark.parametrize("dtype", DTYPES)
def test_greedy_takes_the_lowest_of_equal_tokens(path, dtype):
    logits = random(VOCAB, dtype=dtype)
    logits[[2400, 900, 901]] = 9
    assert tokens_of(path, logits, [span_of(temperature=0), span_of(top_p=0), span_of(top_k=1)]) == [900] * 3


def test_extreme_parameters_are_safe(path):
    logits = random(200) * 10
    sharp = [{"temperature": 1e-45}, {"temperature": 1e-20, "top_p": 0.5}, {"top_p": 1e-45}, {"min_p": 1}]
    assert tokens_of(path, logits, [span_of(**options) for options in sharp]) == [logits.argmax()] * 4
    logits[2:] = -torch.inf
    loose = [{"temperature": 3e38}, {"top_k": 2**32 - 1}, {"top_k": 199}, {"repetition_penalty": 1e-45}]
    assert set(tokens_of(path, logits, [span_of(**options) for options in loose])) <= {0, 1}


def test_filters_keep_or_drop_equal_scores_together(path):
    logits = torch.tensor([-1, 0.0, -0.0, 0.5, 0.0, -1])
    spans = [span_of(seed=seed, **({"top_k": 2} if seed % 2 else {"top_p": 0.4})) for seed in range(8)]
    kept = torch.where(logits >= 0, logits, -torch.inf)
    assert tokens_of(path, logits, spans) == [reference_token(kept, span_of(seed=seed)) for seed in range(8)]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0.5}, FILTERS[5] | FILTERS[6]])
def test_broken_logits_still_give_a_token_and_finite_logprobs(path, options):
    logits = torch.tensor([torch.nan, -torch.inf, torch.inf, torch.nan])[:, None].repeat(1, 130)
    logits[3, 7:9] = torch.tensor([torch.inf, 1])
    results = draw(path, logits, [span_of(logprobs=True, top_logprobs=3, **options)] * 4)
    assert results[3].token == 7
    for sampled in results:
        assert all(0 <= token < 130 for token in (sampled.token, *sampled.top_tokens))
        assert np.isfinite([sampled.logprob, *sampled.top_logprobs]).all()


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 3}, {"presence_penalty": 2}, {"frequency_penalty": 0.5}, FILTERS[6]]
)
def test_penalties_follow_the_history_as_it_grows(path, options):
    logits = torch.full((VOCAB,), -9.0)
    logits[[5, 2400, 2047, 2048]] = torch.tensor([1.5, 1.25, 0.75, -0.125])
    sequence = span_of([*range(100, 700), 2400, 2400], **options, temperature=0).sequence
    sampler = Sampler(VOCAB, device_of(path))
    for _ in range(6):
        span = last_span(sequence)
        sequence.tokens.append(reference_token(logits, span))  # beyond the span's end, so not yet history
        assert sampler.sample(logits[None].to(sampler.device), [span]).wait()[0].token == sequence.tokens[-1]
    assert len(set(sequence.tokens[-6:])) > 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_logprobs_are_of_the_raw_logits_with_ties_in_id_order(path, dtype):
    logits = (random(4, VOCAB) * 4).round().to(dtype)
    counts = [20, 0, 3]
    spans = [span_of(logits[0].topk(3).indices, logprobs=True, top_logprobs=n, **FILTERS[6]) for n in counts]
    *asked, unasked = draw(path, logits, [*spans, span_of()])
    for sampled, row, count in zip(asked, logits.float().log_softmax(1), counts, strict=False):
        values, tokens = row.sort(descending=True, stable=True)
        assert sampled.logprob == pytest.approx(row[sampled.token].item(), abs=1e-5)
        assert list(sampled.top_tokens) == tokens[:count].tolist()
        assert sampled.top_logprobs == pytest.approx(values[:count].tolist(), abs=1e-5)
    assert unasked == Sampled(unasked.token)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_row_takes_its_logprobs_at_its_own_temperature_and_scores_alike(path, dtype):
    logits, temperatures = (random(VOCAB) * 3).to(dtype), [0, 0.6, 1, 40]
    asked = {"logprobs": True, "entropy": True, "top_logprobs": 4, "listed_tokens": [VOCAB - 1, 5], "top_p": 0.9}
    spans = [span_of(logprob_temperature=temperature, **asked) for temperature in temperatures]
    samples, device = draw(path, logits, spans), device_of(path)
    assert samples[0] == samples[2]
    for temperature, span, sampled in zip(temperatures, spans, samples, strict=True):
        expected = (logits.double() / (temperature or 1)).log_softmax(0)
        values = [sampled.logprob, *sampled.top_logprobs, *sampled.listed_logprobs]
        np.testing.assert_allclose(values, expected[[sampled.token, *sampled.top_tokens, VOCAB - 1, 5]], atol=2e-5)
        assert sampled.top_tokens == samples[0].top_tokens
        assert sampled.entropy == pytest.approx(-(expected.exp() * expected).sum().item(), abs=2e-5)
        target = torch.tensor([sampled.token], dtype=torch.int32, device=device)
        own, _, top, listed = Sampler(VOCAB, device).score(logits[None].to(device), target, span.sequence.sampling)
        assert [own.item(), *top[0].tolist(), *listed[0].tolist()] == values


def test_a_tiny_temperature_leaves_logprobs_and_entropy_finite(path):
    logits = random(VOCAB)
    logits[3], logits[64:128], logits[200] = -torch.inf, torch.nan, 1e36
    [sampled] = draw(path, logits, [span_of(logprobs=True, entropy=True, top_logprobs=2, logprob_temperature=1e-5)])
    assert (sampled.token, sampled.logprob, sampled.entropy) == (200, 0, 0)
    assert -np.inf < sampled.top_logprobs[1] < -1e30


def test_a_small_vocabulary_gives_all_its_tokens_as_the_top(path):
    [sampled] = draw(path, torch.tensor([1, -torch.inf, 2]), [span_of(logprobs=True, top_logprobs=20)])
    assert sampled.top_tokens == (2, 0, 1)


def test_a_rows_result_ignores_its_batch_and_the_logits_layout(path):
    options = [{"temperature": 0}, *FILTERS]
    options, vocab = (options[::3] + options[-1:], 300) if path == "interpreter" else (options * 2, 49152)
    wide = random(len(options), vocab + 5, dtype=torch.bfloat16, device=device_of(path)) * 3
    logits, before = wide[:, 1 : vocab + 1], wide.clone()
    spans = [span_of([3], [4], seed=n, logprobs=n % 3 != 1, top_logprobs=n, **each) for n, each in enumerate(options)]
    with threads(1):
        alone = [draw(path, row.clone(), [span])[0] for row, span in zip(logits, spans, strict=True)]
    with threads(2):
        assert draw(path, logits, spans) == alone
        assert draw(path, logits.flip(0), spans[::-1]) == alone[::-1]
    assert torch.equal(wide, before)


def test_a_step_with_no_rows_gives_nothing(path):
    assert draw(path, torch.empty(0, VOCAB), []) == []


def test_an_ended_sequence_is_forgotten():
    sampler, span = Sampler(8, "cpu"), span_of(presence_penalty=1)
    sampler.warm_up(torch.float32)
    sampler.sample(torch.zeros(1, 8), [span]).wait()
    sequence = weakref.ref(span.sequence)
    del span
    gc.collect()
    assert sequence() is None


@pytest.mark.gpu
def test_the_host_runs_ahead_of_the_device_with_no_sync():
    sampler, logits = Sampler(128256, "cuda"), random(8, 4, 128256, dtype=torch.bfloat16, device="cuda")
    sampler.warm_up(logits.dtype)
    steps = [[span_of([n], [n], seed=n, logprobs=True, **each) for each in FILTERS[3:]] for n in range(8)]
    expected = [sampler.sample(rows, spans).wait() for rows, spans in zip(logits, steps, strict=True)]
    static = torch.empty_like(logits[0])
    torch.cuda._sleep(10**8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        queued = [sampler.sample(static.copy_(rows), spans) for rows, spans in zip(logits, steps, strict=True)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [step.wait() for step in queued] == expected
    assert queued[0].tokens.tolist() == [sampled.token for sampled in expected[0]]


@pytest.mark.gpu
def test_a_step_with_no_rows_still_waits_for_earlier_work():
    sampler, logits = Sampler(VOCAB, "cuda"), torch.empty(0, VOCAB, device="cuda")
    torch.cuda._sleep(10**8)
    sampler.sample(logits, []).wait()
    assert torch.cuda.current_stream().query()


def test_the_placeholders_of_an_embedded_prompt_are_not_penalised():
    sampling = Sampling(repetition_penalty=3)
    jobs = [Job(tokens=[0], prompt_length=1, sampling=sampling, input_embeds=embeds) for embeds in (b"", bytes(4))]
    step = Sampler(2, "cpu").sample(torch.tensor([[2.0, 1.0]] * 2), [last_span(Sequence(job, now=0)) for job in jobs])
    assert step.tokens.tolist() == [1, 0]
