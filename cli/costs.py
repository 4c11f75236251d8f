"""`baton bench costs`, which writes the file that `baton plan` reads."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import uvloop

from baton.cli.engine_bench import STEP_FLAGS
from baton.cli.hub import resolve_model
from baton.cli.options import options_of
from baton.cli.sizing import size_nodes, this_machine
from baton.cli.up import command_line
from baton.cluster.model_files import read_json_object
from baton.cluster.settings import Settings

FRONTEND_REQUESTS = 40


@click.command(
    params=[click.Argument(["model"]), *(each for each in options_of("up") if each.name in STEP_FLAGS | {"transport"})]
)
def costs(model: str, **flags: Any) -> None:
    """Measure what a node's steps, a hand-off and the front end take, and print the JSON that `baton plan` reads."""
    settings = Settings(prefill=0, **flags)
    folder = resolve_model(model, settings.revision, with_weights=settings.load_format != "dummy")
    (node,) = size_nodes(replace(settings, model=str(folder), revision=None), this_machine(settings.device))
    frontend = _frontend_costs()
    from baton.bench.planning.timing import measure_profile

    click.echo(measure_profile(node, model, frontend, partial(click.echo, err=True)).to_json(), nl=False)


def _frontend_costs() -> tuple[float, float]:
    """The seconds that a first token takes with no model: once, and for each token of the prompt."""
    from baton.bench.frontend.model import write_model
    from baton.bench.frontend.run import measure

    with tempfile.TemporaryDirectory(prefix="baton-model-") as folder:
        write_model(Path(folder))
        vocab_size = read_json_object(Path(folder) / "config.json")["vocab_size"]
        short, long = uvloop.run(measure(folder, vocab_size, command_line, 1, 0.01, FRONTEND_REQUESTS)).first_token
    token_s = max(0.0, (long.p50_s - short.p50_s) / (long.prompt_tokens - short.prompt_tokens))
    return max(0.0, short.p50_s - short.prompt_tokens * token_s), token_s
