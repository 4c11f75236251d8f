"""`baton up` with real processes."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.models.tiny import tiny_model
from tests.running import http, is_gone, running_cluster, wait_until

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model("llama", folder)
    return folder


@pytest.fixture
def private(tmp_path_factory):
    """The environment of a cluster whose every file lands in one empty folder."""
    return {"XDG_RUNTIME_DIR": str(tmp_path_factory.mktemp("run"))}


def descendants(cluster):
    return psutil.Process(cluster.process.pid).children(recursive=True)


def part(cluster, command):
    children = psutil.Process(cluster.process.pid).children()
    return next(child for child in children if command in child.cmdline())


def send_printed_request(cluster):
    line = cluster.wait_until(lambda: re.search(r"curl .*\n", cluster.log())).group()
    _, url, _, _, _, body = shlex.split(line)
    return http.post(url, json=json.loads(body)).raise_for_status().json()


def test_it_serves_restarts_what_ends_on_the_same_ports_and_leaves_nothing_after_ctrl_c(model, private):
    with running_cluster(model, env=private, named=False) as cluster:
        assert send_printed_request(cluster)["output_ids"]
        assert [name.split("-")[-1] for name in os.listdir(private["XDG_RUNTIME_DIR"])] == ["default"]
        with running_cluster(model, "--prefill=0", env=private, named=False, wait=False) as second:
            second.wait_until(lambda: "join it with --cluster up-" in second.log() and descendants(second))
            loading = descendants(second)
            second.process.terminate()
            assert second.process.wait(30) == 0 and all(map(is_gone, loading))

        decode = part(cluster, "decode")
        old = [decode, *decode.children(), part(cluster, "router"), part(cluster, "gateway")]
        decode.kill()
        old[-2].kill()
        old[-1].terminate()
        cluster.wait_until(lambda: all(map(is_gone, old)))
        cluster.wait_until(
            lambda: [n for n in cluster.nodes("decode") if n["state"] == "ready" and n["pid"] != decode.pid]
        )
        assert send_printed_request(cluster)["output_ids"]
        assert "--grpc-port=" + cluster.grpc_address.split(":")[1] in part(cluster, "router").cmdline()

        processes = descendants(cluster)
        cluster.process.send_signal(signal.SIGINT)
        assert cluster.process.wait(30) == 0
        wait_until(lambda: all(map(is_gone, processes)), 10)
        assert not os.listdir(private["XDG_RUNTIME_DIR"])
        assert "Traceback" not in cluster.log()


def test_nodes_that_cannot_start_end_it_with_one_line(model, private):
    with running_cluster(model, "--device=abacus", env=private, wait=False) as cluster:
        assert cluster.process.wait(120) == 1
        (line,) = [line for line in cluster.log().splitlines() if "--device must be" in line]
        assert line == cluster.log().splitlines()[-1] and "Traceback" not in cluster.log()
    assert not os.listdir(private["XDG_RUNTIME_DIR"])


def pip(*args):
    subprocess.run(
        [sys.executable, "-m", "pip", *map(str, args), "-q", "--no-deps", "--no-build-isolation"], check=True
    )


def installed(source, site):
    """The package's files and its command, by path."""
    pip("install", "--no-compile", "--target", site, source)
    files = [site / "bin/baton", *(site / "baton").rglob("*")]
    return {file.relative_to(site): file.read_bytes() for file in files if file.is_file()}


def test_an_install_serves_outside_the_checkout_and_nothing_outlives_a_kill(model, private, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
    pip("wheel", clone, "--wheel-dir", tmp_path)
    # The two are equal, so only one is started: its first start compiles the CPU kernels.
    assert installed(next(tmp_path.glob("*.whl")), site) == installed(f"git+{clone.as_uri()}", tmp_path / "from-git")
    env = private | {"PYTHONPATH": str(site)}
    with running_cluster(model, "--prefill=0", "--no-restart", env=env, baton=[site / "bin/baton"]) as cluster:
        assert send_printed_request(cluster)["output_ids"]
        where = [sys.executable, "-P", "-c", "import baton.node.server as server; print(server.__file__)"]
        assert subprocess.check_output(where, env=part(cluster, "decode").environ(), text=True).startswith(str(site))

        part(cluster, "router").kill()
        cluster.wait_until(lambda: "left dead" in cluster.log())
        processes = descendants(cluster)
        cluster.process.kill()
        wait_until(lambda: all(map(is_gone, processes)), 10)
