"""`baton bench update`."""

import json
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
import uvloop

from baton.bench.update import Traffic, UpdateRow, describe, measure_updates
from baton.cli.hub import resolve_model
from baton.cli.options import options_of
from baton.cli.remote import connect, get_json, server_url
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

MODEL_FLAGS = {"revision", "device", "dtype", "load_format", "admin_key"}
SERVER_FLAGS = {"url", "host", "port"}
SOURCES = ("cuda-ipc", "disk", "upload")


@click.command(
    params=[
        click.Argument(["model"]),
        *(option for option in options_of("up") if option.name in MODEL_FLAGS),
        *(option for option in options_of("status") if option.name in SERVER_FLAGS),
    ]
)
@click.option("--source", "sources", type=click.Choice(SOURCES), multiple=True, help="All that --device has if unset.")
@click.option("--rounds", type=click.IntRange(1, 100), default=3, show_default=True, help="Updates from each source.")
@click.option("--concurrency", type=click.IntRange(1, 1000), default=8, show_default=True, help="Running streams.")
@click.option("--input-len", type=click.IntRange(1), default=128, show_default=True, help="Tokens in a prompt.")
@click.option("--output-len", type=click.IntRange(2), default=128, show_default=True, help="Tokens in a reply.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def update(
    model: str,
    sources: tuple[str, ...],
    rounds: int,
    concurrency: int,
    input_len: int,
    output_len: int,
    as_json: bool,
    **flags: Any,
) -> None:
    """Replace all weights of a running cluster with MODEL's, and time the longest gap in the streams that it serves.

    Run it on the nodes' host, and for cuda-ipc leave room on their GPU for one more copy of the model. With
    --load-format dummy, the update from disk first writes a checkpoint into a temporary folder.
    """
    settings = Settings(**flags)
    if not settings.admin_key:
        raise click.UsageError("an update needs --admin-key")
    url, is_dummy = server_url(settings), settings.load_format == "dummy"
    with ExitStack() as closers:
        http = closers.enter_context(connect(url, settings.admin_key))
        served = get_json(http, "/v1/models", "data")["data"][0]["id"]
        folder = resolve_model(model, settings.revision, with_weights=not is_dummy)
        from baton.bench.update_trainer import Trainer  # imports torch

        trainer = Trainer(replace(settings, model=str(folder), revision=None), http)
        possible = SOURCES if trainer.device.type == "cuda" else SOURCES[1:]
        if not set(sources := sources or possible) <= set(possible):
            raise StartError(f"--source cuda-ipc needs a GPU, and the device is {trainer.device}")
        if is_dummy and "disk" in sources:
            trainer.save(Path(closers.enter_context(tempfile.TemporaryDirectory(prefix="baton-update-"))))
        ways = dict(zip(SOURCES, (trainer.by_cuda_ipc, trainer.from_disk, trainer.by_upload), strict=True))
        traffic = Traffic(url, settings.admin_key, served, concurrency, input_len, output_len)
        rows = uvloop.run(_measure(traffic, {source: ways[source] for source in sources}, rounds))
    if as_json:
        click.echo(json.dumps([asdict(row) for row in rows], indent=2))
    else:
        click.echo(f"Updates of {trainer.size_bytes / 1e9:.2f} GB, while {concurrency} streams continue through them.")
        click.echo(describe(rows))


async def _measure(traffic: Traffic, updates: dict[str, Any], rounds: int) -> list[UpdateRow]:
    rows = []
    async for row in measure_updates(traffic, updates, rounds):
        click.echo(f"{row.source}: a call of {row.call_s:.2f} s left a gap of {row.longest_gap_s:.3f} s", err=True)
        rows.append(row)
    return rows
