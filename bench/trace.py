"""Mooncake and Azure request traces. Either may be JSON lines or a table, and its columns tell which it is."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO, TypeVar

from baton.bench.trace_cells import Clock, number
from baton.bench.workload import Request
from baton.cluster.errors import StartError

MOONCAKE = ("timestamp", "input_length", "output_length")
AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
BLOCK_TOKENS = 512
MAX_REQUESTS = 1_000_000
MAX_TOKENS = 10_000_000
MAX_LINE_CHARACTERS = 1 << 20
# Titles and notes may stand above the header.
MAX_HEADER_LINE = 20

Row = dict[str, Any]
T = TypeVar("T")


def read_trace(path: Path, count: int | None = None, duration_s: float | None = None) -> list[Request]:
    """The first `count` requests of the first `duration_s` seconds. The rest of the file is not read."""
    requests: list[Request] = []
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            reader = _Reader(file)
            for request in islice(reader, count):
                if duration_s is not None and request.at_s >= duration_s:
                    break
                if len(requests) == MAX_REQUESTS:
                    raise ValueError(f"more than {MAX_REQUESTS} requests; give --num-requests or --duration")
                requests.append(request)
    except OSError as error:
        raise StartError(f"cannot read --trace-file {path}: {error.strerror}") from error
    except (ValueError, OverflowError, csv.Error) as error:
        raise StartError(f"{path}, line {reader.line}: {error}") from error
    if not requests:
        raise StartError(f"{path} holds no requests")
    return requests


def scale_lengths(request: Request, scale: float) -> Request:
    """Blocks shrink too, so the same share of each prompt is shared."""
    return replace(
        request,
        input_len=max(1, round(request.input_len * scale)),
        output_len=max(1, round(request.output_len * scale)),
        block_tokens=request.block_tokens * scale,
    )


class _Reader:
    """Raises ValueError about `line`."""

    def __init__(self, file: TextIO) -> None:
        self.line = 0
        self._file = file
        self._thousands_mark = ","
        self._clock = Clock()
        # Hash ids may be any integers, and block ids are seeds.
        self._block_ids: dict[int, int] = {}

    def __iter__(self) -> Iterator[Request]:
        columns, first_s, last_s = None, None, -math.inf
        for row in self._rows():
            columns = columns or (AZURE if _key(AZURE[1]) in row else MOONCAKE)
            time_s = _cell(row, columns[0], self._clock.seconds if columns is AZURE else self._milliseconds)
            if time_s < last_s:
                raise ValueError(f"{columns[0]} is earlier than in the row above; sort the trace by time")
            first_s, last_s = time_s if first_s is None else first_s, time_s
            input_len, output_len = (_cell(row, column, self._length) for column in columns[1:])
            block_ids = _cell(row, "hash_ids", self._blocks) if _key("hash_ids") in row else ()
            if block_ids and len(block_ids) not in (input_len // BLOCK_TOKENS, math.ceil(input_len / BLOCK_TOKENS)):
                raise ValueError(f"{len(block_ids)} hash_ids of {BLOCK_TOKENS} tokens do not make {input_len} tokens")
            yield Request(input_len, output_len, time_s - first_s, block_ids, BLOCK_TOKENS)

    def _lines(self) -> Iterator[str]:
        while line := self._file.readline(MAX_LINE_CHARACTERS + 1):
            self.line += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(f"longer than {MAX_LINE_CHARACTERS} characters")
            if line.strip():
                yield line

    def _rows(self) -> Iterator[Row]:
        lines = self._lines()
        for line in islice(lines, MAX_HEADER_LINE):
            if line.lstrip().startswith("{"):
                yield from map(_json_row, chain([line], lines))
                return
            for delimiter in ",;\t":
                header = [_key(cell) for cell in next(csv.reader([line], delimiter=delimiter))]
                if any(_key(columns[1]) in header for columns in (MOONCAKE, AZURE)):
                    yield from self._table_rows(header, lines, delimiter)
                    return
        if self.line:
            headers = " or ".join(",".join(columns) for columns in (AZURE, MOONCAKE))
            raise ValueError(f"so far no JSON object on a line of its own, and no header of {headers}, in UTF-8")

    def _table_rows(self, header: list[str], lines: Iterator[str], delimiter: str) -> Iterator[Row]:
        # Spreadsheets write semicolons where the comma is the decimal mark.
        self._thousands_mark = "." if delimiter == ";" else ","
        for column in (*MOONCAKE, *AZURE, "hash_ids"):
            if header.count(_key(column)) > 1:
                raise ValueError(f"the column {column} is there twice")
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            if "".join(cells[len(header) :]).strip():
                raise ValueError(f"{len(cells)} cells under {len(header)} headings; quote those with {delimiter!r}")
            if "".join(cells).strip():
                yield dict(zip(header, cells, strict=False))

    def _milliseconds(self, value: object) -> float:
        return number(value, self._thousands_mark) / 1000

    def _length(self, value: object) -> int:
        length = number(value, self._thousands_mark)
        if not (length.is_integer() and 1 <= length <= MAX_TOKENS):
            raise ValueError(f"is not a whole number from 1 to {MAX_TOKENS}")
        return int(length)

    def _blocks(self, value: object) -> tuple[int, ...]:
        items = re.findall(r"[^\s,;\[\]]+", value) if isinstance(value, str) else value
        if not isinstance(items, list) or not all(re.fullmatch(r"-?\d{1,80}(\.0)?", str(item)) for item in items):
            raise ValueError("is not a list of whole numbers")
        hashes = (int(str(item).removesuffix(".0")) for item in items)
        return tuple(self._block_ids.setdefault(each, len(self._block_ids)) for each in hashes)


def _json_row(line: str) -> Row:
    try:
        row = json.loads(line.strip().removesuffix(","))
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise ValueError("not a JSON object; a trace has one on each line")
    return {_key(name): value for name, value in row.items()}


def _key(name: str) -> str:
    return re.sub(r'[\s_"-]', "", name).lower()


def _cell(row: Row, column: str, parse: Callable[[object], T]) -> T:
    if _key(column) not in row:
        raise ValueError(f"{column} is missing")
    value = row[_key(column)]
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{column} {value!r:.60} {error}") from error
