"""Lets a parser be written as straight code over text that has not all arrived.

A parser is a generator, which yields whenever it needs more. So its result cannot depend on where the text was cut.
"""

import re
from collections.abc import Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]

SPACE = re.compile(r"[ \t\r\n]*")


class TextReader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._taken: list[str] = []

    def feed(self, piece: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + piece, 0, last

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str, or_cut_short: bool = False) -> Reading[bool]:
        """Waits only while what has arrived could still become `literal`."""
        while not self._text.startswith(literal, self._at):
            if not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            if self._ended:
                return or_cut_short
            yield
        return True

    def accept(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)):
            self.take(len(literal))
        return found

    def take(self, count: int = 1) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._taken.append(text)
        return text

    def take_arrived(self, run: re.Pattern[str]) -> str:
        """As much of a run of characters as is here now."""
        match = run.match(self._text, self._at)
        return self.take(match.end() - self._at) if match else ""

    def take_all(self, run: re.Pattern[str]) -> Reading[str]:
        pieces = []
        while (yield from self.peek()) and (piece := self.take_arrived(run)):
            pieces.append(piece)
        return "".join(pieces)

    def taken(self) -> str:
        """All that was taken since the last call."""
        text = "".join(self._taken)
        self._taken.clear()
        return text
