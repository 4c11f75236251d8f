"""cuDNN and FlashInfer, beside the Triton kernels that take what they leave."""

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


def test_pieces_squares_and_blocks_add_up_to_attention(monkeypatch):
    """The cutting and folding, at a small scale and with torch in cuDNN's place."""
    for name, value in {"BLOCK": 64, "GRAIN": 32, "PIECE_COST": 0, "_attend": plain_attend}.items():
        monkeypatch.setattr(attention_cudnn, name, value)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    sequences = Sequences("interpreter", [200, 40, 64], 2, 1, libraries=cudnn)
    step = [(1, 39, 40), (0, 70, 200), (2, 0, 64)]
    batch = sequences.builder.build(sequences.spans(step))
    assert [piece[:2] for piece in batch.shares[0].pieces] == [(70, 128), (128, 192), (0, 64)]
    sequences.assert_right(attention(sequences.queries(step), sequences.cache, batch), step)


def test_short_chunks_and_graphs_stay_with_triton():
    def spans(start, end):
        return Spans(*np.array([[start], [end], [0], [0]]), np.zeros(4096, np.int32))

    library = attention_cudnn.CudnnChunks(torch.device("cpu"))
    for start, end, pad_to in [(0, 600, 0), (6000, 7000, 0), (9000, 9001, 0), (8192, 9216, 1024)]:
        assert library.take(spans(start, end), pad_to)[0] is None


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
