import gzip
import json
from pathlib import Path

import pytest

from baton.cluster.errors import RequestError
from baton.node.profiler import LONGEST_S, Profiler
from baton.proto.admin_pb2 import StartProfile
from tests.models.drive import generate, load, random_prompts
from tests.models.tiny import tiny_model


def complete_events(path):
    """Those of a file in Chrome's Trace Event Format, each with the fields that the format requires."""
    events = [
        event for event in json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"] if event["ph"] == "X"
    ]
    assert all({"name", "pid", "tid"} <= event.keys() and event["ts"] >= 0 <= event["dur"] for event in events)
    return events


@pytest.fixture
def profiler(tmp_path):
    return Profiler("decode-1", str(tmp_path / "traces"), layers=32, on_gpu=False, on_step_thread=lambda work: work())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_trace_holds_the_steps_between_start_step_and_num_steps(device, tmp_path):
    tiny_model("llama", tmp_path)
    loaded = load(tmp_path, device=device)
    profiler = Profiler("decode-1", str(tmp_path), len(loaded.pool), loaded.pool.is_cuda, loaded.on_step_thread)
    profiler.start(StartProfile(start_step=1, num_steps=2, record_shapes=True), step=0, now=0)
    for step, length in enumerate([21, 22, 23, 24], 1):
        generate(loaded, random_prompts(length), new_tokens=1)
        if profiler.active:
            profiler.follow(step, now=0)
    outcome = profiler.stop(step=4).result()
    assert (outcome["steps"], outcome["stopped_by"]) == (2, "num_steps")
    events = complete_events(outcome["path"])
    if device == "cuda":
        assert any(event["cat"] == "kernel" for event in events)
    else:
        lookups = [event["args"]["Input Dims"] for event in events if event["name"] == "aten::index_select"]
        assert [dims[2] for dims in lookups if dims[0] == [512, 64]] == [[22], [23]]


def test_a_forgotten_profile_stops_by_itself(profiler):
    profiler.start(StartProfile(), step=0, now=0)
    with pytest.raises(RequestError, match="already"):
        profiler.start(StartProfile(), step=0, now=0)
    profiler.follow(step=1, now=LONGEST_S)
    assert not profiler.active and profiler.stop(step=1).result()["stopped_by"] == "time"
    with pytest.raises(RequestError, match="not profiling"):
        profiler.stop(step=1)


def test_a_caller_can_write_nowhere_but_in_the_profile_folder(profiler, tmp_path):
    (tmp_path / "traces").mkdir()
    (tmp_path / "traces/link").symlink_to(tmp_path)
    for folder in ("..", "a/../../out", str(tmp_path / "out"), str(tmp_path / "traces-2"), "link/out", "\0", "x" * 300):
        with pytest.raises(RequestError, match="output_dir"):
            profiler.start(StartProfile(output_dir=folder), step=0, now=0)
    for call, field in (({"profile_prefix": "../x"}, "profile_prefix"), ({"num_steps": 257}, "num_steps")):
        with pytest.raises(RequestError, match=field):
            profiler.start(StartProfile(**call), step=0, now=0)
    assert not profiler.active and [path.name for path in tmp_path.iterdir()] == ["traces"]
    inside = profiler.start(StartProfile(output_dir=str(tmp_path / "traces/a"), start_step=1), step=0, now=0)
    assert Path(inside["path"]).parent == tmp_path / "traces/a"
