"""A process's life: signals, and children that never outlive their parent."""

import asyncio
import ctypes
import os
import signal
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import uvloop

PARENT_VARIABLE = "_BATON_PARENT_PID"
PR_SET_PDEATHSIG = 1


def run_service(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Runs `main(stop)`. The first SIGTERM or SIGINT sets `stop`, to ask for a drain; a second ends the process."""

    async def run() -> None:
        stop = asyncio.Event()

        def on_signal(number: int) -> None:
            if stop.is_set():
                os._exit(128 + number)
            stop.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        await main(stop)

    uvloop.run(run())


def spawn(argv: Sequence[str], **popen_kwargs: Any) -> subprocess.Popen[Any]:
    """Starts a child that calls `follow_parent`. Linux ties it to the calling thread, so call from a lasting one."""
    inherited = popen_kwargs.pop("env", None) or os.environ
    return subprocess.Popen(argv, env={**inherited, PARENT_VARIABLE: str(os.getpid())}, **popen_kwargs)


def follow_parent() -> None:
    """From now on the kernel kills this process, even if it is frozen, when the one that spawned it ends."""
    parent = os.environ.pop(PARENT_VARIABLE, None)
    if parent is None:
        return
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent):  # it ended before the call above
        os._exit(1)
