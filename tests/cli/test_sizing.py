import json
from dataclasses import replace
from pathlib import Path

import pytest

from baton.cli.flag_checks import check_flags
from baton.cli.footprint import rank_parameters, rank_token_numbers
from baton.cli.sizing import Machine, describe_sizing, devices_of, size_nodes
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

LLAMA_8B = str(Path(__file__).parents[2] / "bench/shapes/llama-3.1-8b")
GIB = 1 << 30


def test_each_node_gets_a_gpu_of_its_own_where_there_are_enough():
    nodes = size_nodes(Settings(model=LLAMA_8B), Machine(64, 512 * GIB, gpus=4))
    assert [(node.device, node.mem_fraction_static) for node in nodes] == [("cuda:0", None), ("cuda:1", None)]


def test_nodes_that_share_a_gpu_divide_it_and_say_so():
    machine = Machine(64, 512 * GIB, gpus=2)
    nodes = size_nodes(Settings(model=LLAMA_8B, decode=2), machine)
    assert [node.mem_fraction_static for node in nodes] == [0.405, None, 0.405]
    shared, alone = describe_sizing(nodes, machine)
    assert shared.startswith("2 nodes share cuda:0") and "--prefill 0" in shared and "--itl-target" in shared
    assert "faster" not in alone


def test_cpu_nodes_divide_the_cores_and_a_quarter_of_the_memory():
    nodes = size_nodes(Settings(model=LLAMA_8B, decode=3), Machine(14, 4096 * GIB, gpus=0))
    assert {(node.device, node.threads, node.mem_fraction_static) for node in nodes} == {("cpu", 3, 0.0625)}


@pytest.mark.parametrize("memory_gib", [64, 128, 256])
def test_a_cpu_share_grows_to_hold_a_model_that_fits(memory_gib):
    node, _ = size_nodes(Settings(model=LLAMA_8B), Machine(8, memory_gib * GIB, gpus=0))
    assert 8.031e9 * 4 < node.mem_fraction_static * memory_gib * GIB <= memory_gib * GIB / 2


def test_what_the_user_set_stays():
    settings = Settings(model=LLAMA_8B, device="cuda:3", threads=9, mem_fraction_static=0.3)
    assert size_nodes(settings, Machine(2, GIB, gpus=4)) == [settings, settings]


def test_host_tiers_that_fit_one_at_a_time_but_not_together_are_refused():
    machine = Machine(cores=8, memory_bytes=100 * GIB, gpus=2)
    settings = Settings(model=LLAMA_8B, kv_host_tokens=8192 * 60)
    assert size_nodes(replace(settings, kv_cache_dtype="fp8"), machine)
    with pytest.raises(StartError, match=r"for each of 2 nodes needs 120\.00 GiB"):
        size_nodes(settings, machine)


def test_each_rank_of_each_replica_gets_a_gpu_and_its_part_of_the_cores():
    machine = Machine(24, 512 * GIB, gpus=12)
    nodes = size_nodes(Settings(model=LLAMA_8B, prefill_tp_size=2, pp_size=2, dp_size=2), machine)
    assert [(node.tp_size, node.dp_rank) for node in nodes] == [(2, 0), (2, 1), (1, 0), (1, 1)]
    assert [device for node in nodes for device in devices_of(node)] == [f"cuda:{index}" for index in range(12)]
    assert {(node.threads, node.mem_fraction_static) for node in nodes} == {(2, None)}
    assert describe_sizing(nodes, machine)[2] == "1 node has cuda:8, cuda:9, with --threads 2 for each of its 2 ranks"


def test_nodes_may_share_gpus_but_the_ranks_of_one_may_not():
    machine = Machine(64, 512 * GIB, gpus=3)
    nodes = size_nodes(Settings(model=LLAMA_8B, tp_size=2), machine)
    assert [(node.device, node.mem_fraction_static) for node in nodes] == [("cuda:0", 0.405)] * 2
    with pytest.raises(StartError, match=r"--tp-size 4 and --pp-size 1 needs 4 GPUs from cuda:0 on.*shows 3"):
        size_nodes(Settings(model=LLAMA_8B, decode_tp_size=4), machine)
    with pytest.raises(StartError, match="needs 2 GPUs from cuda:2 on"):
        size_nodes(Settings(model=LLAMA_8B, pp_size=2, device="cuda:2"), machine)
    assert size_nodes(Settings(model=LLAMA_8B, prefill=0, tp_size=4, nnodes=2), machine)


def test_a_rank_on_a_cpu_gets_room_for_its_own_share_of_the_weights():
    whole, half = size_nodes(
        Settings(model=LLAMA_8B, decode_tp_size=2, context_length=4096), Machine(6, 192 * GIB, gpus=0)
    )
    assert whole.threads == half.threads == 2
    assert 8.031e9 * 2 < half.mem_fraction_static * 192 * GIB < 8.031e9 * 4 < whole.mem_fraction_static * 192 * GIB


SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}
LATENT = {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32, "q_lora_rank": 48}


@pytest.mark.parametrize(
    ("family", "sizes", "token_numbers"),
    [
        ("mixtral", {"num_local_experts": 8, "num_key_value_heads": 2}, 4 * 2 * 2 * 32),
        ("qwen3_moe", {"num_experts": 16, "moe_intermediate_size": 96, "num_key_value_heads": 4}, 4 * 2 * 4 * 32),
        (
            "deepseek_v3",
            {"n_routed_experts": 16, "moe_intermediate_size": 96, "first_k_dense_replace": 0} | LATENT,
            320,
        ),
    ],
)
def test_the_estimate_is_just_above_what_transformers_builds(family, sizes, token_numbers, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, vocab_size=512, **SMALL, **sizes)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    assert parameters < rank_parameters(Settings(model=str(tmp_path))) < 1.03 * parameters
    assert rank_token_numbers(Settings(model=str(tmp_path))) == token_numbers


def test_an_encoder_and_a_drafter_get_room_by_the_size_of_their_files(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": SMALL | {"vocab_size": 8}, "vision_config": {}}))
    settings, machine = Settings(model=str(tmp_path), context_length=64), Machine(8, GIB, gpus=0)

    def shares(**flags):
        return {node.mem_fraction_static for node in size_nodes(replace(settings, **flags), machine)}

    assert shares() == {None}
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(GIB // 16)
    (alone,), (drafting,) = shares(), shares(speculative_draft_model_path=str(tmp_path))
    assert 1 / 8 < alone < 2 / 8 < drafting < 1 / 2
    with pytest.raises(StartError, match=r"needs 2\.00 GiB"):
        size_nodes(replace(settings, kv_host_tokens=2**17), machine)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"decode_tp_size": 2, "transport": "ipc"}, "--transport ipc needs a KV pool in one process"),
        ({"speculative_algorithm": "draft"}, "needs a --speculative-draft-model-path"),
        ({"prefill_tp_size": 2, "prefill": 0}, "--prefill-tp-size does nothing with --prefill 0"),
        ({"media_hosts": "*.example.com"}, "--media-hosts takes HOST"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_anything_starts(flags, reason):
    with pytest.raises(StartError, match=reason):
        check_flags("up", Settings(**flags))
