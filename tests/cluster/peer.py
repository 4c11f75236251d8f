"""One end of an endless gRPC stream. Run as a program, it is `peer.py server` or `peer.py client ADDRESS`."""

import asyncio
import ctypes
import sys

import grpc

from baton.cluster.channels import new_server, open_channel
from baton.cluster.process import follow_parent

BUSY_S = 5


async def start_echo_server(ended=None):
    """It echoes each message. One that reads "busy" first holds the interpreter's lock for BUSY_S."""

    async def echo(messages, context):
        try:
            async for message in messages:
                if message == b"busy":
                    ctypes.PyDLL(None).sleep(BUSY_S)
                yield message
        finally:
            if ended is not None:
                ended.set()

    server, port = new_server("127.0.0.1", 0)
    handlers = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    await server.start()
    return server, f"127.0.0.1:{port}"


async def round_trip(stream, message):
    await stream.write(message)
    return await stream.read()


async def _main(role, address=None):
    if role == "server":
        _server, address = await start_echo_server()
    else:
        channel = open_channel(address)
        stream = channel.stream_stream("/test/Echo")()
        await round_trip(stream, b"hello")
    print(address, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    follow_parent()
    asyncio.run(_main(*sys.argv[1:]))
