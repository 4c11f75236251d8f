"""`baton bench chaos` and `baton bench overload`, each of which starts a cluster of its own."""

import asyncio
import contextlib
import json
import signal
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

import click
import uvloop

from baton.bench.chaos.cluster import Blueprint, Cluster, Part, running
from baton.bench.chaos.faults import CUTS, KILL_RANK, KINDS, plan_faults
from baton.bench.chaos.model import DEFAULT_FLAGS, write_model
from baton.bench.chaos.overload import OverloadReport, run_overload
from baton.bench.chaos.run import ChaosReport, run_chaos
from baton.bench.chaos.workload import MODEL_NAME
from baton.cli.hub import resolve_model, with_draft_folder
from baton.cli.options import flag_name, flags_of, options_of
from baton.cli.sizing import size_nodes, this_machine
from baton.cli.up import command_line
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

Report = ChaosReport | OverloadReport

CLUSTER_FLAGS = {"prefill", "decode", "routers", "max_queued_requests", "log_level"}
FIXED_FLAGS = {"deterministic", "cluster_secret"}
# Without a peer, a fault would only show how long a restart takes.
PAIRS = {"prefill": 2, "decode": 2, "routers": 2}


def _shared_params(**defaults: int | str) -> list[click.Parameter]:
    """The nodes' own flags pass through. Addresses and membership are the run's business."""
    # Faults must land in hand-offs, which most of these short prompts would otherwise skip.
    defaults["local_prefill"] = "fallback"
    node_flags = {field.name for field in flags_of("decode")} - {field.name for field in flags_of("gateway")}
    passed = [option for option in options_of("up") if option.name in (node_flags - FIXED_FLAGS) | CLUSTER_FLAGS]
    for option in passed:
        option.default = defaults.get(str(option.name), option.default)
    return [
        click.Argument(["model"], required=False),
        click.Option(["--seed"], default=0, show_default=True, help="Fixes the requests, and what is done to them."),
        click.Option(
            ["--requests"],
            type=click.IntRange(1, 100_000),
            default=48,
            show_default=True,
            help="Distinct requests to record.",
        ),
        click.Option(["--json", "json_file"], type=click.File("w", lazy=False), help="Write the report here too."),
        click.Option(["--log"], type=click.Path(dir_okay=False, path_type=Path), help="Keep the parts' logs here."),
        *passed,
    ]


def _kinds(ctx: click.Context, param: click.Parameter, text: str) -> list[str]:
    names = KINDS if text == "all" else text.split(",")
    return [click.Choice([*KINDS, KILL_RANK]).convert(name, param, ctx) for name in names]


@click.command(params=_shared_params(**PAIRS))
@click.option("--faults", type=click.IntRange(1, 1_000_000), default=20, show_default=True, help="Faults to inject.")
@click.option(
    "--kinds",
    default=",".join(kind for kind in KINDS if kind not in CUTS),
    show_default=True,
    callback=_kinds,
    help=f"Some of {', '.join(KINDS)}; or all. The two cuts need root. Add {KILL_RANK} to kill one rank of a node.",
)
@click.option("--clients", type=click.IntRange(1, 4096), default=12, show_default=True, help="Requests kept open.")
def chaos(faults: int, kinds: list[str], clients: int, seed: int, requests: int, **shared: Any) -> None:
    """Kill, freeze, drain and cut off the parts of a new cluster, and check that no answer fails or changes.

    With no MODEL, a small one with random weights is made.
    """
    for name in PAIRS:
        if shared[name] < 2:
            raise StartError(f"{flag_name(name)} must be at least 2, so that each victim has a peer")
    parts_by_role = {"prefill": shared["prefill"], "decode": shared["decode"], "router": shared["routers"]}
    plan = plan_faults(seed, faults, kinds, parts_by_role)
    _run(
        lambda cluster: run_chaos(cluster, plan, seed, requests, clients), any(kind in CUTS for kind in kinds), **shared
    )


@click.command(params=_shared_params(**PAIRS, max_queued_requests=8, max_running_requests=16))
@click.option("--duration", type=click.IntRange(1), default=600, show_default=True, help="Seconds of overload.")
def overload(duration: int, seed: int, requests: int, **shared: Any) -> None:
    """Offer a new cluster ten times what it can serve, and check that each request gets its answer or a 503.

    With no MODEL, a small one with random weights is made.
    """
    _run(lambda cluster: run_overload(cluster, seed, requests, duration), False, **shared)


def _run(
    trial: Callable[[Cluster], Awaitable[Report]],
    with_network: bool,
    model: str | None,
    json_file: IO[str] | None,
    log: Path | None,
    **flags: Any,
) -> None:
    async def main() -> Report:
        _cancel_on_signal()
        click.echo("Starting the cluster, and recording its answers.", err=True)
        async with running(Blueprint(_parts(settings), command_line, log), with_network) as cluster:
            return await trial(cluster)

    with _with_model(Settings(deterministic=True, served_model_name=MODEL_NAME, **flags), model) as settings:
        try:
            report = uvloop.run(main())
        except asyncio.CancelledError:
            raise click.Abort from None
    click.echo("\n".join([*report.lines(), *report.requests.examples]))
    if report.stopped_because:
        click.echo(f"Stopped early: {report.stopped_because}.")
    if json_file:
        json.dump({"passed": report.passed, **asdict(report)}, json_file, indent=1)
    click.get_current_context().exit(0 if report.passed else 1)


def _cancel_on_signal() -> None:
    """Once only, so that an impatient second Ctrl-C cannot interrupt the tidying up."""
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())


@contextlib.contextmanager
def _with_model(settings: Settings, model: str | None) -> Iterator[Settings]:
    settings = with_draft_folder(settings, with_weights=settings.load_format != "dummy")
    if model is not None:
        folder = resolve_model(model, settings.revision, with_weights=settings.load_format != "dummy")
        yield replace(settings, model=str(folder), revision=None)
        return
    if settings.revision is not None:
        raise StartError("--revision needs a MODEL")
    unset: dict[str, Any] = {
        name: value for name, value in DEFAULT_FLAGS.items() if getattr(settings, name) in (None, "auto")
    }
    if settings.mem_fraction_static is not None:
        unset.pop("kv_tokens", None)
    with tempfile.TemporaryDirectory(prefix="baton-model-") as scratch:
        write_model(Path(scratch))
        yield replace(settings, model=scratch, **unset)


def _parts(settings: Settings) -> list[Part]:
    nodes = size_nodes(settings, this_machine(settings.device))
    roles = {
        "router": [settings] * settings.routers,
        "prefill": nodes[: settings.prefill],
        "decode": nodes[settings.prefill :],
    }
    others = [Part(f"{role}-{number}", role, own) for role, each in roles.items() for number, own in enumerate(each, 1)]
    return [Part("gateway", "gateway", settings), *others]
