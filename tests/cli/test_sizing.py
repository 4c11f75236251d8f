from dataclasses import replace
from pathlib import Path

import pytest

from baton.cli.sizing import Machine, describe_sizing, size_nodes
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
