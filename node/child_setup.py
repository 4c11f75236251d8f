"""What an engine's or a rank's process does first."""

import faulthandler
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from baton.cluster.process import follow_parent


def begin_child() -> bytes:
    """Returns what the server has written to its standard input."""
    follow_parent()
    # The server decides when this process ends, also when a signal goes to the whole group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    return sys.stdin.buffer.read()


@contextmanager
def importing_torch() -> Iterator[None]:
    # In 16 bits on a CPU, oneDNN and torch each keep a kernel for every row count, by default up to 1,024 of them.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    # Compute threads spin through the gap between two kernels and no longer. By default they spin for milliseconds,
    # which on a busy machine keeps the thread that they wait for off its core.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    gc.disable()  # the imports make no garbage worth the search
    yield
    gc.freeze()
    gc.enable()
