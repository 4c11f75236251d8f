import codecs
import gzip
import json
import pickle
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from baton.bench.replay.cases import plan_cases
from baton.bench.replay.comparing import compare
from baton.bench.replay.reading import read_dumps
from baton.bench.replay.sending import Replay
from baton.cluster.dump_format import Answer, Record
from baton.cluster.errors import StartError
from baton.proto import inference_pb2 as pb
from tests.gateway.served import served_gateway

# Every release must read this file, so it never changes.
GOLDEN = Path(__file__).with_name("dump-v1.jsonl")


def read(tmp_path, content):
    (tmp_path / "dump").write_bytes(content)
    warnings = []
    return list(read_dumps([tmp_path / "dump"], warnings.append)), warnings


def record(rid="a", router="one", at=0.0, outcome="stop", **fields):
    return Record(rid=rid, router=router, arrived_at=at, outcome=outcome, **{"request": {"text": "x"}} | fields)


def test_a_dump_of_version_1_gives_its_requests():
    chat, embedding, refused, moved = plan_cases(read_dumps([GOLDEN, GOLDEN], pytest.fail))
    assert chat.request() == pb.GenerateRequest(
        chat={"messages": [{"role": "user", "content": "Héllo"}]},
        sampling_params={"temperature": 0.8, "seed": 7, "max_new_tokens": 2},
    )
    assert embedding.request() == pb.GenerateRequest(text="a", embed={})
    assert embedding.record.answers[0].result == [0.6, 0.8]
    assert "invalid_request" in refused.skipped
    assert moved.request().input_ids.ids == [1, 2]
    assert (moved.record.arrived_at, moved.record.answers) == (1800000003, [Answer(0, "stop", "ab", [3, 4, 0])])


def test_an_editors_changes_do_not_matter_and_a_torn_line_is_left_out(tmp_path):
    content = GOLDEN.read_bytes()
    records, _ = read(tmp_path, content)
    assert read(tmp_path, codecs.BOM_UTF8 + b"\n" + content.replace(b"\n", b"\r\n \r\n")) == (records, [])
    assert read(tmp_path, content.rstrip()) == (records, [])
    for cut in range(2, len(content.splitlines()[-1]), 17):
        shorter, [warning] = read(tmp_path, content[:-cut])
        assert shorter == records[:-1] and "line 7" in warning


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda dump: dump.replace(b'"version":1', b'"version":2'), "format version 2"),
        (lambda dump: dump.replace(b'"outcome":"length"', b'"outcome":', 1), "line 2: it is not valid JSON"),
        (lambda dump: dump.replace(b'"arrived_at"', b'"at"', 1), "line 2: .*arrived_at"),
        (lambda dump: dump.partition(b"\n")[2], "first line is not a header"),
        (lambda dump: dump.decode().encode("utf-16"), "UTF-16"),
        (lambda dump: json.dumps({"format": "baton-dump"}, indent=1).encode(), "one whole line of JSON"),
        (gzip.compress, "gzip"),
        (pickle.dumps, "pickle"),
    ],
)
def test_another_file_is_refused_with_the_cause(tmp_path, change, cause):
    with pytest.raises(StartError, match=cause):
        read(tmp_path, change(GOLDEN.read_bytes()))


def test_tries_of_one_request_count_once_but_a_reused_id_does_not():
    retried = [record(outcome="draining"), record(router="two", at=1, seed=4)]
    assert [(case.record.outcome, case.record.seed) for case in plan_cases(retried)] == [("stop", 4)]
    assert len(plan_cases([record(seed=1), record(at=1, seed=1), record(router="two", at=2, seed=1)])) == 3

    # The second router's clock is behind, and it knows only the choice that was still open.
    first = record(outcome="cancelled", seed=1, answers=[Answer(0, "stop", "", [1]), Answer(1, None, "", [2])])
    second = record(router="two", at=-1, resumed=True, seed=1, answers=[Answer(1, "stop", "", [2, 3])])
    [case] = plan_cases([second, first])
    assert [answer.output_ids for answer in case.record.answers] == [[1], [2, 3]]


def test_what_cannot_be_sent_says_why():
    orphan = record(request={"text": "x", "session_params": {"id": "s", "rid": "rotated away"}})
    orphan, newer = plan_cases([orphan, record("b", at=1, request={"text": "x", "video": "y"})])
    assert "not in the dump" in orphan.skipped and "video" in newer.skipped


def test_a_difference_is_placed_and_a_cut_answer_is_compared_as_far_as_it_got():
    whole = Answer(0, "stop", "abc", [1, 2, 3], [0.5])
    changes = {
        ("output_ids", 1): {"output_ids": [1, 9, 3]},
        ("output_ids", 3): {"output_ids": [1, 2, 3, 4]},
        ("text", 2): {"text": "abd"},
        ("result", 0): {"result": [0.51]},
        ("finish_reason", None): {"finish_reason": "length"},
    }
    for place, change in changes.items():
        difference = compare(whole, replace(whole, **change))
        assert (difference.field, difference.position) == place
    assert compare(whole, replace(whole, result=[0.500001])) is None
    assert compare(Answer(0, None, "a", [1, 2]), whole) is None
    assert compare(Answer(0, "abort", "a", [1, 9]), whole).position == 1


async def test_requests_keep_their_order_and_gaps_at_the_chosen_speed():
    # Waiting from the refused one, or ignoring the speed, would outlast the test's timeout.
    records = [record("late", at=1e8 + 5e4), record("early", at=1e8), record("refused", outcome="invalid_request")]
    ended_s = {}

    def on_result(result):
        ended_s[result.rid] = time.monotonic() - started

    async with served_gateway() as gateway:
        started = time.monotonic()
        results = await Replay(plan_cases(records), 1e5, 1, on_result).run(gateway.url, None)
    assert [result.verdict for result in results] == ["skipped", "uncompared", "uncompared"]
    assert list(ended_s) == ["refused", "early", "late"]
    assert ended_s["late"] >= 0.5
