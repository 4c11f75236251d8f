"""One request's answer, as a client receives it, and how it differs from another."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import aiohttp
import msgspec

from baton.bench.chaos.workload import Body

# Longer than the cluster itself waits for a node, so that its own error arrives first.
TIMEOUT = aiohttp.ClientTimeout(sock_connect=120, sock_read=120)


class Failed(Exception):
    """The request ended with no answer."""


class Refused(Failed):
    """With status 503 and a Retry-After."""


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    # For each token, its own and those of the likeliest.
    logprobs: list[tuple[float, dict[str, float]]] = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, reply: dict[str, Any]) -> None:
        """Takes a whole reply, or a stream's next chunk."""
        if "error" in reply:
            raise Failed(f"the stream ended with {reply['error']['message']!r}")
        [choice] = reply["choices"]
        self.tokens += choice["token_ids"]
        self.text += choice["text"]
        if rows := choice["logprobs"]:
            self.logprobs += zip(rows["token_logprobs"], rows["top_logprobs"], strict=True)
        self.finish_reason = choice["finish_reason"]

    def differences(self, expected: "Answer") -> list[str]:
        """The names of the fields that differ by so much as a bit, which `==` would miss in the sign of a zero."""
        names = (each.name for each in fields(self))
        return [name for name in names if repr(getattr(self, name)) != repr(getattr(expected, name))]


async def ask(session: aiohttp.ClientSession, url: str, body: Body, on_wait: Callable[[float], None]) -> Answer:
    """Never retries. `on_wait` is told how many seconds each chunk of a stream took, the first included."""
    answer, since = Answer(), time.monotonic()
    try:
        async with session.post(f"{url}/v1/completions", json=body, timeout=TIMEOUT) as response:
            if response.status != 200:
                kind = Refused if response.status == 503 and "Retry-After" in response.headers else Failed
                raise kind(f"status {response.status}: {await response.text()}")
            if not body["stream"]:
                answer.add(msgspec.json.decode(await response.read()))
            async for line in response.content:
                if line.startswith(b"data: {"):
                    answer.add(msgspec.json.decode(line.removeprefix(b"data: ")))
                    on_wait(time.monotonic() - since)
                    since = time.monotonic()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Failed(f"{type(error).__name__}: {error}") from error
    if answer.finish_reason is None:
        raise Failed("the reply ended with no finish reason")
    return answer
