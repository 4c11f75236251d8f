import pytest
import torch

from baton.kernels import encoder_attention_triton
from baton.kernels.encoder_attention import Packing, encoder_attention
from tests.kernels.paths import PATHS, device_of, random
from tests.kernels.sm90 import compile_for_sm90

LENGTHS = [1, 70, 64, 5]


def attend(path, qkv, lengths):
    packing = Packing(lengths, qkv.device)
    if path == "interpreter":
        return encoder_attention_triton.attend(qkv, packing.offsets, max(lengths))
    return encoder_attention(qkv, packing)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("dtype", "head_dim", "tolerance"), [(torch.float32, 26, 1e-5), (torch.float16, 32, 4e-3)])
def test_each_sequence_attends_to_all_of_itself_and_to_nothing_else(path, dtype, head_dim, tolerance):
    qkv = random(sum(LENGTHS), 3, 2, head_dim, dtype=dtype, device=device_of(path))
    together = attend(path, qkv, LENGTHS)
    for part, actual in zip(qkv.split(LENGTHS), together.split(LENGTHS), strict=True):
        q, k, v = part.double().unbind(1)
        weights = (torch.einsum("qhd,khd->hqk", q, k) / head_dim**0.5).softmax(-1)
        torch.testing.assert_close(actual.double(), torch.einsum("hqk,khd->qhd", weights, v), atol=tolerance, rtol=0)
        assert torch.equal(attend(path, part.clone(), [len(part)]), actual)


def launch():
    for lengths in ([512, 3], [1]):
        qkv = torch.empty(sum(lengths), 3, 12, 64, dtype=torch.bfloat16)
        encoder_attention_triton.attend(qkv, Packing(lengths, qkv.device).offsets, max(lengths))


def test_one_kernel_for_an_h100_serves_every_batch():
    [kernel] = compile_for_sm90(launch)
    assert kernel.stack_bytes == 0
