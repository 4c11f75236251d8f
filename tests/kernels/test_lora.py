import random as seeded

import pytest
import torch

from baton.kernels import lora, lora_triton
from baton.kernels.linear import Linear
from baton.kernels.lora import LoraWork, Slots, most_tiles, most_words, sort_into_tiles
from baton.kernels.norm import rms_norm
from baton.models.lora import AdapterLayout, Factors
from tests.kernels.paths import PATHS, device_of, module_of, random
from tests.kernels.sm90 import compile_for_sm90

# For each adapter, its rank in each projection.
RANKS = [(16, 16, 16), (5, 0, 40), (0, 33, 1)]


class Layer:
    def __init__(self, inputs, widths, dtype, device, ranks=RANKS):
        names = [f"layer.{index}" for index in range(len(widths))]
        shapes = {f"{name}.weight": (width, inputs) for name, width in zip(names, widths, strict=True)}
        layout = AdapterLayout([names], shapes, "012", max(map(max, ranks)), dtype, torch.device("cpu"))
        weights = torch.full((len(ranks), layout.slot_numbers), torch.nan, dtype=dtype)
        self.adapters = []
        for slot, own in enumerate(ranks):
            factors = {
                name: Factors(random(rank, inputs, seed=slot) / inputs**0.5, random(width, rank, seed=slot), 1 / rank)
                for name, width, rank in zip(names, widths, own, strict=False)
                if rank
            }
            self.adapters.append(adapter := layout.pack(factors))
            weights[slot, : len(adapter.weights)] = adapter.weights
        table = torch.stack([adapter.table for adapter in self.adapters])
        self.slots = Slots(weights.to(device), table.to(device), layout.max_rank, layout.sites)
        self.names, self.site = names, layout.sites[names[0]]

    def work(self, owners, step_rows=0):
        rows = {slot: [row for row, owner in enumerate(owners) if owner == slot] for slot in set(owners) - {None}}
        tiles = sort_into_tiles(rows, step_rows or len(owners), most_tiles(len(owners), len(self.adapters)))
        return LoraWork(self.slots, torch.from_numpy(tiles).to(self.slots.table.device))

    def expected(self, x, base, owners):
        x, out = x.cpu().double(), base.cpu().double()
        for row, owner in enumerate(owners):
            for name, part in zip(self.names, out[row].split(list(self.site.widths)), strict=True):
                if owner is not None and (own := self.adapters[owner].factors.get(name)):
                    part += own.scale * own.b.double() @ (own.a.double() @ x[row])
        return out


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("dtype", "inputs", "widths"), [(torch.float32, 301, (70, 8, 130)), (torch.float16, 1040, (272, 48))]
)
def test_each_row_gains_its_own_adapters_product_in_short_and_long_steps_alike(path, dtype, inputs, widths):
    device, adapt = device_of(path), module_of("lora", path).adapt
    layer, owners = Layer(inputs, widths, dtype, device), [0, None, 2, 1, 2] + [0] * 17
    x, base = (random(len(owners), size, dtype=dtype, device=device) for size in (inputs, sum(widths)))
    tolerance = 1e-5 if dtype == torch.float32 else 4e-3
    for rows in (lora.TINY_STEP_ROWS, lora.SHORT_STEP_ROWS, lora.SHORT_STEP_ROWS + 1):
        out = adapt(x, base.clone, layer.work(owners, rows), layer.site)
        torch.testing.assert_close(out.cpu().double(), layer.expected(x, base, owners), atol=tolerance, rtol=tolerance)
        assert torch.equal(out[1], base[1])


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "widths"), [(4096, (4096, 1024, 1024)), (14336, (4096,)), (896, (4864, 4864))])
def test_a_large_layers_rows_have_the_same_bits_in_any_step_and_behind_any_product(inputs, widths):
    layer = Layer(inputs, widths, torch.bfloat16, "cuda", RANKS[:2] * 4)
    owners = seeded.Random(0).choices([None, *range(8)], k=700)
    x = random(700, inputs, dtype=torch.bfloat16, device="cuda")
    linear, gain = Linear(random(sum(widths), inputs, dtype=x.dtype, device="cuda") / inputs**0.5), x[0].abs()
    for rows in (1, 16, 33, 64, 200):
        normed = rms_norm(x, None, gain, 1e-5)[0]
        base = torch.cat((linear(normed[:rows]), linear(normed[rows:])))
        expected, work = lora.adapt(normed, base.clone, layer.work(owners), layer.site), layer.work(owners[:rows])
        close = layer.expected(normed[:5], base[:5], owners[:5])
        torch.testing.assert_close(expected[:5].cpu().double(), close, atol=0.03, rtol=0.02)
        graph, outs = torch.cuda.CUDAGraph(), []
        lora.adapt(normed[:rows], lambda: linear(normed[:rows]), work, layer.site)  # noqa: B023
        with torch.cuda.graph(graph):  # here launches overlap, and each input reuses the memory of a wrong one
            for _ in range(20):
                rms_norm(x[-rows:], None, gain, 1e-5)
                own = rms_norm(x[:rows], None, gain, 1e-5)[0]
                outs.append(lora.adapt(own, lambda: linear(own), work, layer.site))  # noqa: B023
                own = None
        graph.replay()
        assert all(torch.equal(out, expected[:rows]) for out in outs)


def test_a_graphs_tiles_hold_any_step_of_its_size():
    rng = seeded.Random(0)
    for _ in range(300):
        rows, slots = rng.choice([1, 8, 64, 512, 640]), rng.choice([1, 3, 16])
        by_slot = {}
        for row in range(rows):
            by_slot.setdefault(min(row, rng.randrange(slots)), []).append(row)
        tiles = sort_into_tiles(by_slot, rows, most_tiles(rows, slots))
        assert len(tiles) == most_tiles(rows, slots)
        assert tiles.size <= most_words(rows + rng.randrange(2), slots)
        assert sorted(row for row in tiles[:, 1:].flat if row >= 0) == list(range(rows))


def launch_all():
    lora_triton.launches_early = lambda tensor: True
    lora_triton.tile_rows = lambda tensor: (64,)
    layer = Layer(4096, (8192, 1024, 1024), torch.bfloat16, "cpu")
    x, out = (torch.empty(1024, size, dtype=torch.bfloat16) for size in (4096, 10240))
    for rows in (3, 128, 1024):
        lora_triton.adapt(x[:rows], lambda: out, layer.work([0, 1, 2], rows), layer.site)


def test_the_kernels_compile_for_an_h100_with_wide_loads_and_no_spills():
    kernels = compile_for_sm90(launch_all)
    assert len(kernels) == 6
    for kernel in kernels:
        assert not kernel.stack_bytes
        assert ".b16" not in "".join(line for line in kernel.ptx.splitlines() if ".global" in line)
