"""`baton.serve`: a local cluster that lives as long as a `with` block."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from multiprocessing.connection import wait
from typing import IO, Any

from baton.cli.last_words import PIPE_VARIABLE
from baton.cli.options import flags_of, variable_name
from baton.cli.ready import READY_VARIABLE, Ready
from baton.client.aio import AsyncBaton
from baton.client.sync import Baton
from baton.cluster.errors import StartError
from baton.cluster.process import spawn
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls

STOP_TIMEOUT_S = 15.0
LAST_LOG_CHARS = 2000


class Server:
    """A running cluster."""

    def __init__(self, ready: Ready, log: IO[bytes], closers: ExitStack) -> None:
        self.url = ready["url"]
        self.grpc_addresses = ready["grpc_addresses"]
        flags: dict[str, Any] = ready["client_flags"]
        self._settings = Settings(**flags)
        self._log = log
        self._closers = closers

    @cached_property
    def client(self) -> Baton:
        """It is closed with the cluster."""
        client = Baton(self.grpc_addresses, api_key=self._settings.api_key, tls=mutual_tls(self._settings))
        return self._closers.enter_context(client)

    def async_client(self) -> AsyncBaton:
        """A new one, for `async with`."""
        return AsyncBaton(self.grpc_addresses, api_key=self._settings.api_key, tls=mutual_tls(self._settings))

    def log(self) -> str:
        """All that the cluster's processes have printed."""
        return _read_log(self._log)


@contextmanager
def serve(model: str | os.PathLike[str], *, start_timeout_s: float | None = None, **flags: Any) -> Iterator[Server]:
    """Runs `baton up MODEL` on free ports. `flags` are its flags, with underscores. Raises `StartError`."""
    argv = [sys.executable, "-P", "-m", "baton", "up", "--", os.fspath(model)]
    env = os.environ | _variables({"port": 0, "grpc_port": 0, "cluster": f"serve-{secrets.token_hex(4)}"} | flags)
    with ExitStack() as closers:
        log = closers.enter_context(tempfile.TemporaryFile("a+b"))
        # The kernel kills the cluster when the thread that started it ends, which the caller's might do early.
        starter = closers.enter_context(ThreadPoolExecutor(1, "baton-serve"))
        with ExitStack() as their_ends:
            (ready, ready_end), (last_words, error_end) = _pipe(closers, their_ends), _pipe(closers, their_ends)
            process = starter.submit(
                spawn,
                argv,
                env=env | {READY_VARIABLE: str(ready_end), PIPE_VARIABLE: str(error_end)},
                pass_fds=[ready_end, error_end],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is the script's to handle
            ).result()
            closers.callback(_stop, process)
        if not wait([ready.fileno()], start_timeout_s):  # unlike select, it takes descriptors above 1023
            raise StartError(f"the cluster was not ready within {start_timeout_s:g} s")
        if not (announced := ready.read()):
            error = StartError(last_words.read() or f"baton up ended with status {process.wait()}")
            error.add_note(_read_log(log)[-LAST_LOG_CHARS:])
            raise error
        yield Server(json.loads(announced), log, closers)


def _variables(flags: Mapping[str, Any]) -> dict[str, str]:
    """Flags travel in the environment, since every user can read a process's arguments, and some are secrets."""
    if unknown := flags.keys() - {"config", *(field.name for field in flags_of("up"))}:
        raise StartError(f"baton up has no flag {min(unknown)!r}")
    return {
        variable_name(name): json.dumps(dict(value)) if isinstance(value, Mapping) else str(value)
        for name, value in flags.items()
        if value is not None
    }


def _pipe(ours: ExitStack, theirs: ExitStack) -> tuple[IO[str], int]:
    reading, writing = os.pipe()
    theirs.callback(os.close, writing)
    return ours.enter_context(open(reading, errors="replace")), writing


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The parts die with their supervisor, however it ends."""
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _read_log(log: IO[bytes]) -> str:
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")
