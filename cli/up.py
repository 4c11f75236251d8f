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
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from baton.cli.affinity import Cpus, Layout, own_cores
from baton.cli.options import flag_name, flags_of, variable_name
from baton.cli.part import Part
from baton.cli.ready import Ready, take_announcer
from baton.cli.sizing import describe_sizing, devices_of, size_nodes, this_machine
from baton.cli.supervisor import GRACE_S, Supervisor
from baton.cluster.addresses import WILDCARD_HOSTS, advertised_host, join_address, split_address
from baton.cluster.membership import DEFAULT_CLUSTER, cluster_name, open_membership
from baton.cluster.model_files import has_tokenizer, read_json_object
from baton.cluster.process import run_service
from baton.cluster.ranks import ranks_of
from baton.cluster.run_directory import claim_if_empty, remove_abandoned
from baton.cluster.secret import own_secret
from baton.cluster.settings import Settings

STARTING_POLL_S = 0.1
RUNNING_POLL_S = 0.25
# Parts that never served have nothing to finish.
STARTING_GRACE_S = 0.5
CLIENT_FLAGS = ("api_key", "tls_ca", "tls_cert", "tls_key", "tls_server_name")


def up(settings: Settings) -> None:
    announce = take_announcer()
    with _own_cluster(settings) as name:
        settings = replace(settings, cluster=name, cluster_secret=settings.cluster_secret or own_secret())
        machine = this_machine(settings.device)
        nodes = size_nodes(settings, machine)
        print(*describe_sizing(nodes, machine), sep="\n", flush=True)
        devices = [] if settings.no_cpu_affinity else [device for node in nodes for device in devices_of(node)]
        with own_cores(devices, settings.routers, [ranks_of(node) for node in nodes]) as layout:
            if layout.summary:
                print(layout.summary, flush=True)
            # The cores stay claimed here, so that a node which is restarted gets the same ones.
            nodes = [replace(node, no_cpu_affinity=True) for node in nodes]
            run_service(partial(_run, settings, nodes, layout, announce))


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


async def _run(
    settings: Settings, nodes: list[Settings], layout: Layout, announce: Callable[[Ready], None], stop: asyncio.Event
) -> None:
    routers = [settings] + [replace(settings, grpc_port=0)] * (settings.routers - 1)
    node_cpus, prefills = layout.nodes or [layout.rest] * len(nodes), settings.prefill * settings.dp_size
    gateway, *others = (
        *_parts("gateway", [settings], [layout.rest]),
        *_parts("router", routers, [layout.rest] * len(routers)),
        *_parts("prefill", nodes[:prefills], node_cpus[:prefills]),
        *_parts("decode", nodes[prefills:], node_cpus[prefills:]),
    )
    grace_s = STARTING_GRACE_S
    async with open_membership(settings) as membership:
        needs_prefill = settings.local_prefill == "never" or settings.decode == 0
        supervisor = Supervisor(gateway, others, membership, advertised_host(settings), needs_prefill)
        try:
            supervisor.start()
            while not (ready := await _if_ready(settings, supervisor, others[: settings.routers])):
                if await _is_set_within(stop, STARTING_POLL_S):
                    return
            grace_s = GRACE_S
            _print_ready(settings, ready)
            announce(ready)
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
    if command == "router" and not settings.auto_roles:
        settings = replace(settings, itl_target=None)  # it is for the nodes alone
    for field in flags_of(command):
        if (value := getattr(settings, field.name)) == field.default:
            continue
        if field.metadata.get("secret"):
            env[variable_name(field.name)] = str(value)
        else:
            argv.append(flag_name(field.name) + ("" if value is True else f"={value}"))
    return argv, env


async def _if_ready(settings: Settings, supervisor: Supervisor, routers: list[Part]) -> Ready | None:
    if not supervisor.check_start():
        return None
    port, *grpc_ports = (_port_of(part, supervisor) for part in (supervisor.gateway, *routers))
    host = "127.0.0.1" if settings.host in WILDCARD_HOSTS else settings.host
    if not await asyncio.to_thread(_answers_ready, host, port, bool(settings.ssl_certfile)):
        return None
    # A port that was picked freely is public now, and a restart must keep it. The last flag wins.
    supervisor.gateway.argv.append(f"--port={port}")
    for router, grpc_port in zip(routers, grpc_ports, strict=True):
        router.argv.append(f"--grpc-port={grpc_port}")
    return Ready(
        url=f"{'https' if settings.ssl_certfile else 'http'}://{join_address(host, port)}",
        grpc_addresses=[join_address(host, grpc_port) for grpc_port in grpc_ports],
        client_flags={name: getattr(settings, name) for name in CLIENT_FLAGS},
    )


def _port_of(part: Part, supervisor: Supervisor) -> int:
    member = supervisor.member(part)
    assert member is not None
    return split_address(member.address)[1]


def _print_ready(settings: Settings, ready: Ready) -> None:
    first, *others = ready["grpc_addresses"]
    if others:
        print(f"The other routers serve gRPC at {','.join(others)}")
    print(f"\nBaton is ready at {ready['url']} (gRPC at {first}). Try:\n")
    print(f"  {example_request(ready['url'], settings)}\n", flush=True)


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
    prompt = "Hello!" if has_tokenizer(settings.model) else [1, 2, 3]
    architecture = str(read_json_object(Path(settings.model, "config.json")).get("architectures") or "ForCausalLM")
    if "ForSequenceClassification" in architecture:
        path, body = "/v1/rerank", {"query": "What is a baton?", "documents": ["A stick.", "A river."]}
    elif settings.is_embedding or not ("ForCausalLM" in architecture or "ForConditionalGeneration" in architecture):
        path, body = "/v1/embeddings", {"model": settings.served_model_name, "input": prompt}
    elif settings.decode == 0:
        path, body = "/v1/score", {"query": prompt, "items": [prompt], "label_token_ids": [1, 2]}
    elif not has_tokenizer(settings.model):
        path, body = "/generate", {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 8}}
    elif settings.chat_template or _has_chat_template(Path(settings.model)):
        messages = [{"role": "user", "content": "Hello!"}]
        path, body = "/v1/chat/completions", {"model": settings.served_model_name, "messages": messages}
    else:
        path, body = "/v1/completions", {"model": settings.served_model_name, "prompt": "Once upon a time"}
    command = shlex.join(["curl", url + path, "-H", "Content-Type: application/json", "-d", json.dumps(body)])
    return command + (' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_key else "")


def _has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    in_config = config.is_file() and bool(read_json_object(config).get("chat_template"))
    return in_config or any((folder / f"chat_template.{kind}").is_file() for kind in ("jinja", "json"))


async def _is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()
