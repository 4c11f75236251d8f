"""The wanted state in membership, where it outlives any one process."""

import time

from baton.cluster.membership import Membership
from baton.proto.cluster_pb2 import Member
from baton.router.changes.wanted import is_later
from baton.router.dispatcher import Dispatcher


class Records:
    """Learns the state from the other members' records, and keeps it in this router's own, `member`."""

    def __init__(self, member: Member, membership: Membership, dispatcher: Dispatcher) -> None:
        self._member = member
        self._membership = membership
        self._dispatcher = dispatcher
        membership.subscribe(self._read)
        dispatcher.follower.listeners.append(self._write)
        self._read()

    def _read(self) -> None:
        latest = self._dispatcher.fleet.wanted.state
        for member in self._membership.members.values():
            if is_later(member.wanted, latest):
                latest = member.wanted
        self._dispatcher.learn(latest, time.monotonic())

    def _write(self) -> None:
        fleet = self._dispatcher.fleet
        state = fleet.wanted.state
        if not is_later(state, self._member.wanted):
            return
        # If this router died before any node had heard of its change, the nodes would discard what they have staged.
        if state.author != self._member.id or any(not is_later(state, n.member.wanted) for n in fleet.nodes.values()):
            self._member.wanted.CopyFrom(state)
            self._membership.announce(self._member)
