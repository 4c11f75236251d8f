"""Keeps a local cluster's parts running."""

import asyncio
import logging
import time
from collections.abc import Sequence

from baton.cli.part import Part
from baton.cluster.errors import StartError
from baton.cluster.membership import Membership, role_name
from baton.proto.cluster_pb2 import STATE_READY, Member

# How long parts get to finish after SIGTERM: first the gateway, then all the others.
GRACE_S = 2.0

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, gateway: Part, others: Sequence[Part], membership: Membership, host: str, needs_prefill: bool
    ) -> None:
        self._needs_prefill = needs_prefill
        self.gateway = gateway
        self.parts = [gateway, *others]
        self._membership = membership
        self._host = host
        self._progress: dict[str, str] = {}

    def member(self, part: Part) -> Member | None:
        members = self._membership.members.values()
        return next((member for member in members if member.pid == part.pid and member.host == self._host), None)

    def start(self) -> None:
        for part in self.parts:
            part.start()

    def check_start(self) -> bool:
        """Shows progress, and says whether every part is ready. Until they have all been, any death is fatal."""
        ready = []
        for part in self.parts:
            if part.has_exited():
                raise StartError(part.bury(time.monotonic()))
            ready.append(self._observe(part))
            member = self.member(part)
            progress = "ready" if ready[-1] else member and member.progress
            if progress and progress != self._progress.get(part.name):
                self._progress[part.name] = progress
                print(f"{part.name}: {progress}", flush=True)
        return all(ready)

    def tend(self, restart: bool) -> None:
        now = time.monotonic()
        for part in self.parts:
            if part.pid is None:
                if restart and now >= part.restart_at:
                    part.start()
            elif part.has_exited():
                cause = part.bury(now)
                log.warning("%s; %s", cause, f"restarting in {part.restart_at - now:g} s" if restart else "left dead")
            elif restart:
                self._observe(part)
        if not restart and all(part.pid is None for part in self.parts):
            raise StartError("every part has ended")

    async def stop(self, grace_s: float = GRACE_S) -> None:
        for group in (self.parts[:1], self.parts[1:]):
            for part in group:
                part.ask_to_stop()
            deadline = time.monotonic() + grace_s
            while time.monotonic() < deadline and not all(part.has_exited() for part in group):
                await asyncio.sleep(0.02)
            for part in group:
                if part.pid is not None:
                    part.bury(time.monotonic())

    def _observe(self, part: Part) -> bool:
        member = self.member(part)
        if member is not None and (role := role_name(member.role)) != part.role:
            # The cluster may depend on the new role by now, so a restart keeps it.
            part.argv[part.argv.index(part.role)] = role
            part.role = role
        ready = member is not None and member.state == STATE_READY
        part.observe(time.monotonic(), member is not None, ready, member is None and self._is_awaited(part))
        return ready

    def _is_awaited(self, part: Part) -> bool:
        """Whether no request can be served until a part of this role is back."""
        if part.role == "prefill" and not self._needs_prefill:
            return False
        return part.role not in {role_name(member.role) for member in self._membership.members.values()}
