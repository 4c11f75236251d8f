"""Custom metric labels: the operator lists their names, and a request gives their values in a header."""

import fcntl
import os
import re
import threading
from collections.abc import Sequence

import msgspec

from baton.cluster.errors import RequestError, StartError

HEADER = "x-custom-labels"
OVERFLOW = "__overflow__"
MAX_NAMES = 8
MAX_HEADER_BYTES = 4096
MAX_VALUE_CHARS = 128
# Several labels multiply, so their combinations have a limit too: this many more than one label's values.
EXTRA_COMBINATIONS = 256
# Ours, and those that a scrape adds.
RESERVED = ("cause", "instance", "job", "kind", "le", "member", "namespace", "outcome", "quantile", "role", "route")

Values = tuple[str, ...]


def label_names(flag: str | None) -> Values:
    names = tuple(name.strip() for name in flag.split(",")) if flag else ()
    for name in names:
        if not re.fullmatch(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*", name):
            raise StartError(f"--metrics-labels: {name!r} is no label name, which has letters, digits and '_'")
        if name in RESERVED or names.count(name) > 1:
            raise StartError(f"--metrics-labels: {name!r} is in use already")
    if len(names) > MAX_NAMES:
        raise StartError(f"--metrics-labels takes at most {MAX_NAMES} names")
    return names


def most_combinations(names: Values, max_values: int) -> int:
    return max_values + EXTRA_COMBINATIONS if names else 1


def read_header(header: str, names: Values) -> Values:
    """A value for each name, empty if none was given. Other names are for other servers, as with any header."""
    if len(header) > MAX_HEADER_BYTES:
        raise RequestError(f"{HEADER} is longer than {MAX_HEADER_BYTES} bytes.", HEADER)
    try:
        given = msgspec.json.decode(header.encode("latin-1"), type=dict[str, str | bool | int | float | None])
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise RequestError(f"{HEADER} must be a JSON object of strings or numbers.", HEADER) from None
    return tuple(_text(given.get(name)) for name in names)


def _text(value: str | float | None) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return text if len(text) <= MAX_VALUE_CHARS and text.isprintable() else OVERFLOW


class Combinations:
    """Numbers the combinations of values, first come, first served. Number 0 has no value at all.

    Workers append their claims to one file, `log_fd`, and all read it in the same order. So they agree on the numbers
    and on what overflows, with no lock that a frozen worker could hold.
    """

    def __init__(self, names: Values, max_values: int, log_fd: int) -> None:
        fcntl.fcntl(log_fd, fcntl.F_SETFL, os.O_APPEND)
        self._log_fd = log_fd
        self._read_bytes = 0
        self._reading = threading.Lock()  # a scrape runs in a thread
        self._max_values = max_values
        self._most = most_combinations(names, max_values)
        self._taken: list[set[str]] = [set() for _ in names]
        self._numbers: dict[Values, int] = {("",) * len(names): 0}

    def number(self, values: Values) -> int:
        while (number := self._numbers.get(fitted := self._fit(values))) is None:
            with self._reading:
                os.write(self._log_fd, msgspec.json.encode(fitted) + b"\n")
                self._catch_up()
        return number

    def all(self) -> Sequence[Values]:
        """In the order of their numbers."""
        with self._reading:
            self._catch_up()
            return list(self._numbers)

    def _fit(self, values: Values) -> Values:
        fitted = tuple(
            value if not value or value in taken or len(taken) < self._max_values else OVERFLOW
            for value, taken in zip(values, self._taken, strict=True)
        )
        has_room = fitted in self._numbers or len(self._numbers) < self._most - 1
        return fitted if has_room else (OVERFLOW,) * len(values)

    def _catch_up(self) -> None:
        unread = os.pread(self._log_fd, os.fstat(self._log_fd).st_size - self._read_bytes, self._read_bytes)
        for line in unread.split(b"\n")[:-1]:
            self._read_bytes += len(line) + 1
            fitted = self._fit(tuple(msgspec.json.decode(line)))
            self._numbers.setdefault(fitted, len(self._numbers))
            for value, taken in zip(fitted, self._taken, strict=True):
                if value not in ("", OVERFLOW):
                    taken.add(value)
