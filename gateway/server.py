"""The gateway process."""

import asyncio
import gc
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from baton.client.client import Client
from baton.cluster.addresses import advertised_host, join_address, listen
from baton.cluster.keys import Keys
from baton.cluster.membership import Membership, new_member, open_membership
from baton.cluster.process import run_service
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls
from baton.cluster.tracing import open_tracer
from baton.gateway.app import Gateway
from baton.gateway.labels import label_names
from baton.gateway.metrics import Metrics
from baton.gateway.tally import TallyFiles
from baton.gateway.workers import Workers
from baton.proto.cluster_pb2 import ROLE_GATEWAY, ROLE_ROUTER, STATE_DRAINING, STATE_READY, Member

log = logging.getLogger(__name__)

# Longer than clients and load balancers keep an idle connection, so that they never write to one that we closed.
KEEP_ALIVE_S = 75


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, certfile: str | None = None, keyfile: str | None = None) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ssl_certfile=certfile,
            ssl_keyfile=keyfile,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to run_service


def serve(settings: Settings) -> None:
    names = label_names(settings.metrics_labels)
    files = TallyFiles.create(settings.gateway_workers, names, settings.metrics_label_values)
    with listen(settings.host, settings.port) as listener:
        run_service(partial(_run, settings, listener, files))


async def _run(settings: Settings, listener: socket.socket, files: TallyFiles, stop: asyncio.Event) -> None:
    """The gateway is one member, however many workers it has. A lone worker is this process."""
    host = advertised_host(settings)
    address = join_address(host, listener.getsockname()[1])
    member = new_member(ROLE_GATEWAY, host, address, address)
    is_alone = settings.gateway_workers == 1
    async with open_membership(settings, sees_others=is_alone) as membership:

        def on_ready() -> None:
            member.state = STATE_READY
            membership.announce(member)
            log.info("listening on %s://%s", "https" if settings.ssl_certfile else "http", address)

        async def announce_drain() -> None:
            await stop.wait()
            member.state = STATE_DRAINING
            membership.announce(member)

        announcing = asyncio.create_task(announce_drain())
        if is_alone:
            async with open_gateway(settings, membership, files, member_id=member.id) as gateway:
                await serve_http(settings, gateway, listener, stop, on_ready)
        else:
            await Workers(settings, listener, files, stop, member.id).run(on_ready)
        await announcing


@asynccontextmanager
async def open_gateway(
    settings: Settings, membership: Membership, files: TallyFiles, worker: int = 0, member_id: str = ""
) -> AsyncIterator[Gateway]:
    """What each worker has of its own."""
    keys = Keys(settings.api_key, settings.admin_key)
    async with (
        open_tracer(settings.otlp_traces_endpoint, "gateway", member_id) as tracer,
        Client(api_key=keys.api_key, tls=mutual_tls(settings), tracer=tracer) as client,
    ):

        def members() -> Iterable[Member]:
            return membership.members.values()

        def follow_routers() -> None:
            routers = (each for each in members() if each.role == ROLE_ROUTER)
            client.set_routers(router.address for router in routers if router.state == STATE_READY)

        membership.subscribe(follow_routers)
        follow_routers()
        yield Gateway(client, members, keys, Metrics(members, files, worker))


async def serve_http(
    settings: Settings, gateway: Gateway, listener: socket.socket, stop: asyncio.Event, on_ready: Callable[[], object]
) -> None:
    server = HttpServer(gateway.app(), settings.ssl_certfile, settings.ssl_keyfile)
    gc.freeze()  # or each full collection would walk every module, while all streams wait
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([listener]))
        on_ready()
        await stop.wait()
        server.should_exit = True  # closes the listener, then waits for the open requests
