"""gRPC channels and servers. Keep-alive and message limits are set here alone, for both ends.

HTTP/2 pings are the cluster's heartbeat. gRPC's own threads send and answer them without the interpreter's lock, so a
busy peer stays connected, while a frozen or cut-off one breaks its streams within PING_EVERY_MS + PING_TIMEOUT_MS.
"""

import grpc

from baton.cluster.addresses import join_address, listen
from baton.cluster.errors import StartError

MAX_MESSAGE_BYTES = 64 << 20
PING_EVERY_MS = 1000
PING_TIMEOUT_MS = 2000

MESSAGE_LIMITS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)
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


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=MESSAGE_LIMITS + HEARTBEAT + DIALLING)


def new_server(host: str, port: int) -> tuple[grpc.aio.Server, int]:
    """A bound server that has yet to be started, and its port."""
    listen(host, port).close()  # gRPC's own error does not say why a bind failed
    server = grpc.aio.server(options=MESSAGE_LIMITS + HEARTBEAT + SERVING)
    try:
        return server, server.add_insecure_port(join_address(host, port))
    except RuntimeError as error:
        raise StartError(f"cannot listen on {join_address(host, port)}") from error


def open_etcd_channel(address: str, credentials: grpc.ChannelCredentials | None) -> grpc.Channel:
    """A blocking channel with no heartbeat: etcd hangs up on frequent pings, so deadlines find a frozen member."""
    options = MESSAGE_LIMITS + DIALLING
    if credentials is None:
        return grpc.insecure_channel(address, options=options)
    return grpc.secure_channel(address, credentials, options=options)
