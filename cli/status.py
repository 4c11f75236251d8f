"""`baton status`."""

import json
from collections.abc import Iterator
from typing import Any

import click

from baton.bench.table import format_table
from baton.cli.options import options_of
from baton.cli.remote import connect, get_json, server_url
from baton.cluster.settings import Settings

HEADINGS = (
    *("ID", "STATE", "HOST", "PID", "RUNNING", "WAITING"),
    *("PAGES", "IN USE", "CACHED", "PREFILLED", "RECEIVED", "ROLE", "WEIGHTS"),
)


@click.command(params=options_of("status"))
def status(**flags: Any) -> None:
    """Show a running cluster.

    PREFILLED counts the prompt tokens that a node computed, and RECEIVED those whose KV came from another node.
    ROLE is the node's role now; its id keeps the one that it started with. WEIGHTS is the version that it holds.
    """
    settings = Settings(**flags)
    with connect(server_url(settings), settings.api_key) as http:
        cluster = get_json(http, "/cluster", "nodes")
    if settings.json:
        click.echo(json.dumps(cluster, indent=2))
        return
    rows = [HEADINGS, *map(_node_row, cluster["nodes"]), *map(_router_row, cluster["routers"])]
    click.echo(format_table(rows, text_columns=3))
    for kind in ("nodes", "routers"):
        if not cluster[kind]:
            click.echo(f"No {kind}.")
    for line in _model_lines(cluster):
        click.echo(_shown(line))


def _model_lines(cluster: dict[str, Any]) -> Iterator[str]:
    """An older gateway reports none of this."""
    if version := cluster.get("weight_version"):
        yield f"Weight version: {version}"
    if adapters := cluster.get("adapters"):
        yield f"Adapters: {', '.join(adapters)}"
    if cluster.get("paused"):
        yield f"Generation is paused ({cluster['pause_mode']}) until /continue_generation."
    if released := cluster.get("released"):
        yield f"Memory is released ({', '.join(released)}) until /resume_memory_occupation."
    for node in cluster["nodes"]:
        if why := node.get("trouble") or (node["state"] == "paused" and node.get("progress")):
            yield f"{node['id']}: {why}"


def _shown(text: str) -> str:
    """A caller's name must not steer the terminal."""
    return text if text.isprintable() else ascii(text)


def _node_row(node: dict[str, Any]) -> list[object]:
    return [
        *(node[name] for name in ("id", "state", "host", "pid", "running", "waiting")),
        *(node["kv_pages"][name] for name in ("total", "in_use", "cached")),
        node["prompt_tokens_computed"],
        node["kv_tokens_received"],
        node["role"] if node["role"] in ("prefill", "decode") else "",
        _shown(node.get("weight_version") or ""),
    ]


def _router_row(router: dict[str, Any]) -> list[object]:
    return [router["id"], "", router["host"], router["pid"], *[""] * (len(HEADINGS) - 4)]
