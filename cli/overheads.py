"""`baton bench frontend` and `baton bench scaling`, which measure Baton's own work with no model in the way."""

import json
import resource
import tempfile
from dataclasses import asdict
from pathlib import Path

import click
import uvloop

from baton.cli.up import command_line
from baton.cluster.errors import StartError
from baton.cluster.model_files import has_tokenizer, language_config, read_json_object

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")


@click.command()
@click.argument("model", required=False)
@click.option("--streams", type=click.IntRange(1, 4096), default=256, show_default=True, help="Streams kept open.")
@click.option(
    "--duration", type=click.FloatRange(0.01, 30), default=1.5, show_default=True, help="Seconds in each rate's row."
)
@click.option(
    "--num-requests",
    type=click.IntRange(1, 100_000),
    default=200,
    show_default=True,
    help="Requests in each first-token row.",
)
@json_option
def frontend(model: str | None, streams: int, duration: float, num_requests: int, as_json: bool) -> None:
    """Time a gateway and a router against a node that only emits tokens.

    MODEL, a folder or a Hugging Face name, gives the tokenizer. Without it, one is made up.
    """
    from baton.bench.frontend.model import write_model
    from baton.bench.frontend.run import measure
    from baton.cli.hub import resolve_model

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket for each stream
    with tempfile.TemporaryDirectory(prefix="baton-model-") as scratch:
        if model is None:
            write_model(Path(scratch))
        folder = resolve_model(model or scratch, None, with_weights=False)
        vocab_size = language_config(read_json_object(folder / "config.json")).get("vocab_size")
        if not (has_tokenizer(folder) and isinstance(vocab_size, int)):
            raise StartError(f"{model} needs tokenizer files and a vocab_size, since detokenising is measured too")
        report = uvloop.run(measure(str(folder), vocab_size, command_line, streams, duration, num_requests))
    click.echo(json.dumps(asdict(report), indent=2) if as_json else report.to_text())


@click.command()
@click.option("--nodes", type=click.IntRange(2, 10_000), help="Time a placement among so many nodes instead.")
@json_option
def scaling(nodes: int | None, as_json: bool) -> None:
    """Time the scheduler and the router at ten times the queue, the cache and the nodes."""
    from baton.bench.placements import FullFleet
    from baton.bench.scaling import measure, to_text

    if nodes:
        report = FullFleet(nodes).measure()
        click.echo(json.dumps(asdict(report), indent=2) if as_json else report.to_text())
        return
    rows = measure()
    click.echo(json.dumps([asdict(row) for row in rows], indent=2) if as_json else to_text(rows))
