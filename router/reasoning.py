"""Parts a reply into the reasoning that opens it and the answer."""

import re

from baton.router.text_reader import SPACE, Reading, TextReader

THINK_START, THINK_END = "<think>", "</think>"
NEWLINES = re.compile(r"\n*")
PLAIN = re.compile(r"[^<\n]*")
ANYTHING = re.compile(r".*", re.DOTALL)


class ReasoningParser:
    """The markers go to neither part, nor do the newlines beside them, unless `verbatim` keeps all in the first."""

    def __init__(self, is_open: bool, verbatim: bool) -> None:
        self.began = is_open
        self.answering = False
        self._verbatim = verbatim
        self._reader = TextReader()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._steps = self._read()

    def add(self, piece: str, last: bool = False) -> tuple[str, str]:
        """The new reasoning and the new answer."""
        self._reader.feed(piece, last)
        next(self._steps, None)
        parts = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return parts

    def _read(self) -> Reading[None]:
        reader = self._reader
        yield from reader.take_all(SPACE)
        # A model may write the marker even where its reasoning is taken for granted.
        if (yield from reader.accept(THINK_START)):
            self.began = True
            yield from reader.take_all(NEWLINES)
        if self.began:
            yield from self._read_reasoning()
        self.answering = True
        while True:
            reader.take_arrived(ANYTHING)
            self._answer.append(reader.taken())
            yield

    def _read_reasoning(self) -> Reading[None]:
        reader = self._reader
        self._drop()
        while True:
            yield from reader.take_all(NEWLINES)
            if (yield from reader.accept(THINK_END)) or not (yield from reader.peek()):
                break
            reader.take()
            reader.take_arrived(PLAIN)
            self._reasoning.append(reader.taken())
        self.answering = True
        yield from reader.take_all(NEWLINES)
        self._drop()

    def _drop(self) -> None:
        text = self._reader.taken()
        if self._verbatim:
            self._reasoning.append(text)
