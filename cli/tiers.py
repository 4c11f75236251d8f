"""`baton bench tiers`."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import uvloop

from baton.cli.handoff import CPU_TOKENS, GPU_TOKENS
from baton.cli.options import options_of
from baton.cli.serve import serve
from baton.cli.sizing import size_nodes, this_machine
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

NODE_FLAGS = {
    *("revision", "device", "dtype", "quantization", "kv_cache_dtype", "load_format", "json_model_override_args"),
    *("page_size", "chunked_prefill_size", "threads", "deterministic", "kv_prefetch", "kv_store"),
}


@click.command(params=[click.Argument(["model"]), *(one for one in options_of("up") if one.name in NODE_FLAGS)])
@click.option(
    "--input-len",
    type=click.IntRange(64, 1_000_000),
    help=f"Tokens in a prompt; {CPU_TOKENS} on a CPU and {GPU_TOKENS} on a GPU if unset.",
)
@click.option("--rounds", type=click.IntRange(1, 100), default=5, show_default=True, help="Timings in each median.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def tiers(model: str, input_len: int | None, rounds: int, as_json: bool, kv_store: str | None, **flags: Any) -> None:
    """Time an evicted prompt's first token on three new servers: with no tier, with host memory and with a store.

    The store is a temporary folder, inside --kv-store if that is given.
    """
    from baton.bench.tiers import POOL_PROMPTS, STREAMS, describe, measure_tier, prompts_seen

    settings = Settings(prefill=0, **flags)
    device = size_nodes(settings, this_machine(settings.device))[0].device
    tokens = input_len or (CPU_TOKENS if device == "cpu" else GPU_TOKENS)
    prompt_room = tokens + settings.page_size
    flags |= {"prefill": 0, "kv_tokens": POOL_PROMPTS * prompt_room, "max_running_requests": STREAMS}
    flags |= {"served_model_name": "model", "no_cpu_affinity": True}
    with ExitStack() as closers:
        try:
            store = Path(closers.enter_context(tempfile.TemporaryDirectory(prefix="baton-tiers-", dir=kv_store)))
        except OSError as error:
            raise StartError(f"cannot use --kv-store {kv_store}: {error.strerror}") from error
        own_flags: dict[str, dict[str, Any]] = {
            "none": {},
            "host": {"kv_host_tokens": prompts_seen(rounds) * prompt_room},
            "store": {"kv_store": store, "kv_store_size": "1PB"},
        }
        click.echo("Starting three servers.", err=True)
        with ThreadPoolExecutor(len(own_flags)) as threads:
            starts = [threads.submit(closers.enter_context, serve(model, **flags, **own)) for own in own_flags.values()]
        urls = dict(zip(own_flags, (start.result().url for start in starts), strict=True))
        rows = [uvloop.run(measure_tier(tier, url, "model", tokens, rounds, store)) for tier, url in urls.items()]
    if as_json:
        click.echo(json.dumps([asdict(row) for row in rows], indent=2))
    else:
        click.echo(f"Prompts of {tokens:,} tokens on {device}, through the gateway; medians of {rounds}.")
        click.echo(describe(rows))
