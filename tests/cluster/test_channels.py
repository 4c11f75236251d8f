import asyncio
import contextlib
import signal
import subprocess
import sys

import grpc
import pytest
from prometheus_client import CollectorRegistry

from baton.cluster.addresses import advertised_host, join_address, listen, split_address
from baton.cluster.channels import MAX_MESSAGE_BYTES, new_server, open_channel
from baton.cluster.errors import StartError
from baton.cluster.metrics import serve_metrics
from baton.cluster.process import spawn
from baton.cluster.settings import Settings
from tests.cluster import peer
from tests.cluster.peer import round_trip, start_echo_server

# Far below gRPC's own defaults, and far enough above our 3 s for a loaded machine.
NOTICED_WITHIN_S = 10


@contextlib.asynccontextmanager
async def peer_process(*args):
    with spawn([sys.executable, "-P", peer.__file__, *args], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, (await asyncio.to_thread(process.stdout.readline)).strip()
        finally:
            process.kill()


async def test_a_frozen_server_breaks_the_stream_and_is_reached_again_when_it_wakes():
    async with peer_process("server") as (process, address), open_channel(address) as channel:
        stream = channel.stream_stream("/test/Echo")()
        await round_trip(stream, b"hello")
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(grpc.aio.AioRpcError) as broken:
            await asyncio.wait_for(stream.read(), NOTICED_WITHIN_S)
        assert broken.value.code() == grpc.StatusCode.UNAVAILABLE
        process.send_signal(signal.SIGCONT)
        answer = None
        async with asyncio.timeout(NOTICED_WITHIN_S):
            while answer is None:
                # A call may still land on the connection that is closing.
                with contextlib.suppress(grpc.aio.AioRpcError):
                    answer = await round_trip(channel.stream_stream("/test/Echo")(wait_for_ready=True), b"again")
        assert answer == b"again"


async def test_a_server_ends_the_stream_of_a_frozen_client():
    ended = asyncio.Event()
    server, address = await start_echo_server(ended)
    async with peer_process("client", address) as (process, _):
        assert not ended.is_set()
        process.send_signal(signal.SIGSTOP)
        await asyncio.wait_for(ended.wait(), NOTICED_WITHIN_S)
    await server.stop(None)


async def test_a_silent_peer_whose_python_is_busy_is_not_cut():
    async with peer_process("server") as (_, address), open_channel(address) as channel:
        stream = channel.stream_stream("/test/Echo")()
        assert await round_trip(stream, b"busy") == b"busy"
        assert await round_trip(stream, b"still there") == b"still there"


async def test_the_largest_message_passes_both_ways():
    server, address = await start_echo_server()
    async with open_channel(address) as channel:
        message = bytes(MAX_MESSAGE_BYTES)
        assert len(await round_trip(channel.stream_stream("/test/Echo")(), message)) == len(message)
    await server.stop(None)


@pytest.mark.parametrize("bind", [listen, new_server, lambda *address: serve_metrics(*address, CollectorRegistry())])
async def test_a_port_that_a_grpc_server_holds_is_refused_in_one_line(bind):
    server, address = await start_echo_server()
    with pytest.raises(StartError, match=f"^cannot listen on {address}: Address already in use$"):
        bind(*split_address(address))
    await server.stop(None)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_an_address_splits_as_it_was_joined(host):
    assert split_address(join_address(host, 80)) == (host, 80)


def test_a_wildcard_is_never_advertised():
    assert advertised_host(Settings(host="0.0.0.0")) == "127.0.0.1"
    assert advertised_host(Settings(host="::", etcd="http://127.0.0.1")) not in ("::", "0.0.0.0")
    assert advertised_host(Settings(host="0.0.0.0", advertise_host="node-7")) == "node-7"
