"""The keeper's process. It outlives its router by a moment, so no way for the router to die loses the requests."""

import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from itertools import chain

import msgspec

from baton.cluster.dump_format import Crash
from baton.cluster.logs import setup_logging
from baton.router.dumps import notes
from baton.router.dumps.folders import RequestsFolder
from baton.router.dumps.history import Lines, OpenRecord, Recent
from baton.router.dumps.writers import CrashWriter, RequestsWriter

READ_BYTES = 1 << 20
# A dying router waits for this at most.
LAST_WRITE_TIMEOUT_S = 10.0
# After a fatal signal on one thread, the others may go on sending.
LAST_READ_TIMEOUT_S = 2.0
FAULT_PREFIX = "Fatal Python error: "


class Keeper:
    def __init__(self, begin: notes.Begin, counts: "memoryview[int]") -> None:
        self._header = begin.header
        router_id = begin.header.router
        self._lines = Lines(router_id, begin.mask_key)
        self._open: dict[int, OpenRecord] = {}
        self._recent = Recent()
        self._requests = self._crashes = None
        if begin.requests_folder:
            folder = RequestsFolder(begin.requests_folder, begin.limit_bytes, router_id, self._header_line)
            self._requests = RequestsWriter(folder, counts)
        if begin.crash_folder:
            self._crashes = CrashWriter(begin.crash_folder, router_id, counts)

    def on_note(self, note: notes.Note) -> None:
        match note:
            case notes.Opened():
                self._open[note.number] = OpenRecord(note)
            case notes.Accepted():
                self._open[note.number].accepted = note
            case notes.Ended():
                line = self._lines.line(self._open.pop(note.number), note)
                if self._requests:
                    self._requests.add(line)
                if self._crashes and line:
                    self._recent.add(line, time.monotonic())
            case notes.Nodes():
                self._header.nodes = note.nodes
            case notes.NodeCrashed():
                self._dump_crash(note.reason, note.rids, is_last=False)

    def close(self, crash: str) -> None:
        deadline = time.monotonic() + LAST_WRITE_TIMEOUT_S
        if self._crashes and crash:
            self._dump_crash(crash, [], is_last=True)
        if self._requests:
            for entry in self._open.values():
                self._requests.add(self._lines.line(entry))
            self._requests.close(deadline)
        if self._crashes:
            self._crashes.close(deadline)

    def _dump_crash(self, reason: str, rids: list[str], is_last: bool) -> None:
        if self._crashes:
            recent, left_out = self._recent.read(time.monotonic())
            unfinished = map(self._lines.line, [copy(entry) for entry in self._open.values()])
            header = self._header_line(Crash(reason, rids, left_out))
            self._crashes.add(reason, chain([header], recent, unfinished), is_last)

    def _header_line(self, crash: Crash | None = None) -> bytes:
        nodes = self._header.nodes if crash else []
        header = msgspec.structs.replace(self._header, written_at=time.time(), crash=crash, nodes=nodes)
        return msgspec.json.encode(header) + b"\n"


def _notes_until_the_end(stream: socket.socket, stacks: socket.socket) -> Iterator[notes.Note]:
    """Ends when the router has gone, or is dying and has no more to say."""
    decoder, buffer = msgspec.msgpack.Decoder(notes.Note), bytearray()
    watched, deadline = [stream, stacks], None
    while deadline is None or time.monotonic() < deadline:
        readable = select.select(watched, [], [], None if deadline is None else 0)[0]
        if stacks in readable:
            watched = [stream]
            if stacks.recv(1, socket.MSG_PEEK):
                deadline = time.monotonic() + LAST_READ_TIMEOUT_S
            continue
        if not (readable and (data := stream.recv(READ_BYTES))):
            return
        buffer += data
        while len(buffer) >= (end := notes.LENGTH_BYTES + int.from_bytes(buffer[: notes.LENGTH_BYTES])):
            yield decoder.decode(buffer[notes.LENGTH_BYTES : end])
            del buffer[:end]


def _cause_of_death(stacks: socket.socket) -> str:
    time.sleep(0.05)  # for the signal's name to follow the first words
    if not select.select([stacks], [], [], 0)[0] or not (start := stacks.recv(200, socket.MSG_PEEK)):
        return "the router ended without draining, as by SIGKILL"
    first_line = start.decode(errors="replace").partition("\n")[0]
    name = first_line.removeprefix(FAULT_PREFIX) if first_line.startswith(FAULT_PREFIX) else "Quit"
    return f"the router got a fatal signal: {name}"


def _let_router_die(stacks: socket.socket) -> None:
    stacks.settimeout(LAST_READ_TIMEOUT_S)
    with suppress(OSError):
        while data := stacks.recv(READ_BYTES):
            print(data.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def main(stream: socket.socket, stacks: socket.socket, counts_fd: int) -> None:
    received = _notes_until_the_end(stream, stacks)
    if not isinstance(begin := next(received, None), notes.Begin):
        return
    keeper = Keeper(begin, notes.shared_counts(counts_fd))
    for note in received:
        if isinstance(note, notes.Goodbye):
            keeper.close(note.crash)
            return
        keeper.on_note(note)
    keeper.close(_cause_of_death(stacks))
    _let_router_die(stacks)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # a service manager sends these to every process
        signal.signal(number, signal.SIG_IGN)
    setup_logging("keeper", *sys.argv[4:])
    main(socket.socket(fileno=int(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
