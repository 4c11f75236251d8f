"""Tells the host how far a GPU has come inside a step, without holding up the step loop."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch


class StreamWatcher:
    def __init__(self, device: torch.device) -> None:
        self._thread = ThreadPoolExecutor(1, "baton-watcher", initializer=torch.cuda.set_device, initargs=(device,))
        self._calls: deque[Future[None]] = deque()

    def call_when_reached(self, callback: Callable[[int], None], argument: int) -> None:
        """Calls back from another thread, in order, once all that the current stream holds now has run."""
        while self._calls and self._calls[0].done():
            self._calls.popleft().result()  # so that an earlier callback's error is not lost
        event = torch.cuda.Event(blocking=True)  # or the wait would spin on a core
        event.record()

        def call() -> None:
            event.synchronize()
            callback(argument)

        self._calls.append(self._thread.submit(call))
