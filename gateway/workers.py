"""`--gateway-workers`: the parent's side. Its workers accept from one socket, and it replaces any that dies."""

import asyncio
import logging
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from baton.cluster.errors import StartError
from baton.cluster.process import spawn
from baton.cluster.settings import Settings
from baton.gateway import meter
from baton.gateway.line import Line
from baton.gateway.tally import Tally, TallyFiles

FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 10.0
# A frozen worker holds up a call to all of them for no longer.
ANSWER_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """What a worker reads on its standard input. It inherits the descriptors."""

    settings: Settings
    worker: int
    files: TallyFiles
    listener_fd: int
    line_fd: int
    member_id: str


class Workers:
    def __init__(
        self, settings: Settings, listener: socket.socket, files: TallyFiles, stop: asyncio.Event, member_id: str
    ) -> None:
        self._settings = settings
        self._member_id = member_id
        self._listener = listener
        self._tally = Tally(files)
        self._stop = stop
        # Of the workers that serve, by their numbers.
        self._lines: dict[int, Line] = {}
        self._on_ready: Callable[[], None] | None = None

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Calls `on_ready` once all serve, and returns when they have drained. Until then any death is fatal."""
        self._on_ready = on_ready
        try:
            async with asyncio.TaskGroup() as tasks:
                for worker in range(self._tally.files.workers):
                    tasks.create_task(self._keep(worker))
                await self._stop.wait()
                self._listener.close()
                for line in self._lines.values():
                    line.call("drain")
        except* StartError as errors:
            raise errors.exceptions[0] from None

    async def _keep(self, worker: int) -> None:
        row, backoff_s = self._tally.row(0, worker), FIRST_BACKOFF_S
        while not self._stop.is_set():
            started_at = time.monotonic()
            pid, status = await self._live(worker)
            row[meter.OPEN] = row[meter.WORKER_UP] = 0
            if self._stop.is_set():
                return
            if self._on_ready:
                raise StartError(f"a gateway worker ended with status {status} while it started")
            row[meter.WORKER_DEATHS] += 1
            is_looping = time.monotonic() - started_at < MAX_BACKOFF_S
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S) if is_looping else FIRST_BACKOFF_S
            log.warning("worker %d (pid %d) ended with status %d; replacing it in %g s", worker, pid, status, backoff_s)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), backoff_s)

    async def _live(self, worker: int) -> tuple[int, int]:
        """One process's life. Returns its pid and exit status."""
        files, (ours, theirs) = self._tally.files, socket.socketpair()
        launch = Launch(self._settings, worker, files, self._listener.fileno(), theirs.fileno(), self._member_id)
        with theirs:
            # In a session of its own, so that Ctrl-C reaches it once, through this process.
            process = spawn(
                [sys.executable, "-P", "-m", "baton.gateway.worker_main"],
                stdin=subprocess.PIPE,
                pass_fds=[launch.listener_fd, launch.line_fd, files.cells_fd, files.labels_fd],
                start_new_session=True,
            )
        try:
            assert process.stdin is not None
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(msgspec.json.encode(launch))
            line = await Line.on(ours)
            await line.serve({"ready": partial(self._on_worker_ready, worker, line), "all": self._ask_all})
            return process.pid, await asyncio.to_thread(process.wait)
        finally:
            self._lines.pop(worker, None)
            process.kill()

    async def _on_worker_ready(self, worker: int, line: Line, _: None) -> None:
        self._lines[worker] = line
        if self._stop.is_set():
            line.call("drain")
        elif self._on_ready and len(self._lines) == self._tally.files.workers:
            self._on_ready()
            self._on_ready = None

    async def _ask_all(self, call: tuple[str, Any]) -> list[Any]:
        """The results of the workers that answer."""
        answers = [line.call(*call) for line in self._lines.values()]
        if answers:
            await asyncio.wait(answers, timeout=ANSWER_TIMEOUT_S)
        return [answer.result() for answer in answers if answer.done() and answer.result() is not None]
