"""The small kernels compile for an H100, at Llama-3.1-8B's sizes and at awkward ones."""

import re
from collections import Counter

import numpy as np
import torch

from baton.kernels import (
    activation_triton,
    attention_blocks_triton,
    fp8_triton,
    norm_triton,
    pages_triton,
    rope_triton,
    sampling_triton,
)
from baton.kernels.sampling import ROW
from tests.kernels.paths import DTYPES
from tests.kernels.sm90 import compile_for_sm90


def launch_layer(dtype, rows):
    x = torch.empty(rows, 4096, dtype=dtype)
    norm_triton.rms_norm(x, None, x[0], 1e-5)
    norm_triton.rms_norm(x, x, x[0], 1e-5)
    activation_triton.silu_and_mul(torch.empty(rows, 2 * 14336, dtype=dtype))
    # Step metadata and page ids are slices of one buffer, at any alignment.
    ids = torch.zeros(2 * rows, dtype=torch.int32)[rows:]
    weight = torch.empty(96, dtype=dtype)
    for head_dim, rotary_dim, options in [
        (128, 128, {}),
        (128, 128, {"axes": (ids.new_zeros(rows, 3), ids.new_zeros(64))}),
        (96, 48, {"interleaved": True, "q_norm": weight, "k_norm": weight}),
    ]:
        q, k, v = torch.empty(rows, 48, head_dim, dtype=dtype).split([32, 8, 8], dim=1)
        cache = torch.empty(rows, 2, 8, 16, head_dim, dtype=dtype)
        rope_triton.rope_and_store(q, k, v, ids, ids, torch.empty(rows, rotary_dim), cache, **options)
    pool = torch.empty(2, rows, 2, 8, 16, 128, dtype=dtype)
    for source_ids, target_ids in [(ids, None), (None, ids), (ids, ids)]:
        pages_triton.move_pages(pool, source_ids, pool, target_ids, rows)


def launch_sampling(dtype, rows, vocab):
    records = np.zeros(rows, ROW)
    records["logprobs"] = 1
    sampling_triton.sample(torch.empty(rows, vocab, dtype=dtype), records, np.zeros((rows, 2), np.int32))
    sampling_triton.sample(torch.empty(rows, vocab + 3, dtype=dtype)[:, 3:], records, np.zeros((0, 2), np.int32))


def launch_all():
    for dtype, vocab in zip(DTYPES, [1000, 50257, 128256], strict=True):
        for rows in (1, 3, 16):
            launch_layer(dtype, rows)
            launch_sampling(dtype, rows, vocab)


def test_every_dtype_compiles_with_no_variant_for_a_batch_size():
    kernels = compile_for_sm90(launch_all)
    variants = {"_rms_norm": 2, "_silu_and_mul": 1, "_rope_and_store": 3, "_move_pages": 3}
    variants |= dict.fromkeys(["_edit", "_scan", "_pick", "_weigh_groups", "_write_logprobs"], 1)
    assert Counter(kernel.name for kernel in kernels) == {name: n * len(DTYPES) for name, n in variants.items()}
    # Only the odd vocabulary, whose loads are not vectors, may spill.
    assert len([kernel for kernel in kernels if kernel.stack_bytes]) <= 1
    # Top-k's floor lies just under a score, which for a score of 0 is a subnormal number.
    assert not any(re.search(r"setp\S*ftz", kernel.ptx) for kernel in kernels)


def launch_fp8_and_blocks():
    ids = torch.zeros(64, dtype=torch.int32)
    for rows in (1, 3, 16, 17, 64):
        x = torch.empty(rows, 4096, dtype=torch.bfloat16)
        fp8_triton.rms_norm(x, x, x[0], 1e-5)
        fp8_triton.silu_and_mul(torch.empty(rows, 2 * 14336, dtype=x.dtype))
        weight = torch.empty(4096, 4096, dtype=torch.float8_e4m3fn)
        fp8_triton.linear(*fp8_triton.quantise(x), weight, torch.empty(1, 4096), None, x.dtype)
        cache = torch.empty(rows, 2, 8, 16, 128, dtype=weight.dtype)
        rope_triton.rope_and_store(*x.view(rows, 32, 128).split([16, 8, 8], 1), ids, ids, torch.empty(9, 128), cache)
        attention_blocks_triton.gather_block(cache, ids, rows, 0, rows, 1024, x.dtype)
        heads, totals = x.view(rows, 32, 128), torch.empty(32, 1024)
        attention_blocks_triton.fold_into(heads, totals[:, rows:], heads, totals)


def test_fp8_and_block_kernels_compile_in_few_variants():
    kernels = compile_for_sm90(launch_fp8_and_blocks)
    once = ["_rms_norm_fp8", "_silu_and_mul_fp8", "_quantise", "_rope_and_store", "_gather_block", "_fold_into"]
    assert Counter(kernel.name for kernel in kernels) == dict.fromkeys(once, 1) | {"_fp8_linear": 3}
    assert not any(kernel.stack_bytes for kernel in kernels)
    assert all("satfinite" in kernel.ptx for kernel in kernels if kernel.name == "_rope_and_store")
