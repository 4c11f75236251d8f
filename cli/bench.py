"""`baton bench`."""

import importlib
import json
import math
import os
import resource
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click
import httpx
import uvloop
from click.core import ParameterSource

from baton.bench.measure import Targets
from baton.bench.plan import Plan, run_plan
from baton.bench.report import Report, Shape
from baton.bench.step_limit import LimitUnavailable, StepLimit, measure_step_limit
from baton.bench.trace import read_trace, scale_lengths
from baton.bench.workload import Workload
from baton.cli.chaos import chaos, overload
from baton.cli.costs import costs
from baton.cli.engine_bench import lora, perplexity, speculation, steps
from baton.cli.handoff import handoff
from baton.cli.options import flag_name, options_of
from baton.cli.overheads import frontend, scaling
from baton.cli.remote import connect, get_json, server_url
from baton.cli.tiers import tiers
from baton.cli.update import update
from baton.cluster.model_files import read_json_object
from baton.cluster.settings import Settings

MAX_CONCURRENCY = 10_000
MIN_RATE, MAX_RATE = 0.001, 100_000
POISSON_DURATION_S = 30.0
# For a server that does not give its vocabulary's size.
SAFE_VOCAB_SIZE = 1000
PLOT_SUFFIXES = (".png", ".svg", ".pdf")

R = TypeVar("R")

EXCLUDES: dict[str, tuple[str, ...]] = {
    "trace_file": ("request_rate", "concurrency", "waves", "input_len", "output_len", "shared_prefix_len"),
    "request_rate": ("concurrency", "waves"),
    "waves": ("num_requests", "duration"),
}
# Each needs one flag of every group.
NEEDS: dict[str, list[tuple[str, ...]]] = {
    "trace_speed": [("trace_file",)],
    "length_scale": [("trace_file",)],
    "shared_prefixes": [("shared_prefix_len",)],
    "slo_percentile": [("slo_ttft_ms", "slo_itl_ms")],
    # A server can keep its tokens steady at any rate, by making requests wait.
    "search": [("request_rate", "trace_file"), ("slo_ttft_ms",)],
}


@click.command()
def kernels() -> None:
    """Time the kernels beside this machine's limits."""
    from baton.bench.kernels import main  # imports torch

    main()


@click.group(
    commands=[
        *(chaos, costs, frontend, handoff, kernels, lora, overload, perplexity),
        *(scaling, speculation, steps, tiers, update),
    ],
    params=options_of("bench"),
    invoke_without_command=True,
)
@click.pass_context
def bench(context: click.Context, /, **flags: Any) -> None:
    """Measure a running cluster, or any OpenAI-compatible server.

    By default, sends waves of random prompts, and prints latency and throughput beside the memory-bandwidth limit of a
    decode step. --num-requests or --duration makes that a closed loop, --request-rate sends Poisson load, and
    --trace-file replays a trace. Exits with 1 if a request failed, or if --search found no load that meets the targets.
    """
    sources = {name: context.get_parameter_source(name) for name in flags}
    if command := context.invoked_subcommand:
        for name, source in sources.items():
            if source == ParameterSource.COMMANDLINE:
                raise click.UsageError(f"{flag_name(name)} comes before {command}, whose flags go after its name")
        return
    given = {name for name, source in sources.items() if source != ParameterSource.DEFAULT and flags[name]}
    check_combinations(given, EXCLUDES, NEEDS)
    settings = Settings(**flags)
    plan, files = _plan(settings), report_files(settings, _json, "baton.bench.plot")
    report = _run(settings, plan)
    click.echo(_json(report) if settings.json else report.to_text())
    write_files(files, report)
    # A search overloads the server on purpose.
    if report.search.highest_met is None if report.search else any(row.failures for row in report.measurements):
        context.exit(1)


def _run(settings: Settings, plan: Plan) -> Report:
    url = server_url(settings)
    with connect(url, settings.api_key) as http:
        model = _model(get_json(http, "/v1/models", "data")["data"], settings.served_model_name)
        server_info = _server_info(http) if plan.shape == "waves" else None
    if isinstance(context_length := model.get("max_model_len"), int):
        _check_lengths(settings, plan, context_length)
    workload = _workload(settings, model)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket for each running request
    rows, bounds = uvloop.run(run_plan(plan, workload, url, settings.api_key, partial(click.echo, err=True)))
    # After the load, so that neither disturbs the other.
    limit, why_no_limit = _step_limit(server_info) if plan.shape == "waves" else (None, "it is defined for waves")
    return Report(workload, rows, limit, why_no_limit, plan.shape, plan.targets, bounds)


def check_combinations(
    given: set[str], excludes: dict[str, tuple[str, ...]], needs: dict[str, list[tuple[str, ...]]]
) -> None:
    for name in sorted(given):
        for other in excludes.get(name, ()):
            if other in given:
                raise click.UsageError(f"{flag_name(name)} does not combine with {flag_name(other)}")
        for group in needs.get(name, ()):
            if given.isdisjoint(group):
                raise click.UsageError(f"{flag_name(name)} needs {' or '.join(map(flag_name, group))}")


def _plan(settings: Settings) -> Plan:
    count, duration_s, trace = settings.num_requests, settings.duration, []
    shape: Shape
    if settings.trace_file is not None:
        shape, levels = "trace", _levels("trace_speed", settings.trace_speed, settings.search)
        recorded = read_trace(Path(settings.trace_file), count, duration_s)
        trace = [scale_lengths(request, settings.length_scale) for request in recorded]
    elif settings.request_rate is not None:
        shape, levels = "poisson", _levels("request_rate", settings.request_rate, settings.search)
        duration_s = duration_s or (None if count else POISSON_DURATION_S)
    else:
        shape, levels = "closed loop" if count or duration_s else "waves", _concurrencies(settings.concurrency)
        if count and count < max(levels):
            raise click.UsageError(f"--num-requests {count} is too few to reach --concurrency {max(levels)}")
    if settings.shared_prefix_len > settings.input_len:
        raise click.UsageError(f"--shared-prefix-len is a part of --input-len, which is only {settings.input_len}")
    first_token_s, between_tokens_s = (ms and ms / 1000 for ms in (settings.slo_ttft_ms, settings.slo_itl_ms))
    targets = Targets(first_token_s, between_tokens_s, settings.slo_percentile)
    timed = first_token_s or between_tokens_s
    return Plan(shape, levels, targets if timed else None, settings.search, settings.waves, count, duration_s, trace)


def _concurrencies(text: str) -> list[float]:
    return numbers_of("concurrency", text, int, 1, MAX_CONCURRENCY)


def _levels(setting: str, text: str, search: bool) -> list[float]:
    levels = numbers_of(setting, text, float, MIN_RATE, MAX_RATE)
    if search and len(levels) > 1:
        raise click.UsageError(f"--search starts from one {flag_name(setting)}, not from {text!r}")
    return levels


def numbers_of(setting: str, text: str, kind: Callable[[str], float], least: float, most: float) -> list[float]:
    try:
        numbers = [kind(each) for each in text.split(",")]
    except ValueError:
        numbers = [math.nan]
    if not all(least <= number <= most for number in numbers):
        raise click.UsageError(f"{flag_name(setting)} takes numbers from {least} to {most} with commas, not {text!r}")
    return numbers


def report_files(
    settings: Settings, to_json: Callable[[R], str], plot_module: str
) -> dict[Path, Callable[[R, Path], object]]:
    """What to write, and how. Checked now, so that a mistake does not cost a run."""
    files: dict[Path, Callable[[R, Path], object]] = {}
    if settings.json_file is not None:
        files[_writable("json_file", settings.json_file)] = lambda report, path: path.write_text(to_json(report) + "\n")
    if settings.plot is not None:
        if (path := _writable("plot", settings.plot)) in files:
            raise click.UsageError("--plot and --json-file name the same file")
        if path.suffix.lower() not in PLOT_SUFFIXES:
            raise click.UsageError(f"--plot takes a file that ends in one of {', '.join(PLOT_SUFFIXES)}")
        try:
            files[path] = importlib.import_module(plot_module).save_plot
        except ImportError as error:
            raise click.ClickException("--plot needs matplotlib: pip install 'baton-serve[plot]'") from error
    return files


def write_files(files: dict[Path, Callable[[R, Path], object]], report: R) -> None:
    for path, write in files.items():
        try:
            write(report, path)
        except OSError as error:
            raise click.ClickException(f"cannot write {path}: {error.strerror}") from error


def _writable(setting: str, name: str) -> Path:
    path = Path(name)
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else f"{path.parent}/", os.W_OK):
        raise click.UsageError(f"cannot write {flag_name(setting)} {name}")
    return path


def _json(report: Report) -> str:
    return json.dumps(report.to_json(), indent=2)


def _model(models: Any, name: str | None) -> dict[str, Any]:
    for model in models if isinstance(models, list) else ():
        if isinstance(model, dict) and "id" in model and name in (None, model["id"]):
            return model
    raise click.ClickException(f"the server does not list {name or 'any model'}")


def _check_lengths(settings: Settings, plan: Plan, context_length: int) -> None:
    beyond = f"beyond the server's context of {context_length} tokens"
    if not plan.trace:
        if (total := settings.input_len + settings.output_len) > context_length:
            raise click.ClickException(f"--input-len and --output-len come to {total}, {beyond}")
        return
    totals = [request.input_len + request.output_len for request in plan.trace]
    if too_long := sum(total > context_length for total in totals):
        # Rounding moves a request's length by less than 2, and printing moves the scale by at most 0.5%.
        scale = settings.length_scale * (context_length - 2) / (max(totals) + 2) * 0.995
        raise click.ClickException(
            f"{too_long} of the trace's {len(totals)} requests are {beyond}, with up to {max(totals)};"
            f" --length-scale {scale:.3g} makes them fit"
        )


def _workload(settings: Settings, model: dict[str, Any]) -> Workload:
    return Workload(
        model=model["id"],
        vocab_size=model.get("vocab_size") or SAFE_VOCAB_SIZE,
        input_len=None if settings.trace_file else settings.input_len,
        output_len=None if settings.trace_file else settings.output_len,
        temperature=settings.temperature or 0.0,
        # With a fixed default, a second run would find its prompts in the cache.
        seed=secrets.randbelow(2**32) if settings.seed is None else settings.seed,
        prompt_format=settings.prompt_format,
        allow_eos=settings.allow_eos,
        json_schema=read_json_object(Path(settings.json_schema)) if settings.json_schema else None,
        shared_prefix_len=settings.shared_prefix_len,
        shared_prefixes=settings.shared_prefixes,
        trace_file=settings.trace_file,
        length_scale=settings.length_scale,
    )


def _server_info(http: httpx.Client) -> Any:
    try:
        return http.get("/get_server_info").json()
    except ValueError:
        return None


def _step_limit(server_info: Any) -> tuple[StepLimit | None, str | None]:
    try:
        return measure_step_limit(server_info), None
    except LimitUnavailable as reason:
        return None, str(reason)
