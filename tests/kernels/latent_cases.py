"""Random sequences for latent attention, and a float64 reference that expands every key and value."""

from array import array

import torch

from baton.kernels.attention_work import HOPPER_SHARED_BYTES
from baton.kernels.batch import BatchBuilder
from baton.kernels.latent import LatentLayer, absorb_and_store, latent_attention
from baton.kernels.latent_work import LatentPlanner
from baton.kernels.rope import rope_table
from tests.kernels.attention_cases import Span
from tests.kernels.paths import device_of

# Heads, and the sizes of a key's unrotated and rotated parts, of a value and of a latent.
SMALL, DEEPSEEK = (6, 24, 8, 20, 40), (16, 128, 64, 128, 512)


class InterpretedBuilder(BatchBuilder):
    def _new_planner(self):
        return LatentPlanner(self._geometry, self._context_length, processors=4, shared_bytes=HOPPER_SHARED_BYTES)


class Latents:
    """`path` is "cpu", "interpreter" or "cuda". A step is a list of (sequence, start, end)."""

    def __init__(self, path, lengths, sizes, dtype, interleaved=True, fp8_weights=False, **options):
        torch.manual_seed(0)
        device, (heads, nope, rope, value_dim, rank) = torch.device(device_of(path)), sizes
        self.builder = (InterpretedBuilder if path == "interpreter" else BatchBuilder)(
            heads=heads, kv_heads=1, head_dim=rank + rope, page_size=16, dtype=dtype, device=device, latent=True,
            context_length=max(lengths), graph_rows=max(8, len(lengths)), graph_tokens=64, **options,
        )  # fmt: skip
        expansion, scales = torch.randn(heads, nope + value_dim, rank, device=device), None
        if fp8_weights:
            scales = (0.5 + torch.rand(heads, nope + value_dim, 1, device=device)) / rank**0.5
        expansion = expansion.to(torch.float8_e4m3fn) if fp8_weights else (expansion / rank**0.5).to(dtype)
        norm = (1 + 0.2 * torch.randn(rank, device=device)).to(dtype)
        rotations = rope_table(rope, max(lengths), {"rope_theta": 1e4}, device)
        scale = 2 / (nope + rope) ** 0.5  # sharp enough that a wrong key shows
        self.layer = LatentLayer(expansion, scales, nope, norm, 1e-6, rotations, interleaved, scale)
        counts = [-(-length // 16) for length in lengths]
        self.tables = [array("i", table.tolist()) for table in (1 + torch.randperm(sum(counts))).split(counts)]
        self.cache = torch.full((1 + sum(counts), 1, 1, 16, rank + rope), torch.nan, dtype=dtype, device=device)
        if options.get("fp8_cache"):
            self.cache = self.cache.to(torch.float8_e4m3fn)
        self.widths = heads * (nope + rope), rank + rope
        self.projected = [torch.randn(length, sum(self.widths), dtype=dtype, device=device) for length in lengths]

    def parts(self, rows):
        q, kv = rows.split(self.widths, dim=1)
        return q.unflatten(1, (len(self.layer.expansion), -1)), kv

    def spans(self, step):
        return [Span(start, end, self.tables[sequence]) for sequence, start, end in step]

    def store(self, step, pad_to=0, mixed=False):
        batch = self.builder.build(self.spans(step), pad_to=pad_to, mixed=mixed)
        rows = torch.cat([self.projected[sequence][start:end] for sequence, start, end in step])
        rows = torch.cat([rows, rows[:1].expand(max(0, pad_to - len(rows)), -1)])
        return absorb_and_store(*self.parts(rows), self.layer, self.cache, batch), batch

    def store_all(self):
        self.store([(sequence, 0, len(rows)) for sequence, rows in enumerate(self.projected)])

    def attend(self, step, pad_to=0, mixed=False):
        queries, batch = self.store(step, pad_to, mixed)
        return latent_attention(queries, self.layer, self.cache, batch)

    def reference(self, sequence, start, end):
        layer = self.layer
        q, kv = self.parts(self.projected[sequence][:end].double())
        latents = torch.rms_norm(kv[:, : layer.rank], [layer.rank], layer.norm.double(), layer.eps)
        k, v = torch.einsum("kr,hdr->khd", latents, layer.widened().double()).split([layer.nope, layer.value_dim], 2)
        turns = torch.complex(*layer.rotations[:end].double().chunk(2, dim=1))

        def as_complex(x):
            return torch.complex(*((x[..., 0::2], x[..., 1::2]) if layer.interleaved else x.chunk(2, dim=-1)))

        q_rope = as_complex(q[start:, :, layer.nope :]) * turns[start:, None]
        scores = torch.einsum("qhd,kd->hqk", q_rope, (as_complex(kv[:, layer.rank :]) * turns).conj()).real
        scores = (scores + torch.einsum("qhd,khd->hqk", q[start:, :, : layer.nope], k)) * layer.softmax_scale
        scores.masked_fill_((torch.arange(start, end)[:, None] < torch.arange(end)).to(q.device), -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)

    def assert_right(self, result, step):
        expected = torch.cat([self.reference(*span) for span in step])
        errors = (result[: len(expected)].double() - expected).norm(dim=-1) / expected.norm(dim=-1)
        if self.cache.dtype == torch.float8_e4m3fn:
            assert errors.mean() < 0.1
        else:
            assert errors.max() < {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 4e-2}[result.dtype]
