"""Logs: one line a record on stderr, with the name of the process, since a cluster's parts share a terminal.

Whatever a record holds is escaped here, so no client's text can start a line or reach the terminal as a command.
"""

import io
import json
import logging
import re
import sys
import threading
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, TextIO

from baton.cluster.traceparent import trace_id

# These log every request, or every frame, at the levels that we use for rare events.
CHATTY_LIBRARIES = ("asyncio", "filelock", "grpc", "httpcore", "httpcore2", "httpx", "httpx2", "urllib3")
# A request is logged before its id's length is checked.
MAX_ID_CHARS = 256
JSON_START = '{"time": '
NOT_PLAIN = re.compile(r"[^ -~]+")

log = logging.getLogger(__name__)


def about(rid: str, traceparent: str = "", **fields: Any) -> dict[str, Any]:
    """The `extra` of a record that concerns a request."""
    ids = {"request_id": rid[:MAX_ID_CHARS], "trace_id": trace_id(traceparent)}
    return {"fields": {name: value for name, value in ids.items() if value} | fields}


def setup_logging(name: str, level: str, log_format: str = "text") -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter(name) if log_format == "json" else TextFormatter(name))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    for library in CHATTY_LIBRARIES:
        logging.getLogger(library).setLevel(max(logging.WARNING, logging.root.level))
    if log_format == "json":
        sys.stdout = _Printed(sys.stdout, JsonFormatter(name), logging.INFO)
        sys.stderr = _Printed(sys.stderr, JsonFormatter(name), logging.WARNING)
        logging.captureWarnings(True)
        sys.excepthook = lambda *error: log.critical("the process failed", exc_info=error)
        threading.excepthook = lambda failed: log.error("a thread failed", exc_info=failed.exc_value)


def relay_as_json(name: str, lines: Iterable[bytes]) -> None:
    """Passes a child's records on, and makes records of what it wrote below Python, such as a crash's stacks."""
    stream = sys.__stderr__
    assert stream is not None
    raw = _Printed(stream, JsonFormatter(name), logging.WARNING)
    for line in lines:
        text = line.decode(errors="replace")
        is_record = text.startswith(JSON_START) and text.endswith("}\n")
        (stream if is_record else raw).write(text if is_record else text + "\n")
        stream.flush()


class TextFormatter(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def format(self, record: logging.LogRecord) -> str:
        when = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')}.{int(record.msecs):03d}"
        fields = getattr(record, "fields", {})
        pairs = "".join(f" {name}={json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())
        lines = [f"{when} {record.levelname} [{self._name} {record.process}] {record.getMessage()}{pairs}"]
        if record.exc_info:
            lines += [f"  | {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(NOT_PLAIN.sub(_escaped, line) for line in lines)


class JsonFormatter(logging.Formatter):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._name,
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)  # in printable ASCII alone


class _Printed(io.TextIOBase):
    """Makes a record of each line that is printed, by us or by a library with a handler of its own."""

    def __init__(self, stream: TextIO, formatter: JsonFormatter, level: int) -> None:
        self._stream = stream
        self._formatter = formatter
        self._level = level
        self._unended = ""

    def write(self, text: str) -> int:
        *lines, self._unended = re.split(r"[\r\n]", self._unended + text)
        for line in filter(None, map(str.rstrip, lines)):
            record = logging.LogRecord("output", self._level, "", 0, line, None, None)
            self._stream.write(self._formatter.format(record) + "\n")
            self._stream.flush()
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


def _escaped(run: re.Match[str]) -> str:
    if run[0].isprintable():
        return run[0]
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in run[0])
