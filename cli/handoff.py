"""`baton bench handoff`."""

import json
import secrets
from dataclasses import asdict, replace
from functools import partial
from typing import IO, Any

import click

from baton.cli.affinity import own_cores, running_on
from baton.cli.hub import resolve_model, with_draft_folder
from baton.cli.options import flags_of, options_of
from baton.cli.sizing import size_nodes, this_machine
from baton.cluster.settings import Settings

CPU_TOKENS, GPU_TOKENS = 512, 8192
# Flags that would have no effect on two engines with no router.
UNUSED_FLAGS = {"cluster_secret", "local_prefill"}
# The bare transfer and its limits are those of a pool in one process.
RANK_FLAGS = {"tp_size", "pp_size", "ep_size"}


def _node_params() -> list[click.Parameter]:
    names = {field.name for field in flags_of("decode")} - {field.name for field in flags_of("gateway")}
    options = [option for option in options_of("up") if option.name in names - UNUSED_FLAGS - RANK_FLAGS]
    for option in options:
        if option.name == "max_running_requests":
            option.default = 8  # fewer graphs to capture
    return options


@click.command(params=[click.Argument(["model"]), *_node_params()])
@click.option(
    "--input-len",
    type=click.IntRange(1, 1_000_000),
    help=f"Tokens in the prompt; {CPU_TOKENS} on a CPU and {GPU_TOKENS} on a GPU if unset.",
)
@click.option("--rounds", type=click.IntRange(1, 1000), default=5, show_default=True, help="Timings in each median.")
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Write the rows here too.")
def handoff(model: str, input_len: int | None, rounds: int, json_file: IO[str] | None, **flags: Any) -> None:
    """Time the hand-off of a prompt's KV between two new engines, over each transport, beside this machine's limits."""
    from baton.bench.handoff import describe, measure_handoff

    settings = Settings(cluster_secret=secrets.token_hex(16), log_level="warning", **flags)
    folder = resolve_model(model, settings.revision, with_weights := settings.load_format != "dummy")
    settings = replace(with_draft_folder(settings, with_weights), model=str(folder), revision=None)
    machine = this_machine(settings.device)
    tokens = input_len or (CPU_TOKENS if size_nodes(settings, machine)[0].device == "cpu" else GPU_TOKENS)
    if settings.kv_tokens is settings.mem_fraction_static is None:
        # Small, so that pages are evicted and used again, as on a node that has served for a while.
        settings = replace(settings, kv_tokens=2 * (tokens + 2 * settings.page_size))
    sender, receiver = size_nodes(settings, machine)
    with own_cores([] if settings.no_cpu_affinity else [sender.device, receiver.device]) as layout:
        cpus, progress = layout.nodes or [frozenset()] * 2, partial(click.echo, err=True)
        if layout.summary:
            progress(layout.summary)
        rows = measure_handoff(sender, receiver, tokens, rounds, progress, lambda node: running_on(cpus[node]))
    click.echo(f"A prompt of {tokens:,} tokens, from {sender.device} to {receiver.device}; medians of {rounds}.")
    click.echo(describe(rows))
    if json_file:
        json.dump([asdict(row) | {"hidden_share": row.hidden_share} for row in rows], json_file, indent=1)
