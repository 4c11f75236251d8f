"""Slow work, done off the step loop, whose outcomes are taken on it."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from baton.node.served_model import ChangeError

T = TypeVar("T")
# Runs a function on a thread of its own, and then wakes the step loop.
Start = Callable[[Callable[[], None]], None]

log = logging.getLogger(__name__)


class Background:
    def __init__(self, start: Start) -> None:
        self.running = 0
        self._start = start
        self._outcomes: deque[Callable[[], None]] = deque()

    def run(self, work: Callable[[], T], then: Callable[[T | ChangeError], None] = lambda _: None) -> None:
        def attempt() -> None:
            outcome: T | ChangeError
            try:
                outcome = work()
            except ChangeError as error:
                outcome = ChangeError(str(error), error.out_of_reach)  # whose traceback holds no tensor
            except Exception as error:  # nothing that is served has changed, so the node goes on
                log.exception("a step in changing the model failed")
                outcome = ChangeError(f"{type(error).__name__}: {error}")
            self._outcomes.append(partial(then, outcome))

        self.running += 1
        self._start(attempt)

    def collect(self) -> bool:
        """Calls `then` for all work that has ended. False if none has."""
        count = len(self._outcomes)
        for _ in range(count):
            self.running -= 1
            self._outcomes.popleft()()
        return count > 0
