"""Finds tool calls in text that arrives in pieces. Each character is read once.

Text becomes a call once it has named one of the request's tools and opened its arguments, which then stream as they
are. Until then it is held back, and if it turns out to be something else, it is content after all.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import msgspec

from baton.router.call_formats import ARGUMENTS_MARKER, ID_MARKER, CallFormat
from baton.router.text_reader import SPACE, Reading, TextReader

WORDS = re.compile(r"(?:[ \t\r\n]*[^<\[ \t\r\n]+)*")
BARE_WORD = re.compile(r"[^\[{\n]*")
IN_STRING = re.compile(r'[^"\\]*')
OUTSIDE_STRINGS = re.compile(r'[^"{}<\[]*')
SEPARATORS = re.compile(r"[ \t\r\n,;]*")
ARGUMENT_KEYS = ("arguments", "parameters")
IGNORED_KEYS = ("type", "id")


@dataclass
class CallPiece:
    index: int
    # In a call's first piece only.
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class CallParser:
    def __init__(self, format: CallFormat, names: Collection[str], parallel: bool) -> None:
        self.count = 0
        # The only call that was allowed is complete, and what follows it is not read.
        self.done = False
        self._format, self._names, self._parallel = format, names, parallel
        self._reader = TextReader()
        self._content: list[str] = []
        self._pieces: list[CallPiece] = []
        self._steps = self._read()

    def add(self, piece: str, last: bool = False) -> tuple[str, list[CallPiece]]:
        """The new content, and at most one piece for each call."""
        self._reader.feed(piece, last)
        next(self._steps, None)
        content, pieces = "".join(self._content), self._pieces
        self._content, self._pieces = [], []
        return content, pieces

    def _read(self) -> Reading[None]:
        """Whatever has been taken from the reader is held, until it is sent as content or dropped as a call's frame."""
        reader = self._reader
        at_start, after_call = True, False
        while not self.done:
            yield from reader.take_all(SPACE)
            if not (following := (yield from reader.peek())):
                self._content.append("" if after_call else reader.taken())
                return
            count = self.count
            if (yield from reader.accept(self._format.opener)) or (
                at_start and following == "{" and self._format.name == "llama3"
            ):
                yield from self._read_calls()
            else:
                reader.take()
                reader.take_arrived(WORDS)
            at_start, after_call = False, self.count > count
            if held := reader.taken():
                self._content.append("" if after_call and SEPARATORS.fullmatch(held) else held)

    def _read_calls(self) -> Reading[None]:
        reader, kind = self._reader, self._format.name
        yield from reader.take_all(SPACE)
        if kind == "mistral" and not (yield from reader.accept("[")):
            yield from self._read_bare_call()
            return
        yield from reader.take_all(SPACE)
        called = False
        while (yield from self._read_call()):
            called = True
            reader.taken()
            if not self._parallel:
                self.done = True
                return
            yield from reader.take_all(SEPARATORS)
        closer = "]" if kind == "mistral" else self._format.closer
        if called and closer and (yield from reader.sees(closer, or_cut_short=True)):
            self._content.append(reader.taken().strip(" \t\r\n,;"))
            reader.take(len(closer))
            reader.taken()

    def _read_bare_call(self) -> Reading[None]:
        reader = self._reader
        name = (yield from reader.take_all(BARE_WORD)).strip()
        if (yield from reader.accept(ID_MARKER)):
            yield from reader.take_all(BARE_WORD)
        yield from reader.accept(ARGUMENTS_MARKER)
        yield from reader.take_all(SPACE)
        if name in self._names and (yield from reader.sees("{")):
            self._begin(name)
            yield from self._read_object(self._send_arguments)
            reader.taken()
            self.done = not self._parallel

    def _read_call(self) -> Reading[bool]:
        """Reads one JSON object, with its keys in any order. True if it was a call."""
        reader, count = self._reader, self.count
        name, early = None, None  # `early` is arguments that could not be sent as they came
        if not (yield from reader.accept("{")):
            return False
        while (key := (yield from self._read_key())) is not None:
            if key in ARGUMENT_KEYS and self.count == count and (yield from reader.sees("{")):
                pieces: list[str] = []
                if name:
                    self._begin(name)
                yield from self._read_object(self._send_arguments if name else pieces.append)
                early = "".join(pieces)
            elif key not in ("name", *ARGUMENT_KEYS, *IGNORED_KEYS) or (value := (yield from self._string())) is None:
                break
            elif key in ARGUMENT_KEYS:
                early = value
            elif key == "name" and value not in self._names:
                break
            elif key == "name":
                name = value
        closed = key is None and (yield from reader.accept("}"))
        if closed and name and self.count == count:
            self._begin(name)
            self._send_arguments(early or "{}")
        return self.count > count

    def _read_key(self) -> Reading[str | None]:
        """None if no key follows, and "" for one that is malformed."""
        reader = self._reader
        yield from reader.take_all(SEPARATORS)
        if not (yield from reader.sees('"')):
            return None
        key = yield from self._string()
        yield from reader.take_all(SPACE)
        if not (key and (yield from reader.accept(":"))):
            return ""
        yield from reader.take_all(SPACE)
        return key

    def _string(self) -> Reading[str | None]:
        if not (yield from self._reader.sees('"')):
            return None
        pieces: list[str] = []
        yield from self._read_string(pieces.append)
        try:
            return msgspec.json.decode("".join(pieces), type=str)
        except msgspec.DecodeError:
            return None

    def _read_string(self, send: Callable[[str], None]) -> Reading[None]:
        reader = self._reader
        send(reader.take())
        while following := (yield from reader.peek()):
            send(reader.take_arrived(IN_STRING) or reader.take())
            if following == '"':
                return
            if following == "\\" and (yield from reader.peek()):
                send(reader.take())

    def _read_object(self, send: Callable[[str], None]) -> Reading[None]:
        """To its closing brace, or to a marker if the model has forgotten that."""
        reader, depth = self._reader, 0
        while following := (yield from reader.peek()):
            if following == '"':
                yield from self._read_string(send)
                continue
            if (yield from reader.sees(self._format.closer or self._format.opener)):
                return
            send(reader.take_arrived(OUTSIDE_STRINGS) or reader.take())
            depth += (following == "{") - (following == "}")
            if not depth:
                return

    def _begin(self, name: str) -> None:
        self._pieces.append(CallPiece(self.count, name))
        self.count += 1

    def _send_arguments(self, text: str) -> None:
        if not self._pieces:
            self._pieces.append(CallPiece(self.count - 1))
        self._pieces[-1].arguments.append(text)
