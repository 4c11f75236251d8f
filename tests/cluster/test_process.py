import signal
import subprocess
import sys

import psutil

from baton.cluster.machine import host_memory_bytes, usable_cores
from tests.running import is_gone, wait_until

FAMILY = """
import os, sys, time
from baton.cluster.process import follow_parent, spawn
follow_parent()
if (depth := int(sys.argv[1])):
    spawn([*sys.orig_argv[:-1], str(depth - 1)])
else:
    print("all started", flush=True)
time.sleep(300)
"""
SLOW_DRAIN = """
import asyncio
from baton.cluster.process import run_service
async def main(stop):
    print("serving", flush=True)
    await stop.wait()
    print("draining", flush=True)
    await asyncio.sleep(300)
run_service(main)
"""


def test_no_descendant_outlives_a_kill_not_even_a_frozen_one():
    with subprocess.Popen([sys.executable, "-c", FAMILY, "2"], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        child, grandchild = psutil.Process(parent.pid).children(recursive=True)
        child.suspend()
        parent.kill()
    wait_until(lambda: is_gone(child) and is_gone(grandchild), 10)


def test_the_first_signal_asks_for_a_drain_and_the_second_ends_the_process():
    with subprocess.Popen([sys.executable, "-c", SLOW_DRAIN], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"serving\n"
        process.terminate()
        assert process.stdout.readline() == b"draining\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 128 + signal.SIGINT


def test_the_limits_of_an_enclosing_control_group_count(tmp_path):
    (tmp_path / "pod/container").mkdir(parents=True)
    (tmp_path / "groups").write_text("0::/pod/container\n")
    (tmp_path / "pod/container/cpu.max").write_text("max 100000\n")
    (tmp_path / "pod/cpu.max").write_text("150000 100000\n")
    (tmp_path / "pod/memory.max").write_text("1048576\n")
    assert usable_cores(tmp_path / "groups", tmp_path) == 1
    assert host_memory_bytes(tmp_path / "groups", tmp_path) == 1 << 20
