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
from baton.cluster.ranks import check_transport, ranks_of
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls
from baton.kernels.pages import SpreadPool

MakeTransports = Callable[[torch.Tensor | SpreadPool, Leases], list[Transport]]


def choose_transports(settings: Settings) -> MakeTransports:
    """Returns what makes them, best first, once there is a pool. So a refusal need not wait for the model to load."""
    check_transport(settings)
    if settings.transport == "nixl":
        if mutual_tls(settings):
            raise StartError("--transport nixl sends pages outside TLS: drop the --tls flags, or pass --transport tcp")
        set_up_nixl(settings.host)

    def make(pool: torch.Tensor | SpreadPool, leases: Leases) -> list[Transport]:
        if not isinstance(pool, torch.Tensor):
            return [TcpTransport(pool, leases)]
        if settings.transport == "nixl":
            return [NixlTransport(pool, leases)]
        transports: list[Transport] = [IpcTransport(pool), TcpTransport(pool, leases)]
        return [transport for transport in transports if settings.transport in ("auto", transport.name)]

    return make


def shares_pool(settings: Settings) -> bool:
    """Whether peers on this host may read the node's pool themselves."""
    return settings.transport in ("auto", "ipc") and ranks_of(settings) == 1
