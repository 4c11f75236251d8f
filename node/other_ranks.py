"""A node's ranks other than 0, on this host and on others, as its server sees them."""

from contextlib import ExitStack

from baton.cluster.addresses import listen, split_address
from baton.cluster.settings import Settings
from baton.engine.parallel.layout import Layout
from baton.node.hosts import OtherHosts
from baton.node.rank_processes import RankProcesses


class OtherRanks:
    def __init__(self, settings: Settings, node_id: str) -> None:
        host = split_address(settings.dist_init_addr)[0] if settings.dist_init_addr else "127.0.0.1"
        with ExitStack() as unless_refused:
            # For the engine to inherit.
            self.meeting = unless_refused.enter_context(listen(host, 0))
            port = self.meeting.getsockname()[1]
            self._hosts = OtherHosts(settings, node_id, port) if settings.nnodes > 1 else None
            unless_refused.pop_all()
        self.here = RankProcesses(settings, node_id, Layout.of(settings).ranks_on_host(0)[1:], (host, port))

    @property
    def wants_drain(self) -> bool:
        return self._hosts is not None and self._hosts.wants_drain

    def trouble(self) -> str:
        """As `RankProcesses.trouble`."""
        return self.here.trouble() or (self._hosts.trouble if self._hosts else "")

    def close(self, failure: str) -> None:
        """`failure` is empty after a drain."""
        self.here.close()
        if self._hosts:
            self._hosts.close(failure)
