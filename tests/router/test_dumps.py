import json
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.router.dumps import writers
from baton.router.dumps.flags import check_dump_flags, public_settings
from baton.router.dumps.folders import MAX_CRASH_FILES, RequestsFolder, write_crash_file
from baton.router.dumps.history import RECENT_S, Recent
from baton.router.dumps.notes import Count
from tests.running import wait_until

# A router's recorder with one open request, and then its end.
DYING = """
import asyncio, ctypes, os, signal, sys, types
from baton.cluster.settings import Settings
from baton.proto.inference_pb2 import GenerateRequest
from baton.router.dumps.recorder import recording

async def main():
    fleet = types.SimpleNamespace(nodes={})
    async with recording(Settings(crash_dump_folder=sys.argv[1]), "router-01", "secret", fleet) as recorder:
        recorder.on_open(object(), GenerateRequest(rid="poison", text="x"))
        exec(sys.argv[2])

asyncio.run(main())
"""
ENDS = {
    "ctypes.string_at(0)": "Segmentation fault",
    "os.kill(os.getpid(), signal.SIGQUIT)": "Quit",
    "raise KeyError('oops')": "KeyError: 'oops'",
    "os.kill(os.getpid(), signal.SIGKILL)": "SIGKILL",
    "recorder._link._process.kill(); recorder._link._process.wait(); recorder.on_tick(1);"
    "recorder.on_open(object(), GenerateRequest(rid='poison')); os.abort()": "Aborted",
}


def test_each_death_of_a_router_gives_one_dump_and_a_drain_none(tmp_path):
    def run(end, folder):
        process = subprocess.Popen([sys.executable, "-P", "-c", DYING, folder, end], cwd=tmp_path)
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        assert (process.wait() == 0) == (end == "pass")
        if "SIGKILL" in end:  # after any other, the file is there before the router is gone
            wait_until(lambda: list(folder.glob("crash-*")))
        return [[json.loads(line) for line in path.read_text().splitlines()] for path in folder.glob("crash-*")]

    with ThreadPoolExecutor() as threads:
        *dumps, drained = threads.map(run, [*ENDS, "pass"], [tmp_path / str(number) for number in range(9)])
    assert not drained
    for [(header, record)], reason in zip(dumps, ENDS.values(), strict=True):
        assert reason in header["crash"]["reason"]
        assert (record["rid"], record["outcome"]) == ("poison", "unfinished")


def test_routers_that_share_a_folder_keep_it_within_the_limit_together(tmp_path):
    limit_bytes, rng = 10_000, random.Random(0)
    (tmp_path / "requests-of-mine.jsonl").write_text("")
    routers = [RequestsFolder(str(tmp_path), limit_bytes, f"router-{n}", lambda: b"header\n") for n in range(12)]
    for number in range(500):
        line = b"%d %s\n" % (number, b"x" * rng.randrange(900))
        rng.choice(routers).append(line)
        contents = [path.read_bytes() for path in tmp_path.glob("*router*")]
        assert min(limit_bytes // 2, number * 100) <= sum(map(len, contents)) <= limit_bytes
        assert all(content.startswith(b"header\n") for content in contents)
        assert any(content.endswith(line) for content in contents)
    with pytest.raises(OSError, match="does not fit"):
        routers[0].append(b"x" * limit_bytes)
    assert (tmp_path / "requests-of-mine.jsonl").exists()


def test_a_full_disk_leaves_no_torn_line(tmp_path):
    folder = RequestsFolder(str(tmp_path), 10**9, "router-1", lambda: b"header\n")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    folder.append(b"first\n")
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        with pytest.raises(OSError):
            folder.append(b"a line that does not fit\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    folder.append(b"last\n")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"header\nfirst\nlast\n"]


def test_a_stuck_disk_drops_records_and_counts_each(monkeypatch):
    class Stuck:
        file_bytes = 1000
        freed = threading.Event()

        def append(self, lines):
            self.freed.wait()
            raise OSError("no space")

    monkeypatch.setattr(writers, "MAX_QUEUED_BYTES", 100)
    counts = [0] * len(Count)
    writer = writers.RequestsWriter(Stuck(), counts)
    for _ in range(50):
        writer.add(b"ten bytes\n")
    Stuck.freed.set()
    writer.close(time.monotonic() + 30)
    assert (counts[Count.WRITTEN], counts[Count.NOT_QUEUED], counts[Count.NOT_WRITTEN]) == (0, 40, 10)


def test_a_loop_of_crashes_keeps_the_latest_dumps(tmp_path):
    paths = [write_crash_file(str(tmp_path), "router-1", [b"x"]) for _ in range(MAX_CRASH_FILES + 3)]
    assert sorted(tmp_path.iterdir()) == paths[3:]


def test_recent_requests_are_bounded_by_age_and_by_size():
    recent = Recent(max_bytes=3)
    for second, line in enumerate([b"a", b"b", b"c", b"d"]):
        recent.add(line, second)
    assert recent.read(4) == ([b"b", b"c", b"d"], 1)
    assert recent.read(RECENT_S + 1.5) == ([b"c", b"d"], 0)


def test_settings_are_shown_without_secrets():
    secrets = dict.fromkeys(("api_key", "admin_key", "cluster_secret", "etcd_password"), "hunter2")
    urls = {"etcd": "me:hunter2@a:1,https://me:h@/,hunter2@b:2", "otlp_traces_endpoint": "http://c/v1?key=hunter2"}
    shown = public_settings(Settings(**secrets, **urls))
    assert "hunter2" not in json.dumps(shown)
    assert (shown["etcd"], shown["otlp_traces_endpoint"]) == ("a:1,https://b:2", "http://c/v1")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"dump_requests_size": "1GB"}, "needs --dump-requests-folder"),
        ({"dump_requests_size": "lots"}, "--dump-requests-size must be a size"),
        ({"crash_dump_folder": os.devnull}, "--crash-dump-folder .* is not a folder"),
    ],
)
def test_a_bad_flag_stops_the_start(flags, cause):
    with pytest.raises(StartError, match=cause):
        check_dump_flags(Settings(**flags))
