"""Which rank does what, and on which host.

Ranks count from the last stage back to the first. So rank 0, which schedules and samples, has the final hidden states,
and the stages before it can start on the next step while it finishes this one.
"""

from dataclasses import dataclass

from baton.cluster.addresses import WILDCARD_HOSTS, split_address
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings


@dataclass(frozen=True)
class Layout:
    tp_size: int = 1
    pp_size: int = 1
    hosts: int = 1

    @classmethod
    def of(cls, settings: Settings) -> "Layout":
        """Raises StartError if the flags describe no node."""
        layout = cls(settings.tp_size, settings.pp_size, settings.nnodes)
        if layout.size % layout.hosts:
            raise StartError(
                f"--nnodes {layout.hosts} must divide the node's ranks, of which --tp-size {layout.tp_size} and "
                f"--pp-size {layout.pp_size} make {layout.size}"
            )
        if settings.node_rank >= layout.hosts:
            raise StartError(f"--node-rank {settings.node_rank} must be less than --nnodes {layout.hosts}")
        if layout.size > 1 and settings.debug_tensor_dump_folder:
            raise StartError("cannot use --debug-tensor-dump-folder with --tp-size or --pp-size above 1")
        _check_meeting_address(settings.dist_init_addr, layout.hosts)
        return layout

    @property
    def size(self) -> int:
        return self.tp_size * self.pp_size

    def stage_of(self, rank: int) -> int:
        return self.pp_size - 1 - rank // self.tp_size

    def ranks_of_stage(self, stage: int) -> range:
        first = (self.pp_size - 1 - stage) * self.tp_size
        return range(first, first + self.tp_size)

    def ranks_on_host(self, host: int) -> range:
        each = self.size // self.hosts
        return range(host * each, (host + 1) * each)


def _check_meeting_address(address: str | None, hosts: int) -> None:
    if (address is None) != (hosts == 1):
        raise StartError("--dist-init-addr and an --nnodes above 1 need each other")
    if address is None:
        return
    try:
        host, port = split_address(address)
    except ValueError as error:
        raise StartError(f"--dist-init-addr {error}") from error
    if host in WILDCARD_HOSTS or not 0 < port < 2**16:
        raise StartError(
            f"--dist-init-addr {address} needs a host that the others can reach, and a port from 1 to 65535"
        )
