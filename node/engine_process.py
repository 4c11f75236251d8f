"""A node's engine process, as its server sees it: started, commanded, listened to and watched."""

import asyncio
import logging
import socket
import tempfile
from collections.abc import Callable
from typing import NoReturn

import zmq
import zmq.asyncio

from baton.cluster.errors import StartError
from baton.cluster.ranks import ranks_of
from baton.cluster.settings import Settings
from baton.node.launch import Launch
from baton.node.other_ranks import OtherRanks
from baton.node.rank_processes import WATCH_INTERVAL_S, Child
from baton.proto.node_pb2 import EngineCommand, EngineReport

STALLED_AFTER_S = 30.0
# A loaded engine that reports `progress` alone is about to do something slow. It may take this long over it,
SLOW_WORK_S = 600.0
# and may fall silent again within this time.
EXCUSED_S = 60.0

log = logging.getLogger(__name__)


class EngineLost(Exception):
    """The engine or another rank died or got stuck. The node ends with it, and its requests fail over."""


class EngineProcess:
    def __init__(self, settings: Settings, node_id: str, listener: socket.socket, bootstrap_address: str) -> None:
        self._watchdog_timeout_s = settings.watchdog_timeout
        self._loaded = False
        self._silent_s = self._excused_s = 0.0
        self._failure = ""
        self._others = OtherRanks(settings, node_id) if ranks_of(settings) > 1 else None
        self._folder = tempfile.TemporaryDirectory(prefix="baton-node-")
        commands, reports = (f"ipc://{self._folder.name}/{name}" for name in ("commands", "reports"))
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._commands, self._reports = self._context.socket(zmq.PUSH), self._context.socket(zmq.PULL)
        self._commands.bind(commands)
        self._reports.bind(reports)

        inherited = [listener, *([self._others.meeting] if self._others else [])]
        fds = [sock.fileno() for sock in inherited]
        launch = Launch(settings, node_id, commands, reports, fds[0], bootstrap_address, *fds[1:])
        self._engine = Child("baton.node.engine_main", f"{node_id} engine", launch, fds)
        for sock in inherited:
            sock.close()
        self.send(EngineCommand())

    @property
    def stalled(self) -> bool:
        return self._silent_s > STALLED_AFTER_S

    @property
    def wants_drain(self) -> bool:
        """Whether another host of the node has been told to stop."""
        return self._others is not None and self._others.wants_drain

    def send(self, command: EngineCommand) -> None:
        self._commands.send(command.SerializeToString())

    async def read_reports(self, on_report: Callable[[EngineReport], None]) -> NoReturn:
        data = await self._reports.recv()
        self._folder.cleanup()  # both sockets are connected, and from here on even a kill leaves no file
        while True:
            report = EngineReport.FromString(data)
            if report.start_error:
                self._failure = report.start_error
                raise StartError(report.start_error)
            is_excuse = self._loaded and bool(report.progress) and not report.HasField("holdings")
            if is_excuse:
                self._excused_s = EXCUSED_S
            self._loaded |= report.HasField("capacity")
            self._silent_s = -SLOW_WORK_S if is_excuse else 0.0
            on_report(report)
            data = await self._reports.recv()

    async def watch(self) -> NoReturn:
        """Counts its own ticks and not the clock, so that a freeze of the whole node is no stuck step."""
        while not self._failure:
            await asyncio.sleep(WATCH_INTERVAL_S)
            self._silent_s += WATCH_INTERVAL_S * self._loaded
            self._excused_s -= WATCH_INTERVAL_S
            self._failure = self._who_has_gone()
            is_overdue = self._silent_s > self._watchdog_timeout_s + 1 and self._excused_s <= 0
            if not self._failure and (is_overdue or self._engine.stays_frozen()):
                log.error("watchdog: the step loop has been stuck for %.1f s; its stacks follow", self._silent_s)
                self._engine.print_stacks()
                await asyncio.sleep(WATCH_INTERVAL_S)
                if self._others:
                    await self._others.here.print_stacks()
                self._failure = "the step loop was stuck"
                raise EngineLost(self._failure)
        raise EngineLost(self._failure) if self._loaded else StartError(self._failure)

    def _who_has_gone(self) -> str:
        """Ranks fail when they miss another, so the engine comes first only if it was killed."""
        how, trouble = self._engine.how_it_ended(), self._others.trouble() if self._others else ""
        if how and not (trouble and self._engine.process.returncode > 0):
            return f"the engine {how}" if self._loaded else f"the engine {how} while loading"
        return trouble

    def close(self) -> None:
        self._engine.process.kill()
        if self._others:
            self._others.close(self._failure)
        self._engine.close()
        self._context.destroy(linger=0)
        self._folder.cleanup()
