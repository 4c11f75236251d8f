"""What a node's flags say about its ranks, for those who must know before the node starts."""

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings


def ranks_of(settings: Settings) -> int:
    return settings.tp_size * settings.pp_size


def ranks_on_host(settings: Settings) -> int:
    return max(1, ranks_of(settings) // settings.nnodes)


def check_transport(settings: Settings) -> None:
    if ranks_of(settings) > 1 and settings.transport not in ("auto", "tcp"):
        raise StartError(
            f"--transport {settings.transport} needs a KV pool in one process, but --tp-size {settings.tp_size} and "
            f"--pp-size {settings.pp_size} spread it over {ranks_of(settings)}; pass --transport tcp or auto"
        )
