import os
import secrets
import sys

import psutil
import pytest

from baton.cli import affinity
from baton.cli.affinity import claim, own_cores
from baton.cli.part import Part
from baton.cluster.machine import gpu_count, gpu_pci_address


@pytest.fixture
def name():
    return f"baton-test-{secrets.token_hex(4)}"


def cpus(*spans):
    return frozenset(cpu for first, last in spans for cpu in range(first, last + 1))


def single_cores(count):
    return [frozenset({cpu}) for cpu in range(count)]


def test_each_node_gets_whole_cores_near_its_gpu_and_the_other_parts_get_the_rest(name):
    cores = [frozenset({core, core + 16}) for core in range(16)]
    sockets = [cpus((0, 7), (16, 23)), cpus((8, 15), (24, 31))]
    with claim(cores, [sockets[0], sockets[1], sockets[0]], 4, name) as layout:
        assert layout.nodes == [cpus((5, 7), (21, 23)), cpus((12, 15), (28, 31)), cpus((2, 4), (18, 20))]
        assert layout.rest == cpus((0, 1), (8, 11), (16, 17), (24, 27))
        assert layout.summary.endswith("5-7,21-23; 12-15,28-31; 2-4,18-20")


def test_a_node_gets_the_cores_of_all_its_ranks(name):
    left, right = cpus((0, 19)), cpus((20, 39))
    with claim(single_cores(40), [left, right, right], 4, name, ranks=[2, 1]) as layout:
        assert layout.nodes == [cpus((12, 19), (32, 39)), cpus((24, 31))]


def test_clusters_never_share_a_core_and_one_that_ends_frees_its_own(name):
    cores, near = single_cores(16), [cpus((0, 15))]
    with claim(cores, near, 4, name) as first, claim(cores, near, 4, name) as second:
        assert first.nodes + second.nodes == [cpus((8, 15)), cpus((4, 7))]
        with claim(cores, near, 4, name) as third:
            assert not third.nodes and not third.rest and "too few" in third.summary
    with claim(cores, near, 4, name) as later:
        assert later.nodes == first.nodes


def test_a_cluster_that_cannot_give_every_node_enough_keeps_none(name):
    cores, near = single_cores(11), cpus((0, 10))
    with claim(cores, [near, near], 4, name) as crowded, claim(cores, [near], 4, name) as single:
        assert not crowded.nodes and single.nodes == [cpus((4, 10))]


def test_only_inherited_cpus_are_given_and_none_under_a_quota(monkeypatch, tmp_path):
    inherited = cpus((9000, 9009))
    device = tmp_path / "bus/pci/devices/0000:1b:00.0"
    device.mkdir(parents=True)
    (device / "local_cpulist").write_text("8000-9005,9008,9010-9999\n")
    monkeypatch.setattr(affinity, "SYSFS", tmp_path)
    monkeypatch.setattr(affinity, "gpu_pci_address", lambda index: device.name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: inherited - {9001} | {1, 2})
    monkeypatch.setattr(affinity, "usable_cores", lambda: 11)
    with own_cores(["cuda:0"]) as layout, own_cores(["cpu"]) as on_cpu:
        assert layout.nodes == [cpus((9003, 9005), (9008, 9008))] and not on_cpu.nodes
    monkeypatch.setattr(affinity, "usable_cores", lambda: 10)
    with own_cores(["cuda:0"]) as layout:
        assert not layout.nodes and "quota" in layout.summary


def test_a_part_starts_on_its_cpus_and_the_supervisor_stays_on_its_own():
    before = os.sched_getaffinity(0)
    part = Part("decode", [sys.executable, "-c", "import time; time.sleep(60)"], {}, {max(before)})
    part.start()
    try:
        assert psutil.Process(part.pid).cpu_affinity() == [max(before)] and os.sched_getaffinity(0) == before
    finally:
        part.bury(0)


@pytest.mark.gpu
def test_a_gpus_address_is_the_one_that_torch_knows():
    import torch

    gpu = torch.cuda.get_device_properties(0)
    assert gpu_pci_address(0) == f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    assert gpu_pci_address(gpu_count()) is None
