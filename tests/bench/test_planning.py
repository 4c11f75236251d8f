import json
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from baton.bench.measure import Targets
from baton.bench.planning import timing
from baton.bench.planning.fit import fit_costs
from baton.bench.planning.node import NodeFlags
from baton.bench.planning.one_cache import one_cache_hits
from baton.bench.planning.profile import read_profile
from baton.bench.planning.simulation import Layout, Simulation
from baton.bench.planning.sizing import Demand, Split, Trial, fewest_nodes, highest_load
from baton.bench.planning.traffic import alternating
from baton.bench.workload import Request
from baton.cli.main import baton
from baton.cluster.costs import CostModel, Work
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL
from tests.models.tiny import tiny_model

COSTS = Path(__file__).parents[2] / "bench/shapes/llama-3.1-8b.h100.json"
H100 = read_profile(COSTS)
TARGETS = Targets(1.0, 0.02, 90)


def random_requests(seed, rate_per_s=30, duration_s=2):
    rng = random.Random(seed)
    sizes = [Request(rng.randint(1, 1500), rng.choice([1, 2, 3, 40, 150])) for _ in range(100)]
    return alternating([sizes], rate_per_s, duration_s, duration_s, seed)


def loads(simulation):
    return [node.worker.load() for node in simulation.nodes.values()]


@pytest.mark.parametrize(
    ("prefill", "itl_target_s", "limits"),
    [(1, None, {}), (1, 0.02, {"max_running_requests": 4}), (0, 0.01, {}), (0, None, {"kv_tokens": 2400})],
)
def test_parked_streams_get_their_tokens_when_they_would_step_by_step(prefill, itl_target_s, limits):
    profile, requests = msgspec.structs.replace(H100, **limits), random_requests(seed=3)
    runs = [
        Simulation(profile, Layout(prefill, 2, NodeFlags(16, itl_target_s, fast=fast)), TARGETS, requests)
        for fast in (True, False)
    ]
    assert runs[0].run() == runs[1].run()
    assert sorted(runs[0].tally.served) == sorted(runs[1].tally.served)
    fast_steps, all_steps = (sum(node.worker.engine.steps for node in run.nodes.values()) for run in runs)
    assert fast_steps < 0.8 * all_steps
    assert any(load.retractions for load in loads(runs[0])) == ("kv_tokens" in limits)


def test_a_lone_request_takes_what_the_costs_say():
    costs, request = CostModel(H100.costs()), Request(20_000, 50)
    simulation = Simulation(H100, Layout(1, 1, NodeFlags(16, local_prefill="never")), TARGETS, [request])
    outcome = simulation.run()
    first_s = H100.frontend_s + 20_000 * H100.frontend_token_s + costs.prompt_s(0, 20_000, 8192)
    # The earlier chunks' pages have left while the next was computed.
    handoff_s = (20_000 - 2 * 8192) * H100.handoff_token_s
    decode_s = sum(costs.step_s(1, 20_000 + made) for made in range(1, 50))
    assert outcome.first_token_s["p50"] == pytest.approx(first_s)
    assert outcome.duration_s == pytest.approx(first_s + handoff_s + decode_s)
    assert outcome.between_tokens_s["p50"] == pytest.approx(decode_s / 49, rel=0.002)


def test_a_role_switch_moves_parked_streams_and_loses_no_token():
    requests = random_requests(seed=1)
    simulation = Simulation(H100, Layout(1, 2, NodeFlags(64)), TARGETS, requests)
    simulation.clock.at(0.7, lambda: simulation.set_role("node-1", ROLE_PREFILL))
    simulation.clock.at(1.4, lambda: simulation.set_role("node-0", ROLE_DECODE))
    assert simulation.run().ended == len(requests) and simulation.dispatcher.counts["moves"]
    assert [member.role for member in simulation.members()] == [ROLE_DECODE, ROLE_PREFILL, ROLE_DECODE]


def test_routing_by_cache_hits_what_one_cache_would_and_round_robin_does_not():
    turns = [(turn, talk) for turn in range(1, 4) for talk in range(7)]
    requests = [
        Request(512 * turn + 100, 4, 0.2 * index, tuple(range(10 * talk, 10 * talk + turn)), 512)
        for index, (turn, talk) in enumerate(turns)
    ]
    layout = Layout(3, 1, NodeFlags(256, local_prefill="never"))
    by_cache = Simulation(H100, layout, TARGETS, requests).run()
    in_turn = Simulation(H100, replace(layout, routing_policy="round_robin"), TARGETS, requests).run()
    assert by_cache.cached_tokens == one_cache_hits(requests, H100.kv_tokens, 256) == 7 * (512 + 1024)
    assert in_turn.cached_tokens == 0 == one_cache_hits(requests, 2048, 256)


def test_a_run_stops_early_only_if_it_would_have_missed():
    verdicts = []
    for rate_per_s in (40, 150):
        requests = random_requests(seed=2, rate_per_s=rate_per_s, duration_s=1.5)
        whole, stopped = (
            Simulation(H100, Layout(0, 1, NodeFlags(256, 0.02)), Targets(0.3, 0.02, 90), requests).run(stop)
            for stop in (False, True)
        )
        assert whole.meets_targets == stopped.meets_targets == (stopped.ended == len(requests))
        assert whole.good_share <= stopped.good_share
        verdicts.append(whole.meets_targets)
    assert verdicts == [True, False]


@pytest.mark.parametrize("seed", range(20))
def test_the_searches_find_the_best_split_from_a_wrong_estimate(seed):
    rng = random.Random(seed)
    prefill, decode, guess = rng.uniform(0.2, 4), rng.uniform(0.2, 4), Demand(rng.uniform(0.5, 9), rng.uniform(0.5, 9))

    def most(split):
        return (
            min(split.prefill / prefill, split.decode / decode) if split.prefill else split.decode / (prefill + decode)
        )

    def attempt(split, level):
        return Trial(split, level, level, SimpleNamespace(meets_targets=level <= most(split)), None, {}, {})

    apart, alone = fewest_nodes(attempt, 1, guess, 8, with_alone=True)
    assert apart.split == (np.ceil(prefill), np.ceil(decode)) and alone.split == (0, np.ceil(prefill + decode))
    assert fewest_nodes(attempt, 50, guess, 8, with_alone=True) == (None, None)
    apart, alone = highest_load(attempt, 8, 1, guess, with_alone=True)
    assert 1 <= max(most(Split(count, 8 - count)) for count in range(1, 8)) / apart.level < 1.06
    assert 1 <= most(Split(0, 8)) / alone.level < 1.06


def test_the_fit_finds_the_costs_behind_timings_and_none_is_negative():
    rng, costs = random.Random(0), CostModel(H100.costs())
    works = [Work(mixed, 1 - mixed, *(rng.randrange(10**n) for n in (3, 3, 5, 7, 4))) for mixed in (0, 1) * 15]
    fitted, errors = fit_costs(works, [costs.work_s(work) for work in works])
    assert fitted == H100.step and max(map(abs, errors)) < 1e-6
    fitted, errors = fit_costs(works, [costs.work_s(work) - 1.5 * H100.step.row_s * work.rows for work in works])
    assert fitted.row_s == 0 and max(map(abs, errors)) > 0.01


def test_a_term_that_no_timing_has_costs_nothing():
    rng = random.Random(0)
    for _ in range(100):
        sizes = [(rng.randrange(99), 0, *(rng.randrange(10**n) for n in (5, 7, 4))) for _ in range(16)]
        works = [Work(index % 2, 1 - index % 2, *size) for index, size in enumerate(sizes)]
        assert fit_costs(works, [rng.uniform(4e-4, 2e-3) for _ in works])[0].dense_row_s == 0


def test_measured_costs_can_be_planned_with(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "CASE_S", 0)
    tiny_model("llama", tmp_path)
    settings = Settings(model=str(tmp_path), device="cpu", kv_tokens=1024, chunked_prefill_size=64, threads=1)
    (tmp_path / "costs.json").write_text(timing.measure_profile(settings, "tiny", (0.001, 0), print).to_json())
    profile = read_profile(tmp_path / "costs.json")
    assert (profile.kv_tokens, profile.chunk_tokens, profile.context_length) == (1024, 64, 2048)
    assert profile.handoff_token_s > 0
    assert Simulation(profile, Layout(1, 1, NodeFlags(16)), TARGETS, [Request(200, 20)]).run().ended == 1


@pytest.fixture
def plan(tmp_path):
    rows = [{"timestamp": 100 * index, "input_length": 6000, "output_length": 20} for index in range(30)]
    rows[3]["input_length"] = 200_000
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given = ["plan", f"--costs={COSTS}", f"--trace-file={tmp_path}/trace.jsonl"]
    return lambda *flags: CliRunner().invoke(baton, [*given, *flags], env={"BATON_LOCAL_PREFILL": None})


def test_plan_names_the_fewest_nodes_in_a_table_json_and_a_plot(plan, tmp_path):
    # Each prompt takes a node 150 ms, and one comes every 100.
    result = plan("--ttft-target=300", f"--json-file={tmp_path}/plan.json", f"--plot={tmp_path}/plan.svg")
    report = json.loads((tmp_path / "plan.json").read_text())
    assert result.exit_code == 0 and "not disaggregated: --prefill 0 --decode 2," in result.stdout
    assert report["answer"]["not_disaggregated"]["decode"] == 2 and report["left_out"] == 1
    assert any((trial["decode"], trial["meets_targets"]) == (1, False) for trial in report["trials"])
    assert "fewest nodes" in (tmp_path / "plan.svg").read_text()
    assert plan("--ttft-target=100", "--max-nodes=3").exit_code == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--itl-target=20", "needs --ttft-target"),
        ("--ttft-target=nan", "not a number"),
        ("--prefill=1", "needs --decode"),
        ("--prefill=1 --decode=0", "at least 1"),
        ("--prefill=0 --decode=1 --local-prefill=never", "no node would compute"),
        ("--prefill=1 --decode=1 --nodes=2", "does not combine"),
        ("--prefill=1 --decode=1 --kv-tokens=100", "--length-scale"),
        ("--prefill=1 --decode=1 --page-size=24", "power of two"),
        ("--ttft-target=9 --trace-speed=1,2", "one load"),
        ("--ttft-target=9 --trace-file=other", "need --request-rate"),
    ],
)
def test_plan_refuses_flags_by_name(plan, flags, cause):
    result = plan(*flags.split())
    assert result.exit_code != 0 and cause in result.stderr


@pytest.mark.parametrize(
    ("old", "new"), [('"version": 1', '"version": 2'), ('"row_s": ', '"row_s": -'), ("kv_tokens", "kv_pages")]
)
def test_a_bad_costs_file_is_refused_with_its_field(tmp_path, old, new):
    (tmp_path / "costs.json").write_text(COSTS.read_text().replace(old, new))
    with pytest.raises(StartError, match=r"`(\$\.|kv_pages)"):
        read_profile(tmp_path / "costs.json")
