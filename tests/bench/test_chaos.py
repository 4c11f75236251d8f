"""`baton bench chaos` and `baton bench overload`, as a user runs them."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from baton.cli.chaos import chaos
from baton.cluster.errors import StartError
from tests.running import BATON, wait_until

SMALLEST = ("--prefill=0", "--decode=1", "--routers=1", "--max-running-requests=4", "--max-queued-requests=2")


@contextlib.contextmanager
def bench(*arguments):
    """Yields the process, and afterwards checks that it left no file, namespace or process."""
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"TMPDIR": scratch, "XDG_RUNTIME_DIR": scratch}
        with subprocess.Popen([*BATON, "bench", *map(str, arguments)], env=env, start_new_session=True) as process:
            try:
                yield process
            finally:
                process.terminate()
        assert os.listdir(scratch) == []
        assert not list(Path("/var/run/netns").glob(f"baton-{process.pid}-*"))

        def survivors():
            return [each for each in psutil.process_iter(["environ"]) if scratch in str(each.info["environ"])]

        wait_until(lambda: not survivors(), 10)


def test_no_kind_of_fault_fails_or_changes_an_answer(tmp_path):
    # With this seed both cuts are long and hit nodes, and the freezes are short.
    arguments = ("--faults=6", "--kinds=all", "--requests=12", "--clients=6", "--seed=519")
    with bench("chaos", *arguments, "--json", tmp_path / "report") as process:
        assert process.wait() == 0
    report = json.loads((tmp_path / "report").read_text())
    assert {fault["kind"] for fault in report["faults"]} == {"kill", "freeze", "freeze-top", "drain", "cut", "cut-kv"}
    assert report["requests"]["answered"] > 0
    assert report["requests"]["failed"] == report["requests"]["changed"] == report["leaked_pages"] == 0
    # A cut that dropped nothing would have made no router act.
    assert all(fault["requests_hit"] for fault in report["faults"] if fault["kind"] in ("cut", "cut-kv"))


def test_under_overload_each_request_is_answered_or_refused(tmp_path):
    with bench("overload", *SMALLEST, "--requests=6", "--duration=2", "--json", tmp_path / "report") as process:
        assert process.wait() == 0
    report = json.loads((tmp_path / "report").read_text())
    assert report["requests"]["answered"] > 0 and report["requests"]["refused"] > 0
    assert report["requests"]["failed"] == report["failovers"] == 0
    assert set(report["samples"][-1]["processes"]) == {"gateway", "router-1", "decode-1", "decode-1 engine"}


def test_ctrl_c_leaves_nothing_behind():
    with bench("chaos", "--kinds=cut") as process:
        wait_until(lambda: len(psutil.Process(process.pid).children()) >= 7)
        assert len(list(Path("/var/run/netns").glob(f"baton-{process.pid}-*"))) == 7
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--kinds=kill,cut-kv"], "cut and cut-kv need root"), (["--decode=1"], "--decode must be at least 2")],
)
def test_what_cannot_be_done_is_refused_by_name(monkeypatch, arguments, message):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(StartError, match=message):
        CliRunner().invoke(chaos, arguments, catch_exceptions=False)
