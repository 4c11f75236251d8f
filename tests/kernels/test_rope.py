import pytest
import torch
from transformers import LlamaConfig, Qwen2_5_VLTextConfig, Qwen3VLTextConfig
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb as rotate_halves
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb as rotate_neighbours
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding

from baton.kernels.rope import Axes, pair_axes, rope_and_store, rope_table
from tests.kernels.paths import DTYPES, PATHS, assert_rounds_like, assert_rows_independent, device_of, module_of, random

DEFAULT = {"rope_type": "default", "rope_theta": 10000.0}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 8192}
HEADS, KV_HEADS, PAGE_SIZE = 6, 2, 4


@pytest.mark.parametrize("head_dim", [64, 96])
@pytest.mark.parametrize(
    "parameters",
    [
        DEFAULT,
        {**DEFAULT, "rope_type": "linear", "factor": 2.5},
        {**DEFAULT, "rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5},
        LLAMA3,
        {**LLAMA3, "factor": 3.0, "low_freq_factor": 2.0, "high_freq_factor": 7.0},
        YARN,
        {**YARN, "factor": 3.0, "partial_rotary_factor": 0.25},
        {**YARN, "attention_factor": 0.8},
        {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
        {**YARN, "mscale": 0.7, "attention_factor": None},
        {**YARN, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        {**YARN, "beta_fast": 4.0, "beta_slow": 4.0, "truncate": False},
    ],
)
def test_table_matches_transformers(parameters, head_dim):
    config = LlamaConfig(head_dim=head_dim, max_position_embeddings=32768, rope_parameters=dict(parameters))
    positions = torch.arange(0, 32768, 151)
    cos, sin = (x[0].chunk(2, dim=1)[0] for x in LlamaRotaryEmbedding(config)(torch.zeros(1), positions[None]))
    table = rope_table(2 * cos.shape[1], 32768, config.rope_parameters, "cpu")
    torch.testing.assert_close(table[positions], torch.cat([cos, sin], dim=1), rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({**DEFAULT, "rope_type": "dynamic", "factor": 2.0}, "dynamic"),
        ({"rope_theta": 1e4, "type": "longrope"}, "longrope"),
        ({**DEFAULT, "mrope_section": [16, 24, 24]}, "mrope_section"),
        ({**DEFAULT, "rope_type": "linear"}, "factor"),
        ({**YARN, "factor": None}, "factor"),
        ({**LLAMA3, "rope_theta": 0}, "rope_theta"),
    ],
)
def test_unsupported_parameters_are_refused_by_name(parameters, named):
    with pytest.raises(ValueError, match=named):
        rope_table(64, 16, parameters, "cpu")


def split(projection):
    return projection.split([HEADS, KV_HEADS, KV_HEADS], dim=1)


def rotated_by_transformers(x, cos_sin, interleaved):
    cos, sin = cos_sin[None].to(x.dtype).chunk(2, dim=2)
    if interleaved:
        turned = rotate_neighbours(x[None, ..., : cos_sin.shape[1]], sin, cos)[0]
        return torch.cat([turned, x[..., cos_sin.shape[1] :]], dim=2)
    return rotate_halves(x[None], x[None], cos.repeat(1, 1, 2), sin.repeat(1, 1, 2), unsqueeze_dim=2)[0][0]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("head_dim", "rotary_dim", "interleaved", "normed"),
    [
        (128, 128, False, False),
        (96, 96, False, True),
        (96, 24, False, False),
        (64, 64, True, False),
        (80, 40, True, True),
    ],
)
def test_rotation_and_store_match_transformers(path, dtype, head_dim, rotary_dim, interleaved, normed):
    device = device_of(path)
    q, k, v = split(random(3, HEADS + 2 * KV_HEADS, head_dim, dtype=dtype, device=device))
    positions, slots = torch.tensor([[499, 0, 17], [9, -1, 0]], dtype=torch.int32, device=device)
    table = rope_table(rotary_dim, 500, YARN, device)
    expected, weights = [], []
    for seed, x in enumerate((q, k)):
        norm = Qwen3RMSNorm(head_dim, eps=0.1).requires_grad_(False)
        norm.weight.data = 1 + random(head_dim, dtype=dtype, device=device, seed=seed) / 4
        weights.append(norm.weight if normed else None)
        expected.append(rotated_by_transformers(norm(x) if normed else x, table[positions], interleaved))
    # A layer in the middle, so that a write to slot -1 would show.
    pool = torch.zeros((3, 3, 2, KV_HEADS, PAGE_SIZE, head_dim), dtype=dtype, device=device)

    module_of("rope", path).rope_and_store(
        q,
        k,
        v,
        positions,
        slots,
        table,
        pool[1],
        interleaved=interleaved,
        q_norm=weights[0],
        k_norm=weights[1],
        eps=0.1,
    )

    written = pool[1, [2, 0], :, :, [1, 0]]
    assert_rounds_like(q, expected[0], path)
    assert_rounds_like(written[:, 0], expected[1][[0, 2]], path)
    assert torch.equal(written[:, 1], v[[0, 2]])
    assert pool.count_nonzero() == written.count_nonzero()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("sections", "interleaved"), [([16, 24, 24], False), ([24, 20, 20], True), ([21, 17, 10], True)]
)
def test_three_axes_match_transformers(path, dtype, sections, interleaved):
    device, head_dim = device_of(path), 2 * sum(sections)
    config_class, embedding_class = (
        (Qwen3VLTextConfig, Qwen3VLTextRotaryEmbedding)
        if interleaved
        else (Qwen2_5_VLTextConfig, Qwen2_5_VLRotaryEmbedding)
    )
    parameters = {**DEFAULT, "rope_theta": 30.0}  # so that even the last pair turns
    shape = {"hidden_size": HEADS * head_dim, "num_attention_heads": HEADS, "head_dim": head_dim}
    embedding = embedding_class(config_class(**shape, rope_parameters={**parameters, "mrope_section": sections}))
    # Text, two tokens of an image, and text that lags behind its position.
    places = torch.tensor([[3, 3, 3], [4, 4, 31], [4, 17, 9], [32, 32, 32]], dtype=torch.int32)
    positions, slots = torch.tensor([[3, 31, 373, 499], [0, 1, 2, 3]], dtype=torch.int32)
    q, k, v = split(random(4, HEADS + 2 * KV_HEADS, head_dim, dtype=dtype, device=device))
    cos, sin = (x.to(device) for x in embedding(q.cpu(), places.T[:, None]))
    expected_q, expected_k = rotate_halves(q[None], k[None], cos, sin, unsqueeze_dim=2)
    cache = q.new_zeros((1, 2, KV_HEADS, PAGE_SIZE, head_dim))
    of_pair = torch.tensor(pair_axes(sections, interleaved), dtype=torch.int32, device=device)
    axes, table = Axes((places - positions[:, None]).to(device), of_pair), rope_table(head_dim, 500, parameters, device)

    module_of("rope", path).rope_and_store(q, k, v, positions.to(device), slots.to(device), table, cache, axes=axes)

    assert_rounds_like(q, expected_q[0], path)
    assert_rounds_like(cache[0, 0].transpose(0, 1), expected_k[0], path)
    assert torch.equal(cache[0, 1].transpose(0, 1), v)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rows_rotation_ignores_its_batch(path, dtype):
    device = device_of(path)
    projection = random(131, HEADS + 2 * KV_HEADS, 96, dtype=dtype, device=device)
    table, weight = rope_table(72, 131, LLAMA3, device), random(96, dtype=dtype, device=device)
    positions = torch.arange(131, dtype=torch.int32, device=device)

    def run(rows):
        q, k, v = split(projection[rows].clone())
        cache = projection.new_zeros((131, 2, KV_HEADS, 1, 96))
        module_of("rope", path).rope_and_store(
            q, k, v, positions[rows], positions[rows], table, cache, q_norm=weight, k_norm=weight, eps=1e-6
        )
        return torch.cat([q.flatten(1), cache[rows].flatten(1)], dim=1)

    assert_rows_independent(run, path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_fp8_cache_on_the_cpu_takes_the_nearest_value_in_its_range(dtype):
    q, k, v = split(torch.zeros(2, HEADS + 2 * KV_HEADS, 4, dtype=dtype))
    k[:], v[:] = torch.tensor([1000, -500, 1.0625, 1.1875]), torch.tensor([-470, 0.3, 2**-9, 2**-11])
    cache = torch.zeros(1, 2, KV_HEADS, PAGE_SIZE, 4, dtype=torch.float8_e4m3fn)
    positions, slots = torch.tensor([[0, 0], [-1, 2]], dtype=torch.int32)
    rope_and_store(q, k, v, positions, slots, rope_table(4, 1, DEFAULT, "cpu"), cache)
    assert cache[0, :, 1, 2].tolist() == [[448, -448, 1, 1.25], [-448, 0.3125, 2**-9, 0]]
    assert cache.float().count_nonzero() == 7 * KV_HEADS


def test_tensors_that_do_not_fit_are_refused():
    q, k, v = split(torch.zeros(2, HEADS + 2 * KV_HEADS, 8))
    cache, table, ids = torch.zeros(1, 2, KV_HEADS, PAGE_SIZE, 8), torch.zeros(4, 8), torch.zeros(2, dtype=torch.int32)
    with pytest.raises(ValueError, match="must fit"):
        rope_and_store(q, q, v, ids, ids, table, cache)
    with pytest.raises(ValueError, match="slots"):
        rope_and_store(q, k, v, ids, ids[:1], table, cache)
    with pytest.raises(ValueError, match="table"):
        rope_and_store(q, k, v, ids, ids, torch.zeros(4, 16), cache)
    for positions, slots in ((ids + 4, ids), (ids, ids + PAGE_SIZE)):
        with pytest.raises(IndexError, match="outside"):
            rope_and_store(q, k, v, positions, slots, table, cache)
    with pytest.raises(ValueError, match="axes"):
        rope_and_store(q, k, v, ids, ids, table, cache, axes=Axes(ids.new_zeros(3, 2).T, ids.new_zeros(4)))
    with pytest.raises(ValueError, match="dtype"):
        rope_and_store(q, k, v, ids, ids, table, cache.half())
