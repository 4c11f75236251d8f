"""The processes of a host's ranks. Rank 0 is the node's engine, and is started apart."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import psutil

from baton.cluster.logs import relay_as_json
from baton.cluster.process import spawn
from baton.cluster.settings import Settings
from baton.node.launch import RankLaunch

WATCH_INTERVAL_S = 0.5
FROZEN_TIMEOUT_S = 2.0
MAX_LAST_WORDS_BYTES = 4096
PRINT_S = 0.1

log = logging.getLogger(__name__)


class Child:
    """A process that runs `module`, reads `launch` from its standard input, and never outlives this one."""

    def __init__(self, module: str, name: str, launch: Any, fds: Sequence[int]) -> None:
        # -P keeps the working directory, and whatever modules a user has there, off the import path.
        argv = [sys.executable, "-P", "-m", module]
        stderr = subprocess.PIPE if launch.settings.log_format == "json" else None
        self.process = spawn(argv, stdin=subprocess.PIPE, stderr=stderr, pass_fds=fds)
        self._relay = threading.Thread(target=relay_as_json, args=(name, self.process.stderr or ()), daemon=True)
        self._relay.start()
        self._seen = psutil.Process(self.process.pid)
        self._frozen_s = 0.0
        assert self.process.stdin
        with self.process.stdin as stdin:
            stdin.write(msgspec.json.encode(launch))

    def how_it_ended(self) -> str:
        """Empty while it lives."""
        if (status := self.process.poll()) is None:
            return ""
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    def stays_frozen(self) -> bool:
        """Ask once in each `WATCH_INTERVAL_S`, while it lives."""
        self._frozen_s = self._frozen_s + WATCH_INTERVAL_S if self._seen.status() == psutil.STATUS_STOPPED else 0.0
        return self._frozen_s > FROZEN_TIMEOUT_S

    def print_stacks(self) -> None:
        self.process.send_signal(signal.SIGUSR1)
        self.process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._relay.join(WATCH_INTERVAL_S)  # its last words say why it ended


class RankProcesses:
    """`meeting` is the host and the port at which rank 0 awaits them."""

    def __init__(self, settings: Settings, node_id: str, ranks: Iterable[int], meeting: tuple[str, int]) -> None:
        self._refusals, theirs = os.pipe()
        os.set_blocking(self._refusals, False)
        launches = (RankLaunch(settings, node_id, rank, meeting, theirs) for rank in ranks)
        self._children = {
            each.rank: Child("baton.node.rank_main", f"{node_id} rank {each.rank}", each, [theirs]) for each in launches
        }
        os.close(theirs)

    def trouble(self) -> str:
        """Why the node must end, or empty. Ask once in each `WATCH_INTERVAL_S`."""
        try:
            if refusals := os.read(self._refusals, MAX_LAST_WORDS_BYTES):
                return refusals.decode(errors="replace").partition("\n")[0]
        except BlockingIOError:
            pass
        ended = {rank: how for rank, child in self._children.items() if (how := child.how_it_ended())}
        if ended:  # those that were not killed may only have missed one that was
            rank = min(ended, key=lambda rank: self._children[rank].process.returncode)
            return f"rank {rank} {ended[rank]}"
        return next((f"rank {rank} is frozen" for rank, child in self._children.items() if child.stays_frozen()), "")

    async def print_stacks(self) -> None:
        for rank, child in self._children.items():
            log.error("watchdog: the stacks of rank %d follow", rank)
            child.print_stacks()
            await asyncio.sleep(PRINT_S)  # or their lines would mix

    def close(self) -> None:
        for child in self._children.values():  # all at once, or each would report the loss of the one before
            child.process.kill()
        for child in self._children.values():
            child.close()
        os.close(self._refusals)
