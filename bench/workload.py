"""What is asked of the server: the lengths of requests, and what their prompts share."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, Literal

PromptFormat = Literal["ids", "text", "chat"]


@dataclass(frozen=True, slots=True)
class Request:
    input_len: int
    output_len: int
    # When it is due, in an open loop.
    at_s: float = 0.0
    # The prompt opens with these blocks, and equal ids give equal tokens. The rest is its own.
    block_ids: tuple[int, ...] = ()
    # A fraction if a trace's lengths were scaled.
    block_tokens: float = 0.0


@dataclass(frozen=True)
class Workload:
    model: str
    vocab_size: int
    # None if a trace gives the lengths.
    input_len: int | None
    output_len: int | None
    temperature: float
    seed: int
    prompt_format: PromptFormat = "ids"
    allow_eos: bool = False
    shared_prefix_len: int = 0
    shared_prefixes: int = 1
    trace_file: str | None = None
    length_scale: float = 1.0
    # What every reply must fit.
    json_schema: dict[str, Any] | None = None

    def requests(self) -> Iterator[Request]:
        """Without end. They take the shared prefixes in turn."""
        assert self.input_len and self.output_len
        for prefix in cycle(range(self.shared_prefixes)):
            yield Request(self.input_len, self.output_len, 0.0, (prefix,), self.shared_prefix_len)


def poisson(requests: Iterator[Request], rate_per_s: float, seed: int) -> Iterator[Request]:
    """One seed gives one pattern at every rate, so that rates differ by their load and not by their luck."""
    rng, at_s = random.Random(seed), 0.0
    for request in requests:
        yield replace(request, at_s=at_s)
        at_s += rng.expovariate(rate_per_s)
