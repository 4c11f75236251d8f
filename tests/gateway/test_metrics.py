"""What a request adds to the counts, and the limits on custom labels."""

import random

import pytest
from starlette.requests import Request

from baton.cluster.errors import RequestError, StartError
from baton.gateway import meter as meter_module
from baton.gateway.labels import EXTRA_COMBINATIONS, OVERFLOW, Combinations, label_names, read_header
from baton.gateway.metrics import Metrics
from baton.gateway.tally import TallyFiles
from baton.proto import inference_pb2 as pb


def test_tokens_that_arrive_together_share_their_wait_and_choices_are_timed_apart(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(meter_module, "monotonic", lambda: now[0])
    metrics = Metrics()
    meter = metrics.meter(metrics.add_route("/a"), Request({"type": "http", "headers": []}))
    meter.open([range(2)])
    for now[0], choice, tokens in [(1.0, 0, 2), (1.001, 1, 1), (1.16, 0, 4), (1.2, 1, 0), (1.401, 1, 1)]:
        meter.observe(pb.GenerateEvent(choice=choice, token_ids=range(tokens)))
    meter.close()

    def value(name, **labels):
        return metrics.registry.get_sample_value(f"baton_gateway_{name}", labels)

    bounds = ("0.03", "0.05", "0.25", "0.5", "+Inf")
    assert [value("time_between_tokens_seconds_bucket", le=bound) for bound in bounds] == [0, 4, 4, 5, 5]
    assert value("time_between_tokens_seconds_sum") == pytest.approx(0.56)
    assert (value("time_to_first_token_seconds_count"), value("time_to_first_token_seconds_sum")) == (1, 1)
    assert (value("tokens_total", kind="completion"), value("aborts_total", cause="disconnected")) == (8, 1)
    assert value("requests_total", route="/a", outcome="internal") == value("open_requests") == 0


@pytest.mark.parametrize("flag", ["a-b", "1a", "__a", "a,,b", "a,a", "le", "role", "é", "a,b,c,d,e,f,g,h,i"])
def test_a_bad_label_name_is_refused(flag):
    with pytest.raises(StartError, match="--metrics-labels"):
        label_names(flag)


def test_a_header_gives_only_listed_names_and_short_printable_values():
    header = '{"a": "é\\"", "b": 7, "c": "x\\ny", "d": "%s", "e": null, "other": "secret"}' % ("x" * 129)
    assert read_header(header.encode().decode("latin-1"), tuple("abcdef")) == ('é"', "7", OVERFLOW, OVERFLOW, "", "")
    for bad in ("[]", "{", '{"a": {}}', '{"a": "\\ud800"}', '{"a": "\xff"}', " " * 5000 + "{}"):
        with pytest.raises(RequestError, match="x-custom-labels"):
            read_header(bad, ("a",))


@pytest.mark.parametrize("names", [("a",), ("a", "b", "c")])
def test_workers_agree_on_the_numbers_and_keep_one_cap_between_them(names):
    rng, files = random.Random(0), TallyFiles.create(3, names, 8)
    workers = [Combinations(names, 8, files.labels_fd) for _ in range(3)]
    for _ in range(2000):
        values = tuple(rng.choice(["", *"abcdefghijkl"]) for _ in names)
        number = rng.choice(workers).number(values)
        kept = rng.choice(workers).all()[number]
        assert all(own in (given, OVERFLOW) for own, given in zip(kept, values, strict=True))
    combinations = workers[0].all()
    assert combinations == workers[1].all() and len(combinations) <= 8 + EXTRA_COMBINATIONS
    assert len({values[0] for values in combinations} - {"", OVERFLOW}) == 8
