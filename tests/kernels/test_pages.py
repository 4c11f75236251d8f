import pytest
import torch

from baton.kernels import pages, pages_triton
from tests.kernels.paths import DTYPES, PATHS, device_of, random


@pytest.fixture(params=PATHS)
def device(request, monkeypatch):
    def move_with_triton(source, source_ids, target, target_ids):
        count = len(target_ids if source_ids is None else source_ids)
        pages_triton.move_pages(source, source_ids, target, target_ids, count)

    if request.param == "interpreter":
        monkeypatch.setattr(pages, "_move", move_with_triton)
    return device_of(request.param)


def ids(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layers", [slice(None), slice(1, 2), slice(0, 3, 2)])
def test_moves_touch_the_named_pages_and_no_others(device, dtype, layers):
    # A page of one and a half blocks, and pools of different sizes.
    source = random(3, 7, 2, 2, 16, 96, dtype=dtype, device=device)
    blank = random(3, 5, 2, 2, 16, 96, dtype=dtype, device=device, seed=1)
    source_ids, target_ids = ids([6, 0, 3], device), ids([1, 4, 0], device)
    expected, scattered, copied = blank.clone(), blank.clone(), blank.clone()
    expected[layers, target_ids] = source[layers, source_ids]

    block = pages.gather_pages(source[layers], source_ids)
    pages.scatter_pages(scattered[layers], target_ids, block)
    pages.copy_pages(source[layers], source_ids, copied[layers], target_ids)

    assert torch.equal(block, source[layers, source_ids])
    assert torch.equal(scattered, expected)
    assert torch.equal(copied, expected)


def test_moving_no_pages_changes_nothing(device):
    pool, none = random(2, 3, 2, 1, 4, 8, device=device), ids([], device)
    before, block = pool.clone(), pages.gather_pages(pool, none)
    pages.scatter_pages(pool, none, block)
    pages.copy_pages(before, none, pool, none)
    assert block.shape == (2, 0, 2, 1, 4, 8)
    assert torch.equal(pool, before)


def test_pages_that_do_not_fit_are_refused():
    pool = torch.zeros(2, 3, 2, 1, 4, 8)
    for source in (pool[:1], pool.half(), torch.zeros(2, 3, 2, 1, 8, 4)):
        with pytest.raises(ValueError, match="do not fit"):
            pages.copy_pages(source, ids([0]), pool, ids([1]))
    with pytest.raises(ValueError, match="3 source pages for 1"):
        pages.scatter_pages(pool, ids([1]), pool.clone())
    with pytest.raises(ValueError, match="int32"):
        pages.gather_pages(pool, torch.tensor([0]))


@pytest.mark.gpu
def test_pages_beyond_two_billion_elements_are_reached():
    pool = torch.empty((2, 70_000, 2, 8, 16, 128), dtype=torch.bfloat16, device="cuda")
    block, last = random(2, 1, 2, 8, 16, 128, dtype=pool.dtype, device="cuda"), ids([69_999], "cuda")
    pages.scatter_pages(pool, last, block)
    assert torch.equal(pool[:, -1:], block)
    assert torch.equal(pages.gather_pages(pool, last), block)
