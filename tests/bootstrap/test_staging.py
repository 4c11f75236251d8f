from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.bootstrap.staging import Staging


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("least_run_bytes", [0, 1 << 30], ids=["copies", "kernel"])
def test_a_block_holds_its_pages_in_order_however_they_lie(device, dtype, least_run_bytes, monkeypatch):
    monkeypatch.setattr("baton.bootstrap.staging.LEAST_RUN_BYTES", least_run_bytes)
    pages = [*range(40, 60), 35, 34, *range(3, 30)]
    source = torch.randn(4, 64, 2, 8, 16, 128, device=device).to(dtype)
    target, places, layers = torch.zeros_like(source), [page + 1 for page in pages], slice(1, 3)
    expected = target.view(torch.uint8).cpu().clone()
    expected[layers, places] = block = source.view(torch.uint8).cpu()[layers, pages]
    sending, receiving = Staging(source, block.nbytes), Staging(target, block.nbytes)

    with ThreadPoolExecutor(1) as lane:
        lane.submit(sending.gather, layers, pages).result()
        receiving.bytes[:] = sending.bytes
        lane.submit(receiving.scatter, layers, places).result()
    assert bytes(sending.bytes) == block.numpy().tobytes()
    assert torch.equal(target.view(torch.uint8).cpu(), expected)
