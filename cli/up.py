"""`baton up`: a whole cluster on this machine, each part a process of its own."""

import asyncio
import contextlib
import http.client
import json
import os
import secrets
import shlex
import ssl
import sys
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from baton.cli.affinity import Cpus, Layout, own_cores
from baton.cli.options import flag_name, flags_of, variable_name
from baton.cli.part import Part
from baton.cli.sizing import describe_sizing, size_nodes, this_machine
from baton.cli.supervisor import GRACE_S, Supervisor
from baton.cluster.addresses import WILDCARD_HOSTS, advertised_host, join_address, split_address
from baton.cluster.membership import DEFAULT_CLUSTER, cluster_name, open_membership
from baton.cluster.model_files import has_tokenizer, read_json_object
from baton.cluster.process import run_service
from baton.cluster.run_directory import claim_if_empty, remove_abandoned
from baton.cluster.secret import own_secret
from baton.cluster.settings import Settings

STARTING_POLL_S = 0.1
RUNNING_POLL_S = 0.25
# Parts that never served have nothing to finish.
STARTING_GRACE_S = 0.5


def up(settings: Settings) -> None:
    with _own_cluster(settings) as name:
        settings = replace(settings, cluster=name, cluster_secret=settings.cluster_secret or own_secret())
        machine = this_machine(settings.device)
        nodes = size_nodes(settings, machine)
        print(*describe_sizing(nodes, machine), sep="\n", flush=True)
        devices = [] if settings.no_cpu_affinity else [node.device for node in nodes]
        with own_cores(devices, settings.routers) as layout:
            if layout.summary:
                print(layout.summary, flush=True)
            # The cores stay claimed here, so that a node which is restarted gets the same ones.
            run_service(partial(_run, settings, [replace(node, no_cpu_affinity=True) for node in nodes], layout))


@contextlib.contextmanager
def _own_cluster(settings: Settings) -> Iterator[str]:
    name = cluster_name(settings)
    if settings.etcd:
        yield name
        return
    remove_abandoned()
    with claim_if_empty(name) as empty:
        if empty or settings.cluster is not None:
            yield name
            return
    name = f"up-{secrets.token_hex(3)}"
    print(f"The cluster {DEFAULT_CLUSTER!r} is in use, so this one is {name!r}; join it with --cluster {name}")
    yield name


async def _run(settings: Settings, nodes: list[Settings], layout: Layout, stop: asyncio.Event) -> None:
    routers = [settings] + [replace(settings, grpc_port=0)] * (settings.routers - 1)
    node_cpus = layout.nodes or [layout.rest] * len(nodes)
    gateway, *others = (
        *_parts("gateway", [settings], [layout.rest]),
        *_parts("router", routers, [layout.rest] * len(routers)),
        *_parts("prefill", nodes[: settings.prefill], node_cpus[: settings.prefill]),
        *_parts("decode", nodes[settings.prefill :], node_cpus[settings.prefill :]),
    )
    grace_s = STARTING_GRACE_S
    async with open_membership(settings) as membership:
        supervisor = Supervisor(
            gateway, others, membership, advertised_host(settings), settings.local_prefill == "never"
        )
        try:
            supervisor.start()
            while not await _announce_if_ready(settings, supervisor, others[0]):
                if await _is_set_within(stop, STARTING_POLL_S):
                    return
            grace_s = GRACE_S
            while not await _is_set_within(stop, RUNNING_POLL_S):
                supervisor.tend(restart=not settings.no_restart)
        finally:
            await supervisor.stop(grace_s)


def _parts(command: str, each: list[Settings], cpus: list[Cpus]) -> list[Part]:
    names = [command] if len(each) == 1 else [f"{command} {number + 1}" for number in range(len(each))]
    return [
        Part(name, *command_line(command, settings), own) for name, settings, own in zip(names, each, cpus, strict=True)
    ]


def command_line(command: str, settings: Settings) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that give a part exactly `settings`."""
    # Every user can read a process's arguments, so secrets travel in its environment.
    ours = {variable_name("config"), *(variable_name(field.name) for field in fields(Settings))}
    threads = str(settings.threads or 1)
    env = {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    env |= {name: value for name, value in os.environ.items() if name not in ours}
    argv = [sys.executable, "-P", "-m", "baton", command, *([] if command == "gateway" else [settings.model])]
    for field in flags_of(command):
        if (value := getattr(settings, field.name)) == field.default:
            continue
        if field.metadata.get("secret"):
            env[variable_name(field.name)] = str(value)
        else:
            argv.append(flag_name(field.name) + ("" if value is True else f"={value}"))
    return argv, env


async def _announce_if_ready(settings: Settings, supervisor: Supervisor, first_router: Part) -> bool:
    if not supervisor.check_start():
        return False
    gateway, router = supervisor.member(supervisor.gateway), supervisor.member(first_router)
    assert gateway is not None and router is not None
    port, grpc_port = split_address(gateway.address)[1], split_address(router.address)[1]
    host = "127.0.0.1" if settings.host in WILDCARD_HOSTS else settings.host
    if not await asyncio.to_thread(_answers_ready, host, port, bool(settings.ssl_certfile)):
        return False
    # A port that was picked freely is public now, and a restart must keep it. The last flag wins.
    supervisor.gateway.argv.append(f"--port={port}")
    first_router.argv.append(f"--grpc-port={grpc_port}")
    url = f"{'https' if settings.ssl_certfile else 'http'}://{join_address(host, port)}"
    print(f"\nBaton is ready at {url} (gRPC at {join_address(host, grpc_port)}). Try:\n")
    print(f"  {example_request(url, settings)}\n", flush=True)
    return True


def _answers_ready(host: str, port: int, https: bool) -> bool:
    connection = http.client.HTTPConnection(host, port, timeout=2)
    if https:
        # This is our own child, whose certificate need not name the address, and the probe carries no secret.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, port, timeout=2, context=context)
    with contextlib.closing(connection):
        try:
            connection.request("GET", "/ready")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def example_request(url: str, settings: Settings) -> str:
    body: dict[str, object]
    if not has_tokenizer(settings.model):
        path, body = "/generate", {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 8}}
    elif _has_chat_template(Path(settings.model)):
        messages = [{"role": "user", "content": "Hello!"}]
        path, body = "/v1/chat/completions", {"model": settings.served_model_name, "messages": messages}
    else:
        path, body = "/v1/completions", {"model": settings.served_model_name, "prompt": "Once upon a time"}
    command = shlex.join(["curl", url + path, "-H", "Content-Type: application/json", "-d", json.dumps(body)])
    return command + (' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_key else "")


def _has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    in_config = config.is_file() and bool(read_json_object(config).get("chat_template"))
    return in_config or (folder / "chat_template.jinja").is_file()


async def _is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()
