"""gRPC channels and servers. Keep-alive and message limits are set here alone, for both ends.

HTTP/2 pings are the cluster's heartbeat. gRPC's own threads send and answer them without the interpreter's lock, so a
busy peer stays connected, while a frozen or cut-off one breaks its streams within PING_EVERY_MS + PING_TIMEOUT_MS.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

import grpc

from baton.cluster.addresses import join_address, listen
from baton.cluster.errors import StartError
from baton.cluster.outgoing import Outgoing
from baton.cluster.tls import MutualTls

MAX_MESSAGE_BYTES = 64 << 20
# To a node, whose jobs may hold images at the model's size.
MAX_JOBS_MESSAGE_BYTES = 144 << 20
PING_EVERY_MS = 1000
PING_TIMEOUT_MS = 2000

HEARTBEAT = (
    ("grpc.keepalive_time_ms", PING_EVERY_MS),
    ("grpc.keepalive_timeout_ms", PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
)
DIALLING = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, the time that one attempt to connect may take. A frozen peer's kernel still accepts.
    ("grpc.min_reconnect_backoff_ms", PING_EVERY_MS + PING_TIMEOUT_MS),
    # A new channel must not inherit the connection, or the back-off, of an older one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
)
SERVING = (
    ("grpc.so_reuseport", 0),
    ("grpc.http2.max_ping_strikes", 0),  # never "too many pings"
    ("grpc.http2.min_ping_interval_without_data_ms", PING_EVERY_MS // 2),
)


def _limits(message_bytes: int = MAX_MESSAGE_BYTES) -> tuple[tuple[str, int], ...]:
    return ("grpc.max_send_message_length", message_bytes), ("grpc.max_receive_message_length", message_bytes)


def open_channel(
    address: str, tls: MutualTls | None = None, window_bytes: int | None = None, message_bytes: int = MAX_MESSAGE_BYTES
) -> grpc.aio.Channel:
    """`window_bytes` fixes how far the peer may write ahead of each call's reader."""
    options: list[tuple[str, int | str]] = [*_limits(message_bytes), *HEARTBEAT, *DIALLING]
    if window_bytes is not None:
        options += [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window_bytes)]
    if tls is None:
        return grpc.aio.insecure_channel(address, options=options)
    if tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*tls.pem()), options=options)


def new_server(
    host: str, port: int, tls: MutualTls | None = None, message_bytes: int = MAX_MESSAGE_BYTES
) -> tuple[grpc.aio.Server, int]:
    """A bound server that has yet to be started, and its port."""
    listen(host, port).close()  # gRPC's own error does not say why a bind failed
    server, address = grpc.aio.server(options=_limits(message_bytes) + HEARTBEAT + SERVING), join_address(host, port)
    try:
        if tls is None:
            return server, server.add_insecure_port(address)
        ca, key, cert = tls.pem()
        credentials = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)
        return server, server.add_secure_port(address, credentials)
    except RuntimeError as error:
        raise StartError(f"cannot listen on {address}") from error


async def serve_stream(
    context: grpc.aio.ServicerContext, reading: Coroutine[None, None, None], responses: Outgoing[Any]
) -> None:
    """Runs both directions of a call until `responses` ends. If `reading` fails, so does the call, lest it hang."""

    def close_on_failure(reader: asyncio.Task[None]) -> None:
        if not reader.cancelled() and reader.exception():
            responses.close()

    reader = asyncio.create_task(reading)
    reader.add_done_callback(close_on_failure)
    try:
        async for response in responses:
            await context.write(response)
        if reader.done() and (error := reader.exception()):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"a message could not be read: {error}")
    except grpc.aio.InternalError:
        pass  # the caller went away in the middle of a write
    finally:
        reader.cancel()


def open_etcd_channel(address: str, credentials: grpc.ChannelCredentials | None) -> grpc.Channel:
    """A blocking channel with no heartbeat: etcd hangs up on frequent pings, so deadlines find a frozen member."""
    options = _limits() + DIALLING
    if credentials is None:
        return grpc.insecure_channel(address, options=options)
    return grpc.secure_channel(address, credentials, options=options)
