import queue
import threading
from array import array

import pytest
import torch

from baton.engine.core.plan import Plan, Span
from baton.engine.core.sequence import Sequence
from baton.engine.graphs import bucket_sizes, mixed_bucket_sizes
from baton.engine.runner import warm_up_plans
from baton.models.decoder import Decoder
from baton.proto.node_pb2 import Job
from tests.models.drive import assert_matches, generate, load, random_prompts
from tests.models.tiny import tiny_model

GPU = pytest.mark.gpu


def prompt_plan(prompt, pages):
    span = Span(Sequence(Job(tokens=prompt, prompt_length=len(prompt)), now=0), 0, len(prompt), pages, samples=True)
    return Plan([span], array("i", prompt), [span])


@pytest.fixture
def blas_settings():
    """--deterministic changes these for the whole process."""
    library, matmul = torch.backends.cuda.preferred_blas_library(), torch.backends.cuda.matmul
    yield
    matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = True
    torch.backends.cuda.preferred_blas_library(library)


@pytest.mark.usefixtures("blas_settings")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen2", {"hidden_size": 256, "intermediate_size": 712}), ("qwen3", {}), ("mistral", {"sliding_window": 40})],
)
def test_deterministic_results_ignore_batch_chunks_and_phase(device, family, config, tmp_path):
    tiny_model(family, tmp_path, **config)
    loaded = load(tmp_path, device=device, deterministic=True, threads=2)
    prompt, *others = random_prompts(70, 3, 150, 31)
    (alone,) = generate(loaded, [prompt], new_tokens=6)
    for seed, chunk in enumerate([5, 16, 64]):
        assert generate(loaded, [prompt, *others], 6, chunk, seed)[0].samples == alone.samples
    assert generate(loaded, [prompt], 6, chunk=1)[0].samples == alone.samples
    # What was decoded is now part of a prompt, as after a retraction.
    assert generate(loaded, [prompt + alone.tokens[:4]], 2)[0].samples == alone.samples[4:]
    single_threaded = load(tmp_path, device=device, deterministic=True, threads=1)
    assert generate(single_threaded, [prompt], 6)[0].samples == alone.samples


def test_a_cpu_step_runs_behind_its_caller_on_a_copy_of_the_plan(tmp_path, monkeypatch):
    reference = tiny_model("llama", tmp_path)
    loaded = load(tmp_path, threads=2)
    release, threads_seen, forward = threading.Event(), [], Decoder.forward

    def held_forward(*args):
        assert release.wait(30)
        threads_seen.append(torch.get_num_threads())
        return forward(*args)

    monkeypatch.setattr(Decoder, "forward", held_forward)
    (prompt,) = random_prompts(20)
    plan = prompt_plan(prompt, pages := array("i", [5, 3]))
    loaded.runner.forward(plan)
    wait = loaded.runner.sample(plan)
    pages[:] = array("i", [7, 8, 9])
    plan.token_ids[-1] = 0
    plan.sampling.clear()
    release.set()
    assert [sample.token for sample in wait()] == [reference(torch.tensor([prompt])).logits[0, -1].argmax()]
    assert loaded.pool[:, 5].isfinite().all()
    assert loaded.pool[:, 7].isnan().all()
    assert threads_seen == [2]


@pytest.mark.parametrize(
    ("device", "length", "counts"),
    [
        ("cpu", 32, [1, 2, 3]),
        pytest.param("cuda", 1600, [1, 2, 3], marks=GPU),
        pytest.param("cuda", 32, [3], marks=GPU),
    ],
)
def test_a_layer_is_reported_only_once_its_kv_is_in_the_pool(device, length, counts, tmp_path):
    tiny_model("llama", tmp_path, num_hidden_layers=3, max_position_embeddings=2048)
    loaded = load(tmp_path, device=device, kv_tokens=2048, chunked_prefill_size=2048)
    pages, seen = length // loaded.pool.shape[4], queue.SimpleQueue()
    side_stream = torch.cuda.Stream() if device == "cuda" else None

    def stored(count):
        with torch.cuda.stream(side_stream):
            seen.put((count, loaded.pool[:count, 1 : pages + 1].cpu().clone()))

    plan = prompt_plan(random_prompts(length)[0], array("i", range(1, pages + 1)))
    plan.stored = stored
    if device == "cuda":
        torch.cuda._sleep(10**9)  # the host launches every layer before the first has run
    loaded.runner.forward(plan)
    loaded.runner.sample(plan)()
    for count in counts:
        reported, layers = seen.get(timeout=30)
        assert reported == count and torch.equal(layers, loaded.pool[:count, 1 : pages + 1].cpu())


def test_an_error_in_a_cpu_step_surfaces_in_its_wait(tmp_path):
    tiny_model("llama", tmp_path)
    runner = load(tmp_path).runner
    plan = prompt_plan([10**6], array("i", [1]))
    runner.forward(plan)
    wait = runner.sample(plan)
    with pytest.raises(IndexError):
        wait()


def test_logits_are_computed_only_for_rows_that_sample(tmp_path, monkeypatch):
    tiny_model("llama", tmp_path)
    loaded, rows, logits = load(tmp_path), [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda model, hidden: rows.append(len(hidden)) or logits(model, hidden))
    generate(loaded, random_prompts(25, 45), new_tokens=2, chunk=10)
    assert rows == [1, 1, 1, 1]


@pytest.mark.parametrize("max_rows", [1, 3, 8, 100, 256, 4096])
def test_buckets_end_at_the_largest_batch(max_rows):
    sizes = bucket_sizes(max_rows)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == max_rows
    assert len(sizes) < 40


@pytest.mark.parametrize(("max_tokens", "largest"), [(2, 2), (64, 64), (269, 269), (8448, 1024)])
def test_mixed_buckets_are_few_and_end_at_the_largest_small_step(max_tokens, largest):
    sizes = mixed_bucket_sizes(max_tokens)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == largest
    assert len(sizes) < 10


@pytest.mark.parametrize(("context_length", "max_tokens", "max_rows"), [(2, 2, 1), (100, 9, 8), (131072, 8448, 256)])
def test_warm_up_reaches_the_limits_of_a_step_and_stays_within_them(context_length, max_tokens, max_rows):
    plans = list(warm_up_plans(context_length, max_tokens, max_rows))
    assert max(len(plan.token_ids) for plan in plans) == max_tokens
    assert max(len(plan.spans) for plan in plans) == max_rows
    assert all(0 <= span.start < span.end <= context_length for plan in plans for span in plan.spans)


@GPU
def test_every_bucket_replays_a_graph_that_matches_transformers(tmp_path, monkeypatch):
    reference = tiny_model("llama", tmp_path)
    loaded = load(tmp_path, device="cuda", dtype="float32", max_running_requests=40)
    monkeypatch.delattr(Decoder, "forward")  # one-token prompts must never need it
    for rows in (1, 2, 3, 7, 9, 17, 25, 40, 5):
        assert_matches(reference, generate(loaded, random_prompts(*[1] * rows, seed=rows), 20), 1e-3, greedy=False)


@GPU
def test_prompt_chunks_among_streams_replay_graphs_that_match_transformers(tmp_path, monkeypatch):
    reference = tiny_model("llama", tmp_path)
    limits = {"kv_tokens": 4096, "max_running_requests": 24, "chunked_prefill_size": 1000}
    loaded = load(tmp_path, device="cuda", dtype="float32", **limits)
    assert_matches(reference, generate(loaded, random_prompts(*[3] * 20), 4), 1e-3, greedy=False)  # too many chunks
    monkeypatch.delattr(Decoder, "forward")
    for chunk in (2, 31, 64, 300):
        prompts = random_prompts(1, 7, 65, 400, 700, seed=chunk)
        assert_matches(reference, generate(loaded, prompts, 8, chunk), 1e-3, greedy=False)


@GPU
def test_after_warm_up_no_step_compiles_a_kernel_or_synchronises(tmp_path, monkeypatch):
    import triton

    tiny_model("qwen3", tmp_path, hidden_size=128)
    loaded, compiled = load(tmp_path, device="cuda", kv_tokens=4096), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for chunk in (1, 3, 16, 64):
            generate(loaded, random_prompts(1, 7, 48, 700), new_tokens=20, chunk=chunk)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
