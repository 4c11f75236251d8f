"""From files and folders to records."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from baton.cluster.dump_format import FORMAT, VERSION, Record
from baton.cluster.errors import StartError

MAX_LINE_BYTES = 512 << 20
FOREIGN_STARTS = {
    b"\x80": "is a Python pickle, as SGLang writes",
    b"\x1f\x8b": "is compressed with gzip; unpack it",
    codecs.BOM_UTF16_LE: "is UTF-16; save it as UTF-8",
    codecs.BOM_UTF16_BE: "is UTF-16; save it as UTF-8",
}


def read_dumps(paths: Iterable[Path], warn: Callable[[str], None]) -> Iterator[Record]:
    for path in paths:
        try:
            files = sorted(each for each in path.iterdir() if each.suffix == ".jsonl") if path.is_dir() else [path]
            if not files:
                raise StartError(f"{path} holds no .jsonl file")
            for file in files:
                try:
                    yield from _read_file(file, warn)
                except FileNotFoundError:
                    if file is path:
                        raise
                    warn(f"{file} was rotated away before it could be read")
        except OSError as error:
            raise StartError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _read_file(path: Path, warn: Callable[[str], None]) -> Iterator[Record]:
    has_header = False
    with path.open("rb") as file:
        for number, raw in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), 1):
            where = f"{path}, line {number}"
            if len(raw) > MAX_LINE_BYTES:
                raise StartError(f"{where}: it is longer than {MAX_LINE_BYTES >> 20} MiB")
            if not (line := raw.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                fields = msgspec.json.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                if not has_header:
                    raise _foreign(path, line) from None
                if any(rest.strip() for rest in file):
                    raise StartError(f"{where}: it is not valid JSON in UTF-8: {error}") from None
                warn(f"{where}: the last line is cut short or not JSON, so it is left out")
                return
            # Files that were joined have several headers.
            if not has_header or (isinstance(fields, dict) and "format" in fields):
                _check_header(path, fields)
                has_header = True
                continue
            try:
                yield msgspec.convert(fields, Record)
            except msgspec.ValidationError as error:
                raise StartError(f"{where}: it is not a request's record: {error}") from None
    if not has_header:
        warn(f"{path} is empty")


def _check_header(path: Path, fields: Any) -> None:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        header = f'{{"format": "{FORMAT}", "version": {VERSION}}}'
        raise StartError(f"{path} is not a Baton dump: its first line is not a header such as {header}")
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise StartError(f"{path}: the dump's version must be a number from 1, not {str(version)[:50]!r}")
    if version > VERSION:
        raise StartError(f"{path} has format version {version}, and this Baton reads up to {VERSION}; use a newer one")


def _foreign(path: Path, line: bytes) -> StartError:
    kinds = (kind for start, kind in FOREIGN_STARTS.items() if line.startswith(start))
    return StartError(f"{path} is not a Baton dump: it {next(kinds, 'does not start with one whole line of JSON')}")
