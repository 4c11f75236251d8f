import pytest
import torch

from baton.bootstrap.transport import Copier


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("pages", [[*range(40, 60), *range(3, 30)], list(range(50, 3, -1))], ids=["runs", "scattered"])
def test_a_block_holds_its_pages_in_order_however_they_lie(device, dtype, pages):
    source = torch.randn(3, 64, 2, 8, 16, 128, device=device).to(dtype)
    target, places = torch.zeros_like(source), [page + 1 for page in pages]
    block = torch.empty(2, len(pages), *source.shape[2:], dtype=dtype, pin_memory=source.is_cuda)
    expected = target.view(torch.uint8).cpu().clone()
    expected[1:, places] = source.view(torch.uint8).cpu()[1:, pages]

    copier = Copier(source.device)
    copier.gather(source[1:], pages, block)
    copier.scatter(target[1:], places, block)
    assert torch.equal(block.view(torch.uint8), expected[1:, places])
    assert torch.equal(target.view(torch.uint8).cpu(), expected)
