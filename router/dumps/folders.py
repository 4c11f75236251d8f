"""The two folders. Several routers may share each, and only files with our names are ever removed."""

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path

MAX_FILE_BYTES = 64 << 20
# The oldest file goes as a whole, so the folder is always at least this nearly full.
FILES_IN_LIMIT = 8
MAX_CRASH_FILES = 16


class RequestsFolder:
    def __init__(self, folder: str, limit_bytes: int, router_id: str, header: Callable[[], bytes]) -> None:
        self.file_bytes = min(limit_bytes // FILES_IN_LIMIT, MAX_FILE_BYTES)
        self._folder = Path(folder)
        self._limit_bytes = limit_bytes
        self._router_id = router_id
        self._header = header
        self._path: Path | None = None

    def append(self, lines: bytes) -> None:
        """Writes all of `lines`, or raises OSError and leaves none."""
        header = self._header()
        if len(header) + len(lines) > self._limit_bytes:
            raise OSError(f"a record of {len(lines)} bytes does not fit in --dump-requests-size")
        with _locked(self._folder):
            files = _our_files(self._folder, "requests")
            total_bytes = sum(files.values()) + len(header) + len(lines)
            for path in list(files):
                if total_bytes > self._limit_bytes:
                    path.unlink(missing_ok=True)
                    total_bytes -= files.pop(path)
            if self._path is None or files.get(self._path, self.file_bytes) >= self.file_bytes:
                self._path, lines = self._folder / _new_name("requests", self._router_id), header + lines
            try:
                with _open_private(self._path) as file:
                    file.write(lines)
            except OSError:
                if self._path in files:
                    os.truncate(self._path, files[self._path])
                else:
                    self._path.unlink(missing_ok=True)
                raise


def write_crash_file(folder: str, router_id: str, lines: Iterable[bytes]) -> Path:
    """It appears whole or not at all."""
    path = Path(folder, _new_name("crash", router_id))
    draft = path.with_name(f".{path.name}.part")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with _open_private(draft) as file:
            file.writelines(lines)
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
    for old in list(_our_files(path.parent, "crash"))[:-MAX_CRASH_FILES]:
        old.unlink(missing_ok=True)
    return path


def _new_name(kind: str, router_id: str) -> str:
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"{kind}-{time.strftime('%Y%m%dT%H%M%S', time.gmtime(seconds))}.{nanoseconds // 1000:06}Z-{router_id}.jsonl"


def _our_files(folder: Path, kind: str) -> dict[Path, int]:
    """Their sizes, the least lately written first."""
    ours = re.compile(rf"\.?{kind}-\d{{8}}T\d{{6}}\.\d{{6}}Z-router-[0-9a-f]+\.jsonl(\.part)?")
    found = []
    for path in folder.iterdir():
        if ours.fullmatch(path.name):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, path, status.st_size))
    return {path: size for _, path, size in sorted(found)}


def _open_private(path: Path) -> BufferedWriter:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # someone may have tidied it away
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)
