"""Membership on one machine: a private directory with a file for each member.

A member holds a lock on its file, which the kernel drops when it dies, and touches the file to show that it is not
frozen. Whoever finds an unlocked file removes it, and the last to leave removes the directory.
"""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from baton.cluster.errors import StartError

LEASE_S = 5.0
MAX_RECORD_BYTES = 1 << 20
# Names that start with a dot are not records.
CLAIM_NAME = ".claim"


def run_directory(cluster: str) -> Path:
    return Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()) / f"baton-{os.getuid()}-{cluster}"


class RunDirectoryStore:
    period_s = 0.4
    load_period_s = 0.0

    def __init__(self, cluster: str, lease_s: float = LEASE_S) -> None:
        self._path = run_directory(cluster)
        self._lease_s = lease_s
        self._own: tuple[str, bytes] | None = None
        self._own_fd: int | None = None
        self._view: dict[str, bytes] | None = None
        # For each file, its last modification time, and when that was by our monotonic clock.
        self._renewals: dict[str, tuple[int, float]] = {}
        try:
            with _private_directory(self._path):
                pass
        except OSError as error:
            raise StartError(self._describe(error)) from error

    def sync(self, own: tuple[str, bytes] | None, on_view: Callable[[dict[str, bytes]], None]) -> None:
        try:
            with _private_directory(self._path) as directory:
                if own is not None:
                    self._publish(directory, own)
                view = self._read_all(directory)
        except FileNotFoundError as error:
            if self._path.parent.is_dir():
                return  # a member that was leaving tidied up under us; the next sync starts afresh
            raise ConnectionError(self._describe(error)) from error
        except OSError as error:
            raise ConnectionError(self._describe(error)) from error
        if view != self._view:
            self._view = view
            on_view(view)

    def close(self) -> None:
        if self._own_fd is not None:
            os.close(self._own_fd)
        _tidy(self._path)

    def _describe(self, error: OSError) -> str:
        return f"cannot use the run directory {self._path}: {error.strerror or error}"

    def _publish(self, directory: int, own: tuple[str, bytes]) -> None:
        name, record = own
        if own == self._own and self._own_fd is not None and _is_named(directory, name, self._own_fd):
            os.utime(self._own_fd)
            return
        fd = os.open(f".{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=directory)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX)
            os.write(fd, record)
            os.rename(f".{name}", name, src_dir_fd=directory, dst_dir_fd=directory)
            on_failure.pop_all()
        if self._own_fd is not None:
            os.close(self._own_fd)
        self._own, self._own_fd = own, fd

    def _read_all(self, directory: int) -> dict[str, bytes]:
        view, renewals, now = {}, {}, time.monotonic()
        for name in os.listdir(directory):
            if name.startswith(".") or (found := _read_held(directory, name)) is None:
                continue
            record, modified_ns = found
            # The wall clock dates a file at first sight only, so setting it, or a suspend, expires nobody.
            known_ns, renewed_at = self._renewals.get(name, (modified_ns, now - (time.time() - modified_ns / 1e9)))
            renewals[name] = (modified_ns, min(renewed_at, now) if modified_ns == known_ns else now)
            if now - renewals[name][1] < self._lease_s:
                view[name] = record
        self._renewals = renewals
        return view


@contextlib.contextmanager
def claim_if_empty(cluster: str) -> Iterator[bool]:
    """Whether nobody is in `cluster` or about to be. If so, other callers are told otherwise until this one leaves."""
    path = run_directory(cluster)
    with contextlib.ExitStack() as stack:
        stack.callback(_tidy, path)
        try:
            with _private_directory(path) as directory:
                fd = os.open(CLAIM_NAME, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=directory)
                stack.callback(os.close, fd)
                claimed = _try_lock(fd, fcntl.LOCK_EX) and _is_named(directory, CLAIM_NAME, fd)
                names = [name for name in os.listdir(directory) if not name.startswith(".")]
                empty = claimed and not any(_read_held(directory, name) for name in names)
        except OSError as error:
            raise StartError(f"cannot use the run directory {path}: {error.strerror or error}") from error
        yield empty


def remove_abandoned() -> None:
    """Removes the directories of clusters whose every member was killed."""
    pattern = run_directory("*")
    for path in pattern.parent.glob(pattern.name):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > LEASE_S:  # else somebody may be about to join
                _tidy(path)


@contextlib.contextmanager
def _private_directory(path: Path) -> Iterator[int]:
    """Checked at each use: a leaving member may remove the directory, and then anybody could make another."""
    while True:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            break
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                path.mkdir(mode=0o700)
    try:
        status = os.fstat(fd)
        if status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise PermissionError("it must belong to this user and have mode 0700")
        yield fd
    finally:
        os.close(fd)


def _read_held(directory: int, name: str) -> tuple[bytes, int] | None:
    """The content and modification time of a file whose owner lives. A dead owner's file is removed."""
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        while True:
            fd = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=directory)
            try:
                if not _try_lock(fd, fcntl.LOCK_SH):
                    status = os.fstat(fd)
                    return os.read(fd, min(status.st_size, MAX_RECORD_BYTES)), status.st_mtime_ns
                if _is_named(directory, name, fd):  # else its owner has just replaced it
                    os.unlink(name, dir_fd=directory)
                    return None
            finally:
                os.close(fd)
    return None


def _tidy(path: Path) -> None:
    """Removes what the dead left, and the directory if nobody is left."""
    with contextlib.suppress(OSError), _private_directory(path) as directory:
        for name in sorted(os.listdir(directory)):
            _read_held(directory, name)
        path.rmdir()


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_named(directory: int, name: str, fd: int) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(name, dir_fd=directory))
    except FileNotFoundError:
        return False
