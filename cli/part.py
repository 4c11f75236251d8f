"""One supervised process: started, watched, killed and started again."""

import contextlib
import logging
import os
import signal
import subprocess
from collections.abc import Collection, Mapping, Sequence

import psutil

from baton.cli.affinity import running_on
from baton.cli.last_words import MAX_LINE_BYTES, PIPE_VARIABLE
from baton.cluster.process import spawn

FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 30.0
# A part that lasted this long was not crashing in a loop, so its back-off starts again.
STEADY_AFTER_S = 10.0
FROZEN_LIMIT_S = 60.0
# When requests can only wait for the part, it must be replaced before they give up.
AWAITED_LIMIT_S = 15.0

log = logging.getLogger(__name__)


class Part:
    """Times are passed in, from a monotonic clock. With no `cpus`, the part may run wherever this process may."""

    def __init__(self, name: str, argv: Sequence[str], env: Mapping[str, str], cpus: Collection[int] = ()) -> None:
        # The role, and a number if there are several.
        self.name = name
        self.role = name.split()[0]
        self.argv = list(argv)
        self.restart_at = 0.0
        self._env = env
        self._cpus = cpus
        self._process: subprocess.Popen[bytes] | None = None
        self._last_words = -1
        self._backoff_s = FIRST_BACKOFF_S
        self._was_member = False
        self._ready_since: float | None = None
        self._frozen_since: float | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        self._last_words, theirs = os.pipe()
        os.set_blocking(self._last_words, False)
        try:
            # In a session of its own, so Ctrl-C reaches only the supervisor, and its group can be killed as a whole.
            with running_on(self._cpus):
                self._process = spawn(
                    self.argv,
                    env={**self._env, PIPE_VARIABLE: str(theirs)},
                    pass_fds=[theirs],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
        finally:
            os.close(theirs)
        self._was_member, self._ready_since, self._frozen_since = False, None, None

    def observe(self, now: float, is_member: bool, is_ready: bool, is_awaited: bool = False) -> None:
        """Kills the part if it has been stopped, or without the lease that it once had, for too long."""
        assert self.pid is not None
        self._was_member |= is_member
        if is_ready and self._ready_since is None:
            self._ready_since = now
        stopped = not is_member and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        if is_member or not (self._was_member or stopped):
            self._frozen_since = None
        elif self._frozen_since is None:
            self._frozen_since = now
        elif now - self._frozen_since >= (limit_s := AWAITED_LIMIT_S if stopped and is_awaited else FROZEN_LIMIT_S):
            log.warning("%s (pid %d) has been frozen for %.0f s; killing it", self.name, self.pid, limit_s)
            self._frozen_since = None
            os.killpg(self.pid, signal.SIGKILL)

    def has_exited(self) -> bool:
        """Leaves the process unreaped, so that its group's id cannot be reused before `bury`."""
        return self.pid is None or os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def ask_to_stop(self) -> None:
        if self.pid is not None:
            os.kill(self.pid, signal.SIGTERM)

    def bury(self, now: float) -> str:
        """Kills what is left of the part, sets `restart_at`, and says why it ended."""
        assert self._process is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status, self._process = self._process.wait(), None
        with open(self._last_words, "rb", buffering=0) as pipe:
            last_words = (pipe.read(MAX_LINE_BYTES) or b"").decode(errors="replace")
        if self._ready_since is not None and now - self._ready_since >= STEADY_AFTER_S:
            self._backoff_s = FIRST_BACKOFF_S
        self.restart_at = now + self._backoff_s
        self._backoff_s = min(2 * self._backoff_s, MAX_BACKOFF_S)
        if last_words:
            return f"{self.name} cannot start: {last_words}"
        if status < 0:
            return f"{self.name} was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"{self.name} exited with status {status}"
