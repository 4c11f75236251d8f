"""A router's end of its keeper. Sending never waits."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from baton.router.dumps.notes import COUNTS_BYTES, Begin, Goodbye, Note, frame, shared_counts

MAX_BACKLOG_BYTES = 64 << 20
SOCKET_BYTES = 4 << 20
CLOSE_TIMEOUT_S = 12.0

log = logging.getLogger(__name__)


class KeeperLink:
    def __init__(self, begin: Begin, log_level: str, log_format: str) -> None:
        self._begin = begin
        self._log_arguments = log_level, log_format
        self._counts_fd = os.memfd_create("baton-dump-counts")
        os.ftruncate(self._counts_fd, COUNTS_BYTES)
        self.counts = shared_counts(self._counts_fd)
        self._loop = asyncio.get_running_loop()
        self._backlog = bytearray()
        self._start()

    @property
    def has_room(self) -> bool:
        return self._is_connected and len(self._backlog) < MAX_BACKLOG_BYTES

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def restart(self) -> None:
        log.error("the keeper of dumps ended with status %s; starting another", self._process.returncode)
        self._disconnect()
        self._start()

    def send(self, note: Note) -> None:
        """Writes at once if it can, so that a request is with the keeper before it can crash the router."""
        if self._is_connected:
            was_idle = not self._backlog
            self._backlog += frame(note)
            if was_idle and not self._write():
                self._loop.add_writer(self._notes.fileno(), self._on_writable)

    def close(self, crash: str = "") -> None:
        """Waits for the files, since a container's processes all end with its first."""
        self._notes.settimeout(CLOSE_TIMEOUT_S)
        with suppress(OSError):
            self._notes.sendall(self._backlog + frame(Goodbye(crash)))
        self._disconnect()
        try:
            self._process.wait(CLOSE_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            log.warning("the last dumps were not written within %g s", CLOSE_TIMEOUT_S)
            self._process.kill()

    def _start(self) -> None:
        self._notes, their_notes = socket.socketpair()
        self._notes.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BYTES)
        self._notes.setblocking(False)
        # No Python runs after a segfault, but faulthandler writes the stacks, a few bytes at a time. This socket takes
        # only a few writes, so the router cannot die, and take its container along, until the keeper has read them.
        self._stacks, their_stacks = socket.socketpair()
        self._stacks.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        with their_notes, their_stacks:
            fds = [their_notes.fileno(), their_stacks.fileno(), self._counts_fd]
            argv = [sys.executable, "-P", "-m", "baton.router.dumps.keeper", *map(str, fds), *self._log_arguments]
            # In a session of its own, so that it outlasts a signal to the router's group.
            self._process = subprocess.Popen(argv, pass_fds=fds, stdin=subprocess.DEVNULL, start_new_session=True)
        faulthandler.enable(self._stacks.fileno())
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)  # a shell starts a background job with it ignored
        faulthandler.register(signal.SIGQUIT, self._stacks.fileno(), chain=True)
        self._is_connected = True
        self.send(self._begin)

    def _write(self) -> bool:
        """True once there is nothing left to write."""
        try:
            del self._backlog[: self._notes.send(self._backlog)]
        except BlockingIOError:
            return False
        except OSError:
            self._is_connected = False
            self._backlog.clear()
        return not self._backlog

    def _on_writable(self) -> None:
        if self._write():
            self._loop.remove_writer(self._notes.fileno())

    def _disconnect(self) -> None:
        faulthandler.disable()
        faulthandler.unregister(signal.SIGQUIT)
        self._is_connected = False
        self._backlog.clear()
        if self._notes.fileno() >= 0:
            self._loop.remove_writer(self._notes.fileno())
        self._notes.close()
        self._stacks.close()
