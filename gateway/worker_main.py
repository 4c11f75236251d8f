"""One of several HTTP workers: `python -m baton.gateway.worker_main`, with a `Launch` on its standard input."""

import asyncio
import socket
import sys
from functools import partial

import msgspec

from baton.cluster.logs import setup_logging
from baton.cluster.membership import open_membership
from baton.cluster.process import follow_parent, run_service
from baton.gateway.line import Line
from baton.gateway.server import open_gateway, serve_http
from baton.gateway.workers import Launch


def main() -> None:
    follow_parent()
    launch = msgspec.json.decode(sys.stdin.buffer.read(), type=Launch)
    setup_logging("gateway", launch.settings.log_level, launch.settings.log_format)
    end = socket.socket(fileno=launch.line_fd)
    with socket.socket(fileno=launch.listener_fd) as listener:
        run_service(partial(_work, launch, listener, end))


async def _work(launch: Launch, listener: socket.socket, end: socket.socket, stop: asyncio.Event) -> None:
    # Apart from `stop`, or a signal to every process would count twice, and cut the drain short.
    draining = asyncio.Event()
    settings, parent = launch.settings, await Line.on(end)
    async with (
        open_membership(settings) as membership,
        open_gateway(settings, membership, launch.files, launch.worker, launch.member_id) as gateway,
        asyncio.TaskGroup() as tasks,
    ):

        async def drain(_: None) -> None:
            draining.set()

        async def drain_on_signal() -> None:
            await stop.wait()
            draining.set()

        async def abort_everywhere(rid: str) -> int:
            return sum(await parent.call("all", ("abort_batches", rid)))

        generations = gateway.generations
        answering = tasks.create_task(parent.serve({"drain": drain, "abort_batches": generations.abort_batches}))
        listening = tasks.create_task(drain_on_signal())
        generations.abort_batches_everywhere = abort_everywhere
        await serve_http(settings, gateway, listener, draining, partial(parent.call, "ready"))
        answering.cancel()
        listening.cancel()


if __name__ == "__main__":
    main()
