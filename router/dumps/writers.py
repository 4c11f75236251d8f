"""A keeper's threads, which alone touch the disk. What they cannot keep up with is dropped and counted."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable

from baton.router.dumps.folders import RequestsFolder, write_crash_file
from baton.router.dumps.notes import Count

MAX_QUEUED_BYTES = 64 << 20
WRITE_PERIOD_S = 0.1
MAX_CRASHES_AT_ONCE = 4

log = logging.getLogger(__name__)


class RequestsWriter:
    def __init__(self, folder: RequestsFolder, counts: "memoryview[int]") -> None:
        self._folder = folder
        self._counts = counts
        self._queue: deque[bytes] = deque()
        self._added_bytes = self._taken_bytes = 0
        self._is_failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def add(self, line: bytes) -> None:
        if line and self._added_bytes - self._taken_bytes < MAX_QUEUED_BYTES:
            self._added_bytes += len(line)
            self._queue.append(line)
        else:
            self._counts[Count.NOT_QUEUED] += 1

    def close(self, deadline: float) -> None:
        self._closing.set()
        self._thread.join(max(0, deadline - time.monotonic()))

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(WRITE_PERIOD_S)
            while self._queue:
                batch = [self._queue.popleft()]
                size = len(batch[0])
                while self._queue and size + len(self._queue[0]) <= self._folder.file_bytes:
                    batch.append(self._queue.popleft())
                    size += len(batch[-1])
                self._write(batch)
                self._taken_bytes += size

    def _write(self, batch: list[bytes]) -> None:
        try:
            self._folder.append(b"".join(batch))
        except OSError as error:
            self._counts[Count.NOT_WRITTEN] += len(batch)
            log.log(logging.DEBUG if self._is_failing else logging.WARNING, "dropping records of requests: %s", error)
            self._is_failing = True
        else:
            self._counts[Count.WRITTEN] += len(batch)
            self._is_failing = False


class CrashWriter:
    def __init__(self, folder: str, router_id: str, counts: "memoryview[int]") -> None:
        self._folder = folder
        self._router_id = router_id
        self._counts = counts
        self._threads: list[threading.Thread] = []
        self._turn = threading.Lock()

    def add(self, reason: str, lines: Iterable[bytes], is_last: bool) -> None:
        """`lines` is read in another thread."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= MAX_CRASHES_AT_ONCE and not is_last:
            self._counts[Count.CRASHES_NOT_QUEUED] += 1
            return
        self._threads.append(threading.Thread(target=self._write, args=(reason, lines), daemon=True))
        self._threads[-1].start()

    def close(self, deadline: float) -> None:
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _write(self, reason: str, lines: Iterable[bytes]) -> None:
        with self._turn:
            try:
                path = write_crash_file(self._folder, self._router_id, lines)
            except OSError as error:
                self._counts[Count.CRASHES_NOT_WRITTEN] += 1
                log.error("cannot write a crash dump: %s", error)
            else:
                self._counts[Count.CRASHES_WRITTEN] += 1
                log.warning("wrote %s, because %r", path, reason)
