"""The gateway process."""

import asyncio
import gc
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from baton.client.client import Client
from baton.cluster.addresses import advertised_host, join_address, listen
from baton.cluster.keys import Keys
from baton.cluster.membership import new_member, open_membership
from baton.cluster.process import run_service
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls
from baton.gateway.app import Gateway
from baton.proto.cluster_pb2 import ROLE_GATEWAY, ROLE_ROUTER, STATE_DRAINING, STATE_READY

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
    with listen(settings.host, settings.port) as listener:
        run_service(partial(_run, settings, listener))


async def _run(settings: Settings, listener: socket.socket, stop: asyncio.Event) -> None:
    host = advertised_host(settings)
    address = join_address(host, listener.getsockname()[1])
    member = new_member(ROLE_GATEWAY, host, address, address)
    keys = Keys(settings.api_key, settings.admin_key)
    client = Client(api_key=keys.api_key, tls=mutual_tls(settings))
    async with open_membership(settings) as membership, client:

        def follow_routers() -> None:
            routers = (each for each in membership.members.values() if each.role == ROLE_ROUTER)
            client.set_routers(router.address for router in routers if router.state == STATE_READY)

        membership.subscribe(follow_routers)
        follow_routers()
        gateway = Gateway(client, lambda: membership.members.values(), keys)
        server = HttpServer(gateway.app(), settings.ssl_certfile, settings.ssl_keyfile)
        gc.freeze()  # or each full collection would walk every module, while all streams wait
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(server.serve([listener]))
            member.state = STATE_READY
            membership.announce(member)
            log.info("listening on %s://%s", "https" if settings.ssl_certfile else "http", address)
            await stop.wait()
            member.state = STATE_DRAINING
            membership.announce(member)
            server.should_exit = True  # closes the listener, then waits for the open requests
