"""The transports that a node's settings allow."""

from collections.abc import Callable

import torch

from baton.bootstrap.ipc import IpcTransport
from baton.bootstrap.leases import Leases
from baton.bootstrap.nixl import NixlTransport
from baton.bootstrap.nixl_agent import set_up_nixl
from baton.bootstrap.tcp import TcpTransport
from baton.bootstrap.transport import Transport
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls


def choose_transports(settings: Settings) -> Callable[[torch.Tensor, Leases], list[Transport]]:
    """Returns what makes them, best first, once there is a pool. So a refusal need not wait for the model to load."""
    if settings.transport == "nixl":
        if mutual_tls(settings):
            raise StartError("--transport nixl sends pages outside TLS: drop the --tls flags, or pass --transport tcp")
        set_up_nixl(settings.host)
        return lambda pool, leases: [NixlTransport(pool, leases)]

    def built_in(pool: torch.Tensor, leases: Leases) -> list[Transport]:
        transports: list[Transport] = [IpcTransport(pool), TcpTransport(pool, leases)]
        return [transport for transport in transports if settings.transport in ("auto", transport.name)]

    return built_in
