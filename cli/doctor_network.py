"""The doctor's checks of the ports, etcd and a running cluster."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import click
import httpx

from baton.cli.findings import Finding
from baton.cli.remote import check, connect, get_json, server_url
from baton.cluster.addresses import join_address, listen
from baton.cluster.errors import StartError
from baton.cluster.membership import cluster_name
from baton.cluster.settings import Settings

# A link is slow if a long prompt's KV takes longer than this to cross it.
PROMPT_TOKENS = 8192
SLOW_TRANSFER_S = 1.0
SLOW_ETCD_S = 0.5
HEALTH_TIMEOUT_S = 2.0
CALL_TIMEOUT_S = 40.0

Node = dict[str, Any]


def has_gateway(settings: Settings) -> bool:
    """Whether one answers at --host and --port."""
    try:
        with connect(server_url(settings), api_key=None) as http:
            return http.get("/health", timeout=HEALTH_TIMEOUT_S).json() == {"status": "ok"}
    except (click.ClickException, ValueError):
        return False


def check_ports(settings: Settings) -> Iterator[Finding]:
    if settings.url:
        yield Finding("ports", "skipped", "a running cluster holds its ports already", "Leave --url out.")
        return
    with ExitStack() as listeners:  # held together, so that two flags with one port collide
        for flag, port in (("--port", settings.port), ("--grpc-port", settings.grpc_port)):
            try:
                listeners.enter_context(listen(settings.host, port))
            except StartError as error:
                fix = f"Choose another {flag} or --host, or stop what listens there. If that is Baton, pass --url."
                yield Finding("ports", "fault", str(error), fix)
            else:
                where = join_address(settings.host, port) if port else f"any port of {settings.host}"
                yield Finding("ports", "ok", f"{where} is free for {flag}")


def check_etcd(settings: Settings) -> Iterator[Finding]:
    """Reads the cluster's members from each endpoint, and writes nothing."""
    if not settings.etcd:
        yield Finding("etcd", "skipped", "no --etcd was given; on one machine, parts meet in the run directory")
        return
    from baton.cluster.etcd import EtcdStore, etcd_access  # its stubs are slow to import

    access, name = etcd_access(settings), cluster_name(settings)
    for address in access.addresses:
        views: list[dict[str, bytes]] = []
        try:
            with closing(EtcdStore(replace(access, addresses=(address,)), name)) as store:
                start = time.monotonic()
                store.sync(None, views.append)
                took_s = time.monotonic() - start
        except ConnectionError as error:
            fix = "Start etcd there and see that it has a quorum, or correct --etcd and the other --etcd-* flags."
            yield Finding("etcd", "fault", str(error), fix)
            continue
        detail = f"{address} listed {len(views[0])} members of {name!r} in {1000 * took_s:.0f} ms"
        if took_s > SLOW_ETCD_S:
            yield Finding("etcd", "warning", detail, "Leases may run out. Give etcd a faster disk, or move it closer.")
        else:
            yield Finding("etcd", "ok", detail)


def check_cluster(settings: Settings) -> Iterator[Finding]:
    if not settings.url:
        yield Finding("bandwidth", "skipped", "no running cluster was named", "Pass its --url and --admin-key.")
        return
    try:
        with connect(server_url(settings), settings.admin_key or settings.api_key) as http:
            cluster = get_json(http, "/cluster", "nodes")
            yield _check_ready(http, cluster)
            ready = {node["id"] for node in cluster["nodes"] if node["state"] == "ready"}
            if len(ready) < 2:
                yield Finding("bandwidth", "skipped", "fewer than two nodes are ready")
            elif not settings.admin_key:
                yield Finding("bandwidth", "skipped", "measuring it is an admin call", "Pass --admin-key.")
            else:
                nodes = [node for node in get_json(http, "/get_server_info", "nodes")["nodes"] if node["id"] in ready]
                yield from (_check_link(http, source, reader) for source, reader in _links(nodes))
    except click.ClickException as error:
        yield Finding("cluster", "fault", error.message, "Correct --url or the key, or start the cluster.")


def _check_ready(http: httpx.Client, cluster: dict[str, Any]) -> Finding:
    try:
        check(http.get("/ready"))
    except click.ClickException as error:
        return Finding("cluster", "fault", error.message, "Start what is missing; `baton status` lists the members.")
    if unready := [f"{node['id']} is {node['state']}" for node in cluster["nodes"] if node["state"] != "ready"]:
        return Finding("cluster", "warning", f"it serves, but {', '.join(unready)}", "If that lasts, read their logs.")
    return Finding("cluster", "ok", f"it serves, with {len(cluster['nodes'])} nodes")


def _links(nodes: list[Node]) -> list[tuple[Node, Node]]:
    """Sources and readers, in the direction of a hand-off, so that each node is in one at least."""
    sources, readers = ([node for node in nodes if node["role"] == role] for role in ("prefill", "decode"))
    if not (sources and readers):
        sources, readers = nodes, nodes[1:] + nodes[:1]
    return [(sources[i % len(sources)], readers[i % len(readers)]) for i in range(max(len(sources), len(readers)))]


def _check_link(http: httpx.Client, source: Node, reader: Node) -> Finding:
    call = {"node": reader["id"], "source": source["id"]}
    response = http.post("/measure_bandwidth", json=call, timeout=CALL_TIMEOUT_S)
    try:
        check(response)
    except click.ClickException as error:
        fix = f"Open the --bootstrap-port of {source['id']} to the other nodes, and check its --advertise-host."
        wrong_key = response.status_code in (401, 403)
        return Finding("bandwidth", "fault", error.message, "Pass the cluster's --admin-key." if wrong_key else fix)
    bytes_per_s = max(1, response.json()["results"][0]["result"]["bytes_per_s"])
    transfer_s = PROMPT_TOKENS * source["kv_bytes_per_token"] / bytes_per_s
    detail = (
        f"{source['id']} to {reader['id']}: {bytes_per_s / 1e6:,.0f} MB/s on one TCP connection, "
        f"or {1000 * transfer_s:,.0f} ms for the KV of {PROMPT_TOKENS:,} tokens"
    )
    if transfer_s > SLOW_TRANSFER_S:
        fix = "Use a faster network (--advertise-host picks it), --transport nixl or --kv-cache-dtype fp8."
        return Finding("bandwidth", "warning", detail, fix)
    return Finding("bandwidth", "ok", detail)
