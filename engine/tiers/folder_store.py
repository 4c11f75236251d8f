"""A store in a folder, with a file for each page. Readers take no lock, since a file appears whole by a rename."""

import errno
import logging
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from baton.cluster.errors import StartError
from baton.engine.tiers.ledger import BLOCK_BYTES, Ledger, on_disk
from baton.engine.tiers.page_file import HEADER_BYTES, VERSION, header_of, read_page
from baton.engine.tiers.store import Miss, Use

log = logging.getLogger(__name__)


def _prefix_of(identity: bytes) -> str:
    return f"{identity[:16].hex()}-"


class FolderStore:
    def __init__(
        self, folder: Path, limit_bytes: int, identity: bytes, page_bytes: int, updated_identity: bytes | None = None
    ) -> None:
        """Raises `StartError`. `updated_identity` is for the pages of any update, whatever the node started with."""
        self._root = folder.absolute()
        self._folder = str(self._root / f"baton-kv-{VERSION}")
        self._identities = identity, updated_identity or identity
        self.change_weights(is_updated=False)
        self._file_bytes = HEADER_BYTES + page_bytes
        self._ledger = Ledger(self._folder, limit_bytes)
        self._scratch = memoryview(bytearray(page_bytes))
        self._logged_errors: set[int | None] = set()
        self.held_pages = 0
        if limit_bytes < (least_bytes := on_disk(self._file_bytes) + BLOCK_BYTES):
            raise StartError(f"--kv-store-size is {limit_bytes} bytes, but one page of this model needs {least_bytes}")
        try:
            self._make_folder()
            os.chmod(self._folder, 0o700)
        except OSError as error:
            raise StartError(f"cannot use --kv-store {folder}: {error.strerror}") from error

    def change_weights(self, is_updated: bool) -> None:
        """A write that this overtakes may leave a file that nobody asks for, since a page's key names its update."""
        self._identity = self._identities[is_updated]
        self._prefix = _prefix_of(self._identity)

    def read(self, key: bytes, into: memoryview) -> None:
        try:
            read_page(self._path(key), self._identity, key, into)
        except FileNotFoundError:
            raise Miss("absent" if os.path.isdir(self._folder) else "io") from None
        except OSError as error:
            raise Miss(self._cause(error)) from error

    def write(self, pages: Sequence[tuple[Use, memoryview]]) -> list[str]:
        """The lock is held while files are made and renamed, but not while they are filled."""
        outcomes = ["present" if self._holds(use) else "" for use, _ in pages]
        parts: dict[int, str] = {}
        try:
            self._make_folder()
            with self._ledger.locked():
                self._ledger.make_room(0, used_ns=2**63)  # the limit may be lower than it was
                for index, (use, _) in enumerate(pages):
                    if not outcomes[index]:
                        parts[index] = f"{self._prefix}{use.key.hex()}.{secrets.token_hex(8)}.part"
                        outcomes[index] = self._reserve(parts[index], use)
            for index, part in parts.items():
                outcomes[index] = outcomes[index] or self._fill(part, *pages[index])
            with self._ledger.locked():
                for index, part in parts.items():
                    outcomes[index] = outcomes[index] or self._publish(part, pages[index][0].key)
                    if outcomes[index]:
                        self._ledger.remove(part)
        except OSError as error:
            return [outcome or self._cause(error) for outcome in outcomes]
        self.held_pages = self._ledger.used_bytes // on_disk(self._file_bytes)
        return outcomes

    def touch(self, uses: Sequence[Use]) -> list[Use]:
        lacking = []
        for use in uses:
            try:
                os.utime(self._path(use.key), ns=(use.used_ns, use.used_ns), follow_symlinks=False)
            except OSError:
                lacking.append(use)
        return lacking

    def clear(self) -> None:
        self._make_folder()
        with self._ledger.locked():
            self._ledger.remove_all(tuple(map(_prefix_of, self._identities)))
        self.held_pages = self._ledger.used_bytes // on_disk(self._file_bytes)

    def _path(self, key: bytes) -> str:
        return f"{self._folder}/{self._prefix}{key.hex()}.page"

    def _make_folder(self) -> None:
        """Whoever can write here decides what the model answers."""
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        Path(self._folder).mkdir(0o700, exist_ok=True)
        if os.stat(self._folder).st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, f"{self._folder} belongs to another user")

    def _holds(self, use: Use) -> bool:
        """Reads the whole file, so that a bad one is replaced."""
        try:
            self.read(use.key, self._scratch)
        except Miss:
            return False
        return not self.touch([use])

    def _reserve(self, part: str, use: Use) -> str:
        """An empty file of the full size, which other writers then count."""
        if not self._ledger.make_room(on_disk(self._file_bytes), use.used_ns):
            return "full"
        try:
            descriptor = os.open(f"{self._folder}/{part}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                self._ledger.used_bytes += on_disk(0)
                os.ftruncate(descriptor, self._file_bytes)
                self._ledger.used_bytes += on_disk(self._file_bytes) - on_disk(0)
            finally:
                os.close(descriptor)
        except OSError as error:
            return self._cause(error)
        return ""

    def _fill(self, part: str, use: Use, page: memoryview) -> str:
        try:
            descriptor = os.open(f"{self._folder}/{part}", os.O_WRONLY)
            try:
                written_bytes = os.writev(descriptor, [header_of(self._identity, use.key, page), page])
                os.utime(descriptor, ns=(use.used_ns, use.used_ns))
            finally:
                os.close(descriptor)
        except OSError as error:
            return self._cause(error)
        return "" if written_bytes == self._file_bytes else "full"

    def _publish(self, part: str, key: bytes) -> str:
        try:
            self._ledger.rename(part, os.path.basename(self._path(key)))
        except OSError as error:
            return self._cause(error)
        return ""

    def _cause(self, error: OSError) -> str:
        if error.errno not in self._logged_errors:
            self._logged_errors.add(error.errno)
            log.warning("the KV store in %s misses pages: %s", self._root, error.strerror)
        return "full" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "io"
