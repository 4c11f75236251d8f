"""`baton plan`."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from baton.bench.measure import Targets
from baton.bench.planning.node import NodeFlags
from baton.bench.planning.profile import Profile, read_profile
from baton.bench.planning.report import PlanReport
from baton.bench.planning.sizing import Split, estimate_demand, fewest_nodes, highest_auto_load, highest_load
from baton.bench.planning.traffic import alternating, replayed
from baton.bench.planning.trials import Trials
from baton.bench.trace import read_trace, scale_lengths
from baton.bench.workload import Request
from baton.cli.bench import MAX_RATE, MIN_RATE, check_combinations, numbers_of, report_files, write_files
from baton.cli.options import options_of
from baton.cluster.settings import Settings

MAX_NODES = 1000
MAX_PAGES = 1 << 25
# A simulation's time goes by the number of pages, so they are as large as leaves a pool this many.
LEAST_PAGES = 1024
LARGEST_PAGE_TOKENS = 256

# The flags that other commands have too, with what they mean here.
HELP = {
    "ttft_target": "Most milliseconds to a first token.",
    "itl_target": "Most milliseconds between tokens. The nodes get this flag too.",
    "slo_percentile": "The share of requests that must meet the targets, and of the gaps in each.",
    "trace_speed": "X[,X]: replay X times as fast as recorded.",
    "request_rate": "R[,R]: Poisson load with the trace's lengths, in place of its times and prefixes.",
    "duration": "Seconds of the trace to take, or of Poisson load; for that, a turn of each trace if unset.",
    "num_requests": "Requests to take from each trace.",
    "length_scale": None,
    "seed": "Seeds Poisson load.",
    "prefill": "With --decode: simulate just this split, at each load.",
    "decode": "See --prefill.",
    "auto_roles": "Let the planner switch roles: from --prefill and --decode, or beside the splits of --nodes.",
    "routing_policy": None,
    "local_prefill": None,
    "kv_tokens": "In place of the costs file's.",
    "chunked_prefill_size": "In place of the costs file's.",
    "max_running_requests": "In place of the costs file's.",
    "page_size": f"Tokens in a page; if unset, up to {LARGEST_PAGE_TOKENS}, which is faster to simulate.",
    "json": None,
    "json_file": None,
    "plot": "Draw what was tried into this .png, .svg or .pdf file.",
}
DEFAULTS = {"slo_percentile": 90.0, "seed": 0} | dict.fromkeys(
    ("prefill", "decode", "page_size", "max_running_requests")
)
EXCLUDES: dict[str, tuple[str, ...]] = {
    "request_rate": ("trace_speed",),
    "nodes": ("prefill", "decode", "max_nodes"),
    "decode": ("max_nodes",),
}
NEEDS: dict[str, list[tuple[str, ...]]] = {
    "auto_roles": [("nodes", "decode"), ("ttft_target",), ("itl_target",)],
    "prefill": [("decode",)],
    "decode": [("prefill",)],
    "alternate_every": [("request_rate",)],
    "seed": [("request_rate",)],
}


def _shared_options() -> list[click.Parameter]:
    known = {option.name: option for command in ("up", "bench") for option in options_of(command)}
    for name, text in HELP.items():
        option = known[name]
        assert isinstance(option, click.Option)
        option.help, option.default = text or option.help, DEFAULTS.get(name, option.default)
    return [known[name] for name in HELP]


@click.command(params=_shared_options())
@click.option("--costs", metavar="FILE", required=True, help="What `baton bench costs` has printed.")
@click.option("--trace-file", "trace_files", metavar="FILE", required=True, multiple=True, help="Mooncake or Azure.")
@click.option("--alternate-every", type=click.IntRange(1), default=600, show_default=True, help="Seconds in a turn.")
@click.option("--nodes", type=click.IntRange(1, MAX_NODES), help="Find the highest load that this many nodes carry.")
@click.option("--max-nodes", type=click.IntRange(1, MAX_NODES), default=64, show_default=True, help="Most to try.")
@click.pass_context
def plan(
    context: click.Context,
    /,
    costs: str,
    trace_files: tuple[str, ...],
    alternate_every: int,
    nodes: int | None,
    max_nodes: int,
    **flags: Any,
) -> None:
    """Say how many nodes of each role meet latency targets on a trace, by simulation.

    The real scheduler and placement code run on a virtual clock, with measured costs. Exits with 1 if a search finds
    nothing that meets the targets.
    """
    given = {name for name in context.params if context.get_parameter_source(name) != ParameterSource.DEFAULT}
    check_combinations(given, EXCLUDES, NEEDS)
    settings = Settings(**flags)
    split = Split(settings.prefill, settings.decode) if "decode" in given else None
    _check(settings, split, len(trace_files))
    level_flag = "trace_speed" if settings.request_rate is None else "request_rate"
    levels = numbers_of(level_flag, getattr(settings, level_flag), float, MIN_RATE, MAX_RATE)
    if len(levels) > 1 and not split:
        raise click.UsageError("a search takes one load; give --prefill and --decode to simulate several")
    files = report_files(settings, _json, "baton.bench.planning.plot")

    profile = _profile(Path(costs), settings)
    traces, left_out = _traces(trace_files, settings, profile)
    targets = _targets(settings)
    node_flags = NodeFlags(_page_size(settings, profile, traces), targets.between_tokens_s, settings.local_prefill)
    if (sum(split) if split else nodes or max_nodes) * (profile.kv_tokens // node_flags.page_size) > MAX_PAGES:
        raise click.UsageError(f"the nodes would have more than {MAX_PAGES} pages in all; raise --page-size")
    requests_at: Callable[[float], list[Request]] = partial(replayed, traces[0])
    if settings.request_rate is not None:
        duration_s = settings.duration or alternate_every * len(traces)
        requests_at = partial(alternating, traces, period_s=alternate_every, duration_s=duration_s, seed=flags["seed"])
    level_name, progress = level_flag.replace("_", " "), partial(click.echo, err=True)
    trials = Trials(profile, node_flags, settings.routing_policy, targets, requests_at, level_name, not split, progress)

    question = answer = auto = None
    if split:
        for level in levels:
            trials.attempt(split, level, settings.auto_roles)
    else:
        demand = estimate_demand(profile, requests_at(levels[0]), targets.between_tokens_s)
        with_alone = settings.local_prefill != "never"
        if nodes:
            question, answer = "highest load", highest_load(trials.attempt, nodes, levels[0], demand, with_alone)
            if settings.auto_roles:
                auto = highest_auto_load(partial(trials.attempt, auto_roles=True), nodes, levels[0], answer)
        else:
            question, answer = "fewest nodes", fewest_nodes(trials.attempt, levels[0], demand, max_nodes, with_alone)
    report = PlanReport(profile, targets, level_name, left_out, trials.done, question, answer, auto)
    click.echo(_json(report) if settings.json else report.to_text())
    write_files(files, report)
    if answer and not (any(answer) or auto):
        context.exit(1)


def _check(settings: Settings, split: Split | None, trace_count: int) -> None:
    if settings.ttft_target is None and not split:
        # A node can keep its tokens steady at any rate, by making requests wait.
        raise click.UsageError("a search needs --ttft-target")
    if trace_count > 1 and settings.request_rate is None:
        raise click.UsageError("several --trace-file need --request-rate, to take turns")
    if split and not (split.decode and sum(split) <= MAX_NODES):
        raise click.UsageError(f"--decode must be at least 1, and with --prefill at most {MAX_NODES}")
    if split and not split.prefill and settings.local_prefill == "never":
        raise click.UsageError("with --prefill 0 and --local-prefill never, no node would compute a prompt")
    if settings.page_size and settings.page_size.bit_count() != 1:
        raise click.UsageError(f"--page-size must be a power of two, not {settings.page_size}")


def _targets(settings: Settings) -> Targets:
    first_token_s, between_tokens_s = (ms and ms / 1000 for ms in (settings.ttft_target, settings.itl_target))
    return Targets(first_token_s, between_tokens_s, settings.slo_percentile)


def _profile(path: Path, settings: Settings) -> Profile:
    limits = {
        "kv_tokens": settings.kv_tokens,
        "chunk_tokens": settings.chunked_prefill_size,
        "max_running_requests": settings.max_running_requests,
    }
    fields = msgspec.to_builtins(read_profile(path)) | {name: value for name, value in limits.items() if value}
    try:
        return msgspec.convert(fields, Profile)
    except msgspec.ValidationError as error:
        raise click.UsageError(f"a node cannot be that large: {error}") from error


def _traces(names: tuple[str, ...], settings: Settings, profile: Profile) -> tuple[list[list[Request]], int]:
    """Also how many requests were left out, as a cluster would refuse them."""
    page_size = settings.page_size or _largest_page(profile)
    most_tokens = min(profile.context_length, profile.kv_tokens // page_size * page_size)
    duration_s = settings.duration if settings.request_rate is None else None
    traces, left_out = [], 0
    for name in names:
        recorded = read_trace(Path(name), settings.num_requests, duration_s)
        scaled = (scale_lengths(request, settings.length_scale) for request in recorded)
        traces.append([request for request in scaled if request.input_len + request.output_len <= most_tokens])
        left_out += len(recorded) - len(traces[-1])
        if not traces[-1]:
            raise click.ClickException(f"no request of {name} fits a node's {most_tokens} tokens; see --length-scale")
    return traces, left_out


def _page_size(settings: Settings, profile: Profile, traces: list[list[Request]]) -> int:
    """Unless given, no larger than half a shared block, so that it costs few hits."""
    blocks = [request.block_tokens for trace in traces for request in trace[:1] if request.block_ids]
    fitting = (_power_of_two(max(Settings.page_size, tokens / 2)) for tokens in blocks)
    return settings.page_size or min([_largest_page(profile), *fitting])


def _largest_page(profile: Profile) -> int:
    return _power_of_two(min(max(Settings.page_size, profile.kv_tokens / LEAST_PAGES), LARGEST_PAGE_TOKENS))


def _power_of_two(at_most: float) -> int:
    return 1 << int(at_most).bit_length() - 1


def _json(report: PlanReport) -> str:
    return json.dumps(report.to_json(), indent=2)
