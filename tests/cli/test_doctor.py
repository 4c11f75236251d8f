import json
import socket

import pytest
from click.testing import CliRunner

from baton.cli.doctor import doctor
from tests.cluster.etcd_server import etcd_servers
from tests.models.drive import load
from tests.models.mixtures import tiny_mixture
from tests.models.tiny import tiny_model


def examine(*args):
    """The exit status, and by check the worst finding."""
    result = CliRunner().invoke(doctor, ["--json", "--grpc-port=0", *map(str, args)], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert report["ok"] == (result.exit_code == 0)
    assert all(each["fix"] for each in report["checks"] if each["status"] in ("fault", "warning"))
    findings = sorted(report["checks"], key=lambda each: each["status"] == "fault")
    return result.exit_code, {each["check"]: each for each in findings}


@pytest.fixture
def model(tmp_path):
    tiny_model("llama", tmp_path)
    return tmp_path


def test_a_sound_machine_passes_with_the_pool_that_a_node_would_make(model):
    with etcd_servers(model / "etcd") as (etcd,):
        flags = ["--port=0", "--device=cpu", "--prefill=0", "--max-running-requests=8", f"--etcd={etcd.url}"]
        status, found = examine(model, *flags)
    assert status == 0 and [found[name]["status"] for name in ("device", "memory", "ports", "etcd")] == ["ok"] * 4
    assert f"({load(model, kv_tokens=None).pool.shape[1] * 16:,} tokens)" in found["memory"]["detail"]
    assert "no tokenizer" in found["model"]["detail"]


def test_ranks_replicas_and_a_drafter_are_checked_and_counted(model):
    def look(check, *flags, folder=model):
        status, found = examine(folder, "--port=0", "--device=cpu", "--kv-tokens=2048", *flags)
        return status, found[check]["detail"]

    status, detail = look("memory", "--prefill-tp-size=4", "--dp-size=2")
    assert status == 0 and "for 8 x" in detail and "and 2 x" in detail
    status, detail = look("model", "--decode-tp-size=3")
    assert status == 1 and "--tp-size 3 must divide" in detail
    drafting = ["--speculative-algorithm=draft", "--speculative-draft-model-path"]
    assert look("memory", *drafting, model)[0] == 0
    status, detail = look("model", *drafting, "./missing")
    assert status == 1 and detail.startswith("--speculative-draft-model-path")
    exact = ["--deterministic", "--prefill-tp-size=2"]
    assert look("model", *exact)[0] == 0
    tiny_mixture("mixtral", model / "mixtral")
    status, detail = look("model", *exact, folder=model / "mixtral")
    assert status == 1 and "cannot keep --deterministic" in detail


def test_every_fault_is_found_in_one_run(model):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port, etcd = taken.getsockname()[1], f"127.0.0.1:{deaf.getsockname()[1]}"
        status, found = examine(model, f"--port={port}", f"--etcd={etcd}", "--device=cuda:99")
        assert examine(f"--url={etcd}", "--device=cpu")[1]["cluster"]["status"] == "fault"
    assert status == 1
    for name, cause in {"device": "cuda:99", "model": "truncated", "ports": str(port), "etcd": etcd}.items():
        assert found[name]["status"] == "fault" and cause in found[name]["detail"]


def test_a_pool_that_cannot_fit_is_a_fault(model):
    status, found = examine(model, "--port=0", "--device=cpu", f"--kv-tokens={2**40}")
    assert status == 1 and found["memory"]["status"] == "fault" and "--kv-tokens" in found["memory"]["detail"]


@pytest.mark.parametrize(
    ("check", "flags"),
    [
        ("flags", "--kv-store-size=1GB"),
        ("memory", f"--kv-host-tokens={2**40}"),
        ("memory", f"--kv-host-tokens={2**40} --prefill=0"),
        ("store", "--kv-store={model}/config.json/kv"),
    ],
)
def test_what_up_would_refuse_is_a_fault(model, check, flags):
    status, found = examine(model, "--port=0", "--device=cpu", *flags.format(model=model).split())
    assert status == 1 and found[check]["status"] == "fault"
