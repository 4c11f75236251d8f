"""cuDNN and FlashInfer, beside the Triton kernels that take what they leave."""

import importlib.util
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from baton.kernels import attention_cudnn
from baton.kernels.attention import attention
from baton.kernels.attention_work import Spans
from tests.kernels.attention_cases import Sequences

LLAMA = {"heads": 8, "kv_heads": 2, "head_dim": 128, "dtype": torch.bfloat16}


def cudnn(geometry, device):
    return [attention_cudnn.CudnnChunks(device)]


def flashinfer(*phases):
    def libraries(geometry, device):
        from baton.kernels.attention_flashinfer import FlashInfer

        return [FlashInfer(geometry, device, phase == "prefill", 4096) for phase in phases]

    return libraries


def plain_attend(q, keys_values, scale, causal):
    keys, values = keys_values.repeat_interleave(q.shape[1] // keys_values.shape[2], dim=2)
    scores = torch.einsum("qhd,khd->hqk", q, keys) * scale
    if causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).contiguous(), scores.logsumexp(-1)


class PlainWrapper:
    """FlashInfer's wrappers in torch. Like them, it takes the leading rows of `q` for those that were planned."""

    def __init__(self, *arguments, **options):
        pass

    def plan(self, *arguments, causal=False, **dtypes):
        *rows, offsets, pages, last_lengths = arguments[:-4]
        self.rows = rows[0] if causal else torch.arange(len(offsets))
        self.tables, self.last_lengths = pages.split(offsets.diff().tolist()), last_lengths

    def run(self, q, cache, out=None):
        out = torch.empty_like(q) if out is None else out
        for index, table in enumerate(self.tables):
            rows, length = slice(*self.rows[index : index + 2]), (len(table) - 1) * 16 + self.last_lengths[index]
            keys_values = cache[table].permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length].float()
            square = torch.cat([torch.zeros(length - len(q[rows]), *q.shape[1:]), q[rows]])
            out[rows] = plain_attend(square, keys_values, q.shape[2] ** -0.5, True)[0][-len(q[rows]) :]
        return out


@pytest.fixture
def cudnn_shapes(monkeypatch):
    """Puts torch in cuDNN's place, at a small scale. Gives the shapes that it has seen."""
    shapes = set()

    def attend(q, keys_values, scale, causal):
        shapes.add((q.shape, q.stride(), keys_values.shape, causal))
        return plain_attend(q, keys_values, scale, causal)

    for name, value in {"BLOCK": 64, "GRAIN": 32, "PIECE_COST": 0, "_attend": attend}.items():
        monkeypatch.setattr(attention_cudnn, name, value)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    return shapes


def test_pieces_squares_and_blocks_add_up_to_attention(cudnn_shapes):
    sequences = Sequences("interpreter", [200, 40, 64], 2, 1, libraries=cudnn)
    step = [(1, 39, 40), (0, 70, 200), (2, 0, 64)]
    batch = sequences.builder.build(sequences.spans(step))
    assert [piece[:2] for piece in batch.shares[0].pieces] == [(70, 128), (128, 192), (0, 64)]
    sequences.assert_right(attention(sequences.queries(step), sequences.cache, batch), step)


def test_the_first_step_builds_every_cudnn_shape_however_short_it_is(cudnn_shapes):
    sequences = Sequences("interpreter", [200], 2, 1, libraries=cudnn)
    sequences.assert_right(sequences.attend([(0, 0, 1)]), [(0, 0, 1)])
    built = set(cudnn_shapes)
    assert not sequences.builder.build(sequences.spans([(0, 0, 1)])).shares
    sequences.attend([(0, 70, 192)])
    assert built and cudnn_shapes == built


def test_flashinfer_gets_the_right_rows_when_it_serves_both_phases(monkeypatch):
    wrappers = dict.fromkeys(
        ["BatchPrefillWithPagedKVCacheWrapper", "BatchDecodeWithPagedKVCacheWrapper"], PlainWrapper
    )
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(**wrappers))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.cuda, "Event", lambda: SimpleNamespace(record=int, synchronize=int))
    spec = importlib.util.find_spec("baton.kernels.attention_flashinfer")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))  # a copy that no other test imports
    module.WORKSPACE_BYTES = 0

    def libraries(geometry, device):
        return [module.FlashInfer(geometry, device, chunks, 0) for chunks in (True, False)]

    sequences = Sequences("interpreter", [50, 33, 7], 2, 1, 64, dtype=torch.bfloat16, libraries=libraries)
    mixed = [(1, 32, 33), (0, 20, 50), (2, 6, 7)]
    for step in (mixed, mixed[1:2], mixed[::2]):
        sequences.assert_right(sequences.attend(step), step)


def test_short_chunks_and_graphs_stay_with_triton(monkeypatch):
    def spans(start, end):
        return Spans(*np.array([[start], [end], [0], [0]]), np.zeros(4096, np.int32))

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    library = attention_cudnn.CudnnChunks(torch.device("cpu"))
    for start, end, pad_to in [(0, 600, 0), (6000, 7000, 0), (9000, 9001, 0), (8192, 9216, 1024)]:
        _, left = library.take(spans(start, end), pad_to)
        assert (left.starts.tolist(), left.ends.tolist()) == ([start], [end])


@pytest.mark.gpu
@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize(
    "step",
    [[(1, 0, 4096)], [(1, 0, 3999)], [(1, 5, 6), (0, 16_500, 18_300), (1, 100, 4000)], [(0, 7000, 12_000)]],
    ids=str,
)
def test_cudnn_matches_the_reference(step, fp8_cache):
    sequences = Sequences("cuda", [18_300, 4096], **LLAMA, fp8_cache=fp8_cache, libraries=cudnn)
    batch = sequences.builder.build(sequences.spans(step))
    assert batch.shares
    sequences.assert_right(attention(sequences.queries(step), sequences.cache, batch), step)


@pytest.mark.gpu
@pytest.mark.parametrize("phases", [("prefill",), ("decode",), ("prefill", "decode")], ids="+".join)
def test_flashinfer_matches_the_reference(phases):
    sequences = Sequences("cuda", [150, 33, 1, 2530], **LLAMA, libraries=flashinfer(*phases))
    mixed = [(1, 32, 33), (0, 100, 150), (2, 0, 1), (3, 1000, 2530)]
    assert len(sequences.builder.build(sequences.spans(mixed)).shares) == len(phases)
    for step in (mixed, mixed[1::2], mixed[::2]):
        sequences.assert_right(sequences.attend(step), step)


@pytest.mark.gpu
def test_a_graph_replays_flashinfer_for_other_sequences():
    sequences = Sequences("cuda", [150, 33, 2530], **LLAMA, libraries=flashinfer("decode"))
    step = [(0, 149, 150), (2, 2529, 2530), (1, 15, 16)]
    q, blank, graph = sequences.queries(step, pad_to=4), sequences.builder.build([], pad_to=4), torch.cuda.CUDAGraph()
    attention(q, sequences.cache, blank)
    with torch.cuda.graph(graph):
        out = attention(q, sequences.cache, blank)
    sequences.builder.build(sequences.spans(step), pad_to=4)
    graph.replay()
    sequences.assert_right(out, step)
