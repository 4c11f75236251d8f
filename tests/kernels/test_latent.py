import pytest
import torch

from baton.kernels import latent_heads_triton, latent_long_triton, latent_triton, latent_work
from baton.kernels.latent import absorb_and_store, latent_attention
from tests.kernels.latent_cases import DEEPSEEK, SMALL, Latents
from tests.kernels.paths import PATHS
from tests.kernels.sm90 import compile_for_sm90


def latents(path, lengths, **options):
    sizes, dtype = {"cpu": (SMALL, torch.float32), "interpreter": (SMALL, torch.float16)}.get(
        path, (DEEPSEEK, torch.bfloat16)
    )
    return Latents(path, lengths, sizes, dtype, **options)


def filled(path, lengths, **options):
    """The interpreter is slow, so there the CPU path fills the cache."""
    case = latents(path, lengths, **options)
    twin = case
    if path == "interpreter" and case.cache.is_cpu:
        twin = Latents("cpu", lengths, SMALL, torch.float16, **(options | {"exact": False}))
        twin.cache = case.cache
    twin.store_all()
    return case


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("options", [{}, {"interleaved": False, "fp8_weights": True}], ids=["plain", "halves, fp8"])
def test_decode_rows_and_chunks_match_expanded_attention(path, options):
    case = latents(path, [19, 7, 1], **options)
    for step in ([(0, 0, 15), (2, 0, 1), (1, 0, 6)], [(0, 15, 18)], [(1, 6, 7), (0, 18, 19)]):
        case.assert_right(case.attend(step), step)
    assert case.cache[0].isnan().all()


@pytest.mark.parametrize("path", PATHS)
def test_padded_batches_fold_many_splits_and_write_no_padding(path):
    case = filled(path, [300, 70])
    rows = [(1, 69, 70), (0, 299, 300)]
    for step, pad_to, mixed in ((rows, 4, False), (rows, 8, False), ([(1, 61, 70), rows[1]], 16, True)):
        case.assert_right(case.attend(step, pad_to, mixed), step)
    assert case.cache[0].isnan().all()


@pytest.mark.parametrize("path", PATHS)
def test_a_draft_sees_the_drafts_before_it_in_the_same_step(path):
    case, drafts = latents(path, [19]), [(0, start, start + 1) for start in range(14, 19)]
    case.store([(0, 0, 14)])
    case.assert_right(case.attend(drafts, pad_to=8), drafts)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 8])
def test_a_graph_captured_empty_replays_any_rows(rows):
    case, graph = filled("cuda", [3000, 70]), torch.cuda.CUDAGraph()
    inputs, batch = case.projected[0][:rows].clone(), case.builder.build([], pad_to=rows)

    def attend():
        queries = absorb_and_store(*case.parts(inputs), case.layer, case.cache, batch)
        return latent_attention(queries, case.layer, case.cache, batch)

    attend()
    with torch.cuda.graph(graph):
        result = attend()
    for step in ([(1, 69, 70)], [(0, 2997, 2998), (0, 2998, 2999), (0, 2999, 3000), (1, 9, 10)]):
        inputs[: len(step)] = torch.stack([case.projected[sequence][start] for sequence, start, _ in step])
        case.builder.build(case.spans(step), pad_to=rows)
        graph.replay()
        case.assert_right(result, step)


def test_only_a_long_chunk_deep_in_its_context_leaves_the_graphs():
    for exact in (False, True):
        case = Latents("interpreter", [16384], SMALL, torch.float16, exact=exact)
        steps = [(0, 0, 1024)], [(0, 16300, 16384)], [(0, 15360, 16384)]
        assert [case.builder.suits_graphs(case.spans(step)) for step in steps] == [True, True, exact]


@pytest.mark.parametrize("path", PATHS[1:])
def test_long_chunks_are_expanded_a_few_heads_at_a_time_and_within_a_limit(path, monkeypatch):
    monkeypatch.setattr(latent_work, "LEAST_LONG_TOKENS", 8)
    monkeypatch.setattr(latent_work, "MOST_LONG_KEYS", 200)
    monkeypatch.setattr(latent_long_triton, "MOST_EXPANDED", 4 * 170)
    case = filled(path, [150, 20, 40, 5])
    step = [(0, 15, 150), (3, 4, 5), (1, 11, 20), (2, 31, 40)]
    plan = case.builder._planner.plan_latent(case.builder._flatten(case.spans(step)), 0, 0)
    assert len(plan.long_slots) == 170 and plan.absorbed.blocks
    case.assert_right(case.attend(step), step)


@pytest.mark.parametrize("path", PATHS)
def test_exact_rows_do_not_depend_on_their_chunk_or_batch(path):
    case = filled(path, [1030, 9], exact=True)
    for start, end in ((510, 514), (1027, 1030)):
        step = [(0, start, end), (1, 8, 9)]
        chunk = case.attend(step)
        case.assert_right(chunk, step)
        for position in (start, end - 1):
            assert torch.equal(case.attend([(0, position, position + 1)])[0], chunk[position - start])


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_cache", [False, True])
def test_on_a_gpu_every_exact_row_of_a_chunk_is_that_of_a_decode_step(fp8_cache):
    case = filled("cuda", [1100], exact=True, fp8_cache=fp8_cache)
    chunk = case.attend([(0, 900, 1100)])
    assert torch.equal(torch.cat([case.attend([(0, start, start + 1)]) for start in range(900, 1100)]), chunk)


@pytest.mark.parametrize("path", PATHS)
def test_an_fp8_cache_stays_near(path):
    case, step = filled(path, [80, 20], fp8_cache=True), [(0, 79, 80), (1, 14, 20)]
    case.assert_right(case.attend(step), step)


def launch_all():
    latent_triton.launches_early = latent_heads_triton.launches_early = lambda tensor: True
    case = Latents("interpreter", [300], DEEPSEEK, torch.bfloat16)
    for step in ([(0, 0, 300)], [(0, 299, 300)], [(0, 290, 299), (0, 299, 300)]):
        case.attend(step)


def test_the_kernels_compile_for_an_h100_without_spills():
    kernels = compile_for_sm90(launch_all)
    assert len(kernels) == 7
    assert not [kernel.name for kernel in kernels if kernel.stack_bytes]
    assert all("wgmma" in kernel.ptx for kernel in kernels if kernel.name in ("_split_kernel", "_long_kernel"))
    # One product for each 16 of a key's 576 numbers, and 4 for each 64 of a latent's 512: no warp repeats another's.
    assert [kernel.ptx.count("wgmma.mma_async") for kernel in kernels if kernel.name == "_split_kernel"] == [36 + 32]
