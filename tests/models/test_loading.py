import errno
import importlib.util
import json
import subprocess
import sys

import pytest
import torch

from baton.cluster.errors import StartError
from baton.cluster.machine import host_memory_bytes, usable_cores
from baton.engine.device import pick_device
from baton.engine.memory import Memory, PoolSizer
from baton.kernels.linear import Linear
from tests.models.drive import assert_matches, generate, load, random_prompts
from tests.models.tiny import tiny_model

GIB = 2**30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_model("llama", folder)
    return folder


def refusal(folder, **settings):
    with pytest.raises(StartError) as raised:
        load(folder, **settings)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("architectures", ["MambaForCausalLM"], "MambaForCausalLM"),
        ("architectures", ["LlamaForSequenceClassification"], "LlamaForSequenceClassification"),
        ("model_type", "gemma", "gemma"),
        ("hidden_act", "gelu", "gelu"),
        ("quantization_config", {"quant_method": "awq"}, "awq"),
        ("rope_scaling", {"type": "dynamic", "factor": 2.0}, "dynamic"),
        ("rope_scaling", {"rope_type": "longrope", "long_factor": [1.0]}, "longrope"),
        ("rope_scaling", {"rope_type": "llama3", "factor": 2.0}, "low_freq_factor"),
        ("rope_scaling", {"mrope_section": [2, 3, 3]}, "mrope_section"),
        ("partial_rotary_factor", 0.5, "0.5"),
        ("sliding_window", 8, "8"),
        ("layer_types", ["full_attention", "linear_attention"], "linear_attention"),
        ("is_causal", False, "false"),
        ("num_key_value_heads", 3, "divide"),
        ("hidden_size", "64", "integer"),
        ("head_dim", 512, "256"),
    ],
)
def test_an_unsupported_config_value_is_refused_by_name(folder, key, value, named):
    message = refusal(folder, json_model_override_args=json.dumps({key: value}))
    assert key in message
    assert named in message


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"device": "gpu"}, "--device must be"),
        ({"device": "cuda:-1"}, "--device must be"),
        ({"device": "cuda:99"}, "--device cuda:99"),
        ({"page_size": 24}, "--page-size"),
        ({"kv_tokens": 15}, "--kv-tokens 15"),
        ({"kv_tokens": 10**13}, "--kv-tokens 10000000000000 needs"),
        ({"context_length": 2049}, "--context-length 2049"),
        ({"json_model_override_args": "{"}, "--json-model-override-args"),
        ({"json_model_override_args": "[]"}, "--json-model-override-args"),
        ({"deterministic": True, "dtype": "bfloat16"}, "--deterministic"),
        (
            {"load_format": "dummy", "json_model_override_args": '{"vocab_size": 1000000000, "hidden_size": 1024}'},
            "out of memory: the weights need",
        ),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(folder, settings, named):
    assert named in refusal(folder, **settings)


def test_a_folder_without_a_config_is_refused(tmp_path):
    assert "config.json" in refusal(tmp_path)


def test_a_gpu_without_triton_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert pick_device("cuda:1") == torch.device("cuda", 1)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(StartError, match="triton"):
        pick_device("auto")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_running_out_of_memory_is_one_line(folder, device):
    def too_large(shape, dtype, device):
        return torch.empty(2**58, dtype=dtype, device=device)

    def no_shared_memory(shape, dtype, device):
        raise OSError(errno.ENOSPC, "No space left on device")

    for allocate_pool in (too_large, no_shared_memory):
        assert refusal(folder, device=device, allocate_pool=allocate_pool).startswith("out of memory")


def test_the_pool_has_whole_pages_and_is_no_larger_than_is_useful(folder):
    assert load(folder, kv_tokens=100).pool.shape == (2, 6, 2, 2, 16, 16)
    loaded = load(folder, kv_tokens=None, context_length=40, max_running_requests=5, chunked_prefill_size=None)
    assert (loaded.pool.shape[1], loaded.context_length, loaded.chunk_tokens, loaded.vocab_size) == (15, 40, 512, 512)


def test_yarn_by_override_extends_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    reference = tiny_model("qwen3", tmp_path / "yarn", max_position_embeddings=128, rope_parameters=dict(yarn))
    tiny_model("qwen3", tmp_path, max_position_embeddings=32)
    loaded = load(tmp_path, json_model_override_args=json.dumps({"rope_scaling": yarn}))
    assert loaded.context_length == 128
    assert_matches(reference, generate(loaded, random_prompts(124), new_tokens=4))


def test_loading_imports_neither_transformers_nor_triton():
    code = "import sys, baton.engine.loading; sys.exit('transformers' in sys.modules or 'triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


SIZER = PoolSizer(page_size=16, page_bytes=2**20, context_length=16 * 1024, max_running_requests=256)


@pytest.mark.parametrize(
    ("on_gpu", "free", "weights", "fraction", "pool"),
    [
        (True, 64, 15, 0.5, 25),
        (True, 30, 15, 0.5, 25),  # a neighbour that started first changes nothing
        (True, 64, 15, None, 53),
        (True, 30, 15, None, 26),  # the default takes what a neighbour leaves, less room for steps
        (True, 9, 70, None, 1),
        (False, 79, 1, None, 19),
        (False, 50, 30, None, 1),  # beyond the usual share, for one full context
    ],
)
def test_the_pool_takes_this_nodes_share_of_80_gib(on_gpu, free, weights, fraction, pool):
    memory = Memory(on_gpu, 80 * GIB, free * GIB, weights * GIB, working_bytes=4 * GIB)
    assert SIZER.pages(memory, None, fraction) == pool * 1024


@pytest.mark.parametrize(
    ("free", "fraction", "message"),
    [(64, 0.1, "leaves no KV pool"), (20, 0.5, "--mem-fraction-static 0.5 needs 25.00 GiB"), (3, None, "no KV pool")],
)
def test_a_share_that_does_not_fit_is_refused(free, fraction, message):
    with pytest.raises(StartError, match=message):
        SIZER.pages(Memory(True, 80 * GIB, free * GIB, 15 * GIB, 4 * GIB), None, fraction)


@pytest.mark.parametrize(
    "files",
    [
        {"self": "0::/a/b", "a/b/memory.max": "max", "a/memory.max": "1000", "a/b/cpu.max": "50000 100000"},
        {
            "self": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a",
            "memory/memory.limit_in_bytes": "1000",
            "cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_count(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host_memory_bytes(tmp_path / "self", tmp_path) == 1000
    assert usable_cores(tmp_path / "self", tmp_path) == 1


def test_deterministic_is_refused_where_a_matmul_depends_on_its_batch(folder, monkeypatch):
    monkeypatch.setattr(Linear, "__call__", lambda layer, x: x * len(x))
    assert "cannot keep --deterministic" in refusal(folder, deterministic=True)
