"""What a node's server tells its engine process, on that process's standard input."""

from dataclasses import dataclass

from baton.cluster.settings import Settings


@dataclass(frozen=True)
class Launch:
    settings: Settings
    node_id: str
    # ZeroMQ endpoints: commands to the engine, and its reports back.
    commands: str
    reports: str
    # The bootstrap service's listening socket, inherited, and where peers reach it.
    listener_fd: int
    bootstrap_address: str
