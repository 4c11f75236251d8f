import random

import numpy as np
import pytest
import torch

from baton.kernels.attention import attention
from baton.kernels.attention_work import (
    BLOCK_WORDS,
    HEADER_WORDS,
    HOPPER_SHARED_BYTES,
    Geometry,
    Spans,
    WorkPlanner,
    segment_bounds,
)
from tests.kernels.attention_cases import Sequences
from tests.kernels.paths import PATHS, threads
from tests.kernels.sm90 import compile_for_sm90

LLAMA = {"heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": torch.bfloat16}
# heads, kv_heads, head_dim, page_size, dtype
SHAPES = [
    (6, 2, 16, 16, torch.float32),
    (7, 1, 96, 1, torch.float16),
    (2, 2, 256, 256, torch.float32),
    (4, 1, 256, 4, torch.float16),
    (20, 1, 40, 32, torch.float16),
]
LENGTHS = [150, 33, 1, 530, 64, 2]
MIXED = [(1, 32, 33), (0, 100, 150), (2, 0, 1), (3, 529, 530), (5, 0, 2), (4, 63, 64)]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_a_mixed_batch_matches_the_reference(path, shape, exact):
    sequences = Sequences(path, LENGTHS, *shape, exact=exact)
    sequences.assert_right(sequences.attend(MIXED), MIXED)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_an_fp8_cache_reads_as_its_numbers(path, exact):
    sequences = Sequences(path, LENGTHS, **(LLAMA if path == "cuda" else {}), exact=exact, fp8_cache=True)
    sequences.assert_right(sequences.attend(MIXED), MIXED)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("window", [1, 7, 100])
@pytest.mark.parametrize("path", PATHS)
def test_a_window_hides_older_keys(path, window, exact):
    sequences = Sequences(path, LENGTHS, exact=exact)
    sequences.assert_right(sequences.attend(MIXED, window=window, scale=0.4), MIXED, window=window, scale=0.4)


@pytest.mark.parametrize("path", PATHS)
def test_padding_a_mixed_batch_changes_no_exact_bit(path):
    sequences = Sequences(path, LENGTHS, exact=True)
    plain = sequences.attend(MIXED)
    assert torch.equal(sequences.attend(MIXED, pad_to=64, mixed=True)[: len(plain)], plain)


@pytest.mark.parametrize(("window", "pad_to"), [(None, 0), (None, 64), (40, 0)])
@pytest.mark.parametrize("path", PATHS[1:])
def test_a_short_chunk_deep_in_its_prompt_is_cut_along_its_keys(path, window, pad_to, monkeypatch):
    monkeypatch.setattr("baton.kernels.attention_work.LEAST_BLOCK_KEYS", 64)
    sequences = Sequences(path, [500, 300, 9], *((32, 8, 128) if path == "cuda" else (2, 1)), dtype=torch.float16)
    step = [(1, 299, 300), (0, 450, 500), (2, 2, 9)]
    batch = sequences.builder.build(sequences.spans(step), pad_to=pad_to, mixed=pad_to > 0)
    assert batch.work.words[1] >= 5
    for _ in range(2):  # a second layer finds the counters as the first did
        result = attention(sequences.queries(step, pad_to=pad_to), sequences.cache, batch, window=window)
        sequences.assert_right(result, step, window=window)


def test_cut_blocks_fit_the_grid_and_the_workspace_of_any_graph():
    rng = random.Random(0)
    for _ in range(300):
        kv_heads, tokens = rng.choice([1, 4, 8, 32]), rng.choice([64, 128, 1024])
        geometry = Geometry(32, kv_heads, 128, 16, torch.bfloat16, exact=False)
        planner, chunks = WorkPlanner(geometry, 2**17, 132, HOPPER_SHARED_BYTES), rng.choice([1, 2, 5, 16])
        lengths = np.array([rng.randint(2, tokens // chunks) for _ in range(chunks)])
        starts = np.array([int(2 ** rng.uniform(0, 16.9)) for _ in range(chunks)])
        plan = planner.plan(
            Spans(starts, starts + lengths, lengths.cumsum() - lengths, 0 * starts, starts[:0]), 16, tokens
        )
        blocks = plan.words[HEADER_WORDS:].reshape(-1, BLOCK_WORDS)
        index, count, counter, first = blocks[blocks[:, 5] > 1, 4:].T
        assert len(blocks) <= plan.blocks and len(plan.arrivals) + len(plan.words) <= planner.most_words(16, tokens)
        assert sorted(first + index) == [*range(len(index))] and len(index) <= plan.block_partials
        assert (index < count).all() and ((counter >= 16) & (counter < len(plan.arrivals) // kv_heads)).all()
        assert blocks[blocks[:, 4] == 0, 3].sum() == lengths.sum()


@pytest.mark.parametrize("path", PATHS)
def test_one_batch_serves_layers_with_different_windows(path):
    sequences, step = Sequences(path, [300]), [(0, 299, 300)]
    batch = sequences.builder.build(sequences.spans(step), pad_to=4)
    for window in (None, 50, None):
        result = attention(sequences.queries(step, pad_to=4), sequences.cache, batch, window=window)
        sequences.assert_right(result, step, window=window)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_takes_long_chunks_and_ragged_rows(dtype, exact):
    lengths = [3000, *range(1, 2000, 97)]
    sequences = Sequences("cpu", lengths, 9, 3, 64, dtype=dtype, exact=exact)
    step = [(0, 2400, 3000)] + [(index, length - 1, length) for index, length in enumerate(lengths)]
    sequences.assert_right(sequences.attend(step), step)


def assert_any_cut_gives_the_same_bits(sequences, start, end, rounds, window):
    """Computes rows of sequence 0 as one chunk, then as decode rows and short chunks among other sequences' rows."""
    whole = sequences.attend([(0, start, end)], window=window)
    rng = random.Random(0)
    edges = [int(bound) + shift for bound in segment_bounds(end) for shift in (-1, 0)]
    edges = [edge for edge in edges if start <= edge < end]
    together = sequences.attend([(0, edge, edge + 1) for edge in edges], window=window)
    assert torch.equal(together, whole[[edge - start for edge in edges]])
    for round in range(rounds):
        first = rng.randrange(start, end)
        last = min(end, first + (rng.randint(2, 300) if round % 2 else 1))
        others = [(1, position, position + rng.choice([1, 1, 5])) for position in rng.sample(range(90), round % 5)]
        result = sequences.attend([*others, (0, first, last)], window=window)
        assert torch.equal(result[first - last :], whole[first - start : last - start]), (first, last)


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("shape", [(9, 3, 64), (1, 1, 16), (7, 1, 96)], ids=str)
def test_exact_rows_on_the_cpu_ignore_batch_chunking_and_threads(shape, window):
    sequences = Sequences("cpu", [1100, 100], *shape, exact=True)
    results = []
    for count in (1, 2):
        with threads(count):
            assert_any_cut_gives_the_same_bits(sequences, 0, 1100, rounds=10, window=window)
            results.append(sequences.attend([(0, 700, 1100)], window=window))
    assert torch.equal(*results)


@pytest.mark.parametrize(("end", "window"), [(1030, None), (5125, 1100)])
def test_exact_kernels_fold_the_same_segments_in_prefill_and_decode(end, window, monkeypatch):
    # The interpreter multiplies with numpy, whose order of summation follows the shape. A GPU's does not.
    monkeypatch.setattr("numpy.matmul", lambda a, b, dtype: (a[:, :, None].astype(dtype) * b).cumsum(1)[:, -1])
    sequences = Sequences("interpreter", [end, 100], heads=2, kv_heads=1, exact=True)
    assert_any_cut_gives_the_same_bits(sequences, end - 12, end, rounds=2, window=window)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1500])
@pytest.mark.parametrize("shape", [(32, 8, 128, 16, torch.bfloat16), *SHAPES], ids=str)
def test_exact_rows_on_the_gpu_ignore_batch_and_chunking(shape, window):
    sequences = Sequences("cuda", [11000, 100], *shape, exact=True)
    assert_any_cut_gives_the_same_bits(sequences, 0, 11000, rounds=100, window=window)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 8, 128), (9, 3, 64), (4, 1, 256)], ids=str)
def test_exact_rows_on_the_gpu_ignore_chunking_with_an_fp8_cache(shape):
    sequences = Sequences("cuda", [3000, 100], *shape, dtype=torch.bfloat16, exact=True, fp8_cache=True)
    assert_any_cut_gives_the_same_bits(sequences, 0, 3000, rounds=100, window=None)


@pytest.mark.gpu
@pytest.mark.parametrize("exact", [False, True])
def test_the_8b_shape_matches_the_reference_up_to_128k(exact):
    lengths = [131072, 8192, *range(1, 4000, 31)]
    sequences = Sequences("cuda", lengths, **LLAMA, exact=exact)
    step = [(0, 131000, 131072), (1, 7000, 8192)] + [(index, end - 1, end) for index, end in enumerate(lengths)]
    first = sequences.attend(step)
    sequences.assert_right(first, step)
    assert all(torch.equal(sequences.attend(step), first) for _ in range(200))


@pytest.mark.gpu
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("size", "chunks"), [(8, [1] * 5), (256, [200, 1, 33, 1, 2])])
def test_a_graph_captured_with_no_rows_replays_any_batch(exact, size, chunks):
    lengths = [20000, 1, 700, 4096, 4097]
    sequences = Sequences("cuda", lengths, **LLAMA, exact=exact)
    q = sequences.queries([(0, 0, size)])
    batch = sequences.builder.build([], pad_to=size, mixed=size > 8)
    attention(q, sequences.cache, batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(q, sequences.cache, batch)
    steps = [[(index, end - chunks[index], end) for index, end in enumerate(lengths)][first:] for first in range(5)]
    results = []
    torch.cuda._sleep(10**8)  # every step is built before the first one runs
    for step in steps:
        q.copy_(sequences.queries(step, pad_to=size))
        sequences.builder.build(sequences.spans(step), pad_to=size, mixed=size > 8)
        graph.replay()
        results.append(out.clone())
    for step, result in zip(steps, results, strict=True):
        sequences.assert_right(result, step)


@pytest.mark.parametrize("path", PATHS[1:])
def test_the_tiles_for_smaller_gpus_match_the_reference(path, monkeypatch):
    monkeypatch.setattr("baton.kernels.attention_work.HOPPER_SHARED_BYTES", 1 << 30)
    sequences = Sequences(path, LENGTHS, 4, 1, 128, dtype=torch.float16)
    sequences.assert_right(sequences.attend(MIXED), MIXED)


@pytest.mark.parametrize("path", PATHS)
def test_many_rows_of_one_length_match_the_reference(path):
    sequences, step = Sequences(path, [140] * 8), [(index, 139 - index, 140 - index) for index in range(8)]
    sequences.assert_right(sequences.attend(step, pad_to=8), step)


def test_bad_arguments_are_refused_by_name():
    sequences, step = Sequences("cpu", [4]), [(0, 0, 4)]
    q, cache, batch = sequences.queries(step), sequences.cache, sequences.builder.build(sequences.spans(step))
    for name, arguments, options in [
        ("q must", (q[1:], cache), {}),
        ("cache must", (q, cache[:, :, :1]), {}),
        ("float16", (q.half(), cache), {}),
        ("window", (q, cache), {"window": 0}),
        ("scale", (q, cache), {"scale": 0}),
    ]:
        with pytest.raises(ValueError, match=name):
            attention(*arguments, batch, **options)


def launch_variants():
    for exact in (False, True):
        sequences = Sequences("interpreter", LENGTHS, **LLAMA, exact=exact)
        sequences.attend(MIXED)
        sequences.attend(MIXED[:2], window=16)
        sequences.attend(MIXED[:1], pad_to=8, window=1)
    Sequences("interpreter", LENGTHS, 9, 3, 64, dtype=torch.float32).attend(MIXED)
    Sequences("interpreter", LENGTHS, **LLAMA, exact=True, fp8_cache=True).attend(MIXED[:1])


def test_the_kernels_compile_for_sm90_once_for_all_batches():
    kernels = compile_for_sm90(launch_variants)
    assert [kernel.name for kernel in kernels] == ["_prefill_kernel", "_decode_kernel"] * 3 + ["_decode_kernel"]
    assert all(kernel.stack_bytes == 0 for kernel in kernels[:4])
    assert "wgmma" in kernels[0].ptx
    assert not any("tf32" in kernel.ptx for kernel in kernels)
