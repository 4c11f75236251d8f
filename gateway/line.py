"""Calls both ways between a gateway's parent process and one of its workers, as lines of JSON on a socket pair."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

Handlers = Mapping[str, Callable[[Any], Awaitable[Any]]]


class Line:
    """A message is [number, name, argument], and its answer [number, "", result]."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._numbers = count()
        self._answers: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def on(cls, end: socket.socket) -> "Line":
        return cls(*await asyncio.open_unix_connection(sock=end))

    def call(self, name: str, argument: Any = None) -> "asyncio.Future[Any]":
        """The result is None if the other end goes away."""
        answer = asyncio.get_running_loop().create_future()
        if self._writer.is_closing():
            answer.set_result(None)
        else:
            self._answers[number := next(self._numbers)] = answer
            self._send(number, name, argument)
        return answer

    async def serve(self, handlers: Handlers) -> None:
        """Until the other end has gone."""

        async def answer(number: int, name: str, argument: Any) -> None:
            self._send(number, "", await handlers[name](argument))

        async with asyncio.TaskGroup() as tasks:
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                while True:
                    number, name, value = msgspec.json.decode(await self._reader.readuntil())
                    if name:
                        tasks.create_task(answer(number, name, value))
                    else:
                        self._settle(number, value)
            self._writer.close()
            for number in list(self._answers):
                self._settle(number, None)

    def _settle(self, number: int, result: Any) -> None:
        if not (answer := self._answers.pop(number)).cancelled():
            answer.set_result(result)

    def _send(self, *message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(msgspec.json.encode(message) + b"\n")
