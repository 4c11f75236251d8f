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
    # With several ranks: the listening socket at which the others meet this one, inherited.
    meeting_fd: int | None = None


@dataclass(frozen=True)
class RankLaunch:
    """The same for a rank other than 0."""

    settings: Settings
    node_id: str
    rank: int
    # Where rank 0 awaits it.
    meeting: tuple[str, int]
    # A pipe, inherited, for one line that says why it cannot start.
    refusals_fd: int
