"""`baton status`."""

import json
from typing import Any

import click

from baton.bench.table import format_table
from baton.cli.options import options_of
from baton.cli.remote import connect, get_json, server_url
from baton.cluster.settings import Settings

HEADINGS = (
    *("ID", "STATE", "HOST", "PID", "RUNNING", "WAITING"),
    *("PAGES", "IN USE", "CACHED", "PREFILLED", "RECEIVED", "ROLE"),
)


@click.command(params=options_of("status"))
def status(**flags: Any) -> None:
    """Show a running cluster.

    PREFILLED counts the prompt tokens that a node computed, and RECEIVED those whose KV came from another node.
    ROLE is the node's role now; its id keeps the one that it started with.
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


def _node_row(node: dict[str, Any]) -> list[object]:
    return [
        *(node[name] for name in ("id", "state", "host", "pid", "running", "waiting")),
        *(node["kv_pages"][name] for name in ("total", "in_use", "cached")),
        node["prompt_tokens_computed"],
        node["kv_tokens_received"],
        node["role"] if node["role"] in ("prefill", "decode") else "",
    ]


def _router_row(router: dict[str, Any]) -> list[object]:
    return [router["id"], "", router["host"], router["pid"], *[""] * (len(HEADINGS) - 4)]
