"""A node's engine process, as its server sees it: started, commanded, listened to and watched."""

import asyncio
import logging
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import NoReturn

import msgspec
import psutil
import zmq
import zmq.asyncio

from baton.cluster.errors import StartError
from baton.cluster.logs import relay_as_json
from baton.cluster.process import spawn
from baton.cluster.settings import Settings
from baton.node.launch import Launch
from baton.proto.node_pb2 import EngineCommand, EngineReport

WATCH_INTERVAL_S = 0.5
FROZEN_TIMEOUT_S = 2.0
STALLED_AFTER_S = 30.0
# A loaded engine that reports `progress` alone is about to do something slow. It may take this long over it,
SLOW_WORK_S = 600.0
# and may fall silent again within this time.
EXCUSED_S = 60.0

log = logging.getLogger(__name__)


class EngineLost(Exception):
    """The engine died or got stuck. The node ends with it, and its requests fail over."""


class EngineProcess:
    def __init__(self, settings: Settings, node_id: str, listener: socket.socket, bootstrap_address: str) -> None:
        self._watchdog_timeout_s = settings.watchdog_timeout
        self._loaded = False
        self._silent_s = self._excused_s = 0.0
        self._folder = tempfile.TemporaryDirectory(prefix="baton-node-")
        commands, reports = (f"ipc://{self._folder.name}/{name}" for name in ("commands", "reports"))
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._commands, self._reports = self._context.socket(zmq.PUSH), self._context.socket(zmq.PULL)
        self._commands.bind(commands)
        self._reports.bind(reports)

        # -P keeps the working directory, and whatever modules a user has there, off the import path.
        argv = [sys.executable, "-P", "-m", "baton.node.engine_main"]
        stderr = subprocess.PIPE if settings.log_format == "json" else None
        self._process = spawn(argv, stdin=subprocess.PIPE, stderr=stderr, pass_fds=[listener.fileno()])
        lines = self._process.stderr or ()
        self._relay = threading.Thread(target=relay_as_json, args=(f"{node_id} engine", lines), daemon=True)
        self._relay.start()
        assert self._process.stdin
        with self._process.stdin as stdin, listener:
            launch = Launch(settings, node_id, commands, reports, listener.fileno(), bootstrap_address)
            stdin.write(msgspec.json.encode(launch))
        self.send(EngineCommand())

    @property
    def stalled(self) -> bool:
        return self._silent_s > STALLED_AFTER_S

    def send(self, command: EngineCommand) -> None:
        self._commands.send(command.SerializeToString())

    async def read_reports(self, on_report: Callable[[EngineReport], None]) -> NoReturn:
        data = await self._reports.recv()
        self._folder.cleanup()  # both sockets are connected, and from here on even a kill leaves no file
        while True:
            report = EngineReport.FromString(data)
            if report.start_error:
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
        process, frozen_s = psutil.Process(self._process.pid), 0.0
        while True:
            await asyncio.sleep(WATCH_INTERVAL_S)
            if (status := self._process.poll()) is not None:
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                raise EngineLost(f"the engine {how}") if self._loaded else StartError(f"the engine {how} while loading")
            self._silent_s += WATCH_INTERVAL_S * self._loaded
            frozen_s = frozen_s + WATCH_INTERVAL_S if process.status() == psutil.STATUS_STOPPED else 0.0
            self._excused_s -= WATCH_INTERVAL_S
            if (self._silent_s > self._watchdog_timeout_s + 1 and self._excused_s <= 0) or frozen_s > FROZEN_TIMEOUT_S:
                log.error("watchdog: the step loop has been stuck for %.1f s; its stacks follow", self._silent_s)
                self._process.send_signal(signal.SIGUSR1)
                self._process.send_signal(signal.SIGCONT)
                await asyncio.sleep(WATCH_INTERVAL_S)
                raise EngineLost("the step loop was stuck")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._relay.join(WATCH_INTERVAL_S)  # its last words say why it ended
        self._context.destroy(linger=0)
        self._folder.cleanup()
