"""Requests that a caller sent as one. None runs until all can, and then all start in one turn of the event loop.

So they get the same weights, and their jobs share a frame to each node.
"""

import asyncio
from collections.abc import Callable

from baton.cluster.errors import RequestError
from baton.router.open_request import OpenRequest

# Of its requests, and of their choices in all.
MAX_BATCH_SIZE = 4096
# A batch's requests hold places in the queue, so they wait only this long for the next one.
ARRIVAL_TIMEOUT_S = 30.0


class Batch:
    """`on_complete` is called once it expects no more requests."""

    def __init__(self, size: int, on_complete: Callable[[], object]) -> None:
        # The choices of the requests that have arrived.
        self.choices = 0
        self.size = self._expected = size
        self._on_complete = on_complete
        self._preparing: dict[OpenRequest, None] = {}
        self._ready: dict[OpenRequest, Callable[[], None]] = {}
        self._refusal: RequestError | None = None
        self._has_started = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, request: OpenRequest) -> None:
        """Raises if the batch is refused."""
        self._preparing[request] = None
        self._expected -= 1
        self.choices += len(request.indices)
        if self._timer:
            self._timer.cancel()
        if self._expected > 0:
            self._timer = asyncio.get_running_loop().call_later(ARRIVAL_TIMEOUT_S, self._give_up)
        else:
            self._on_complete()
        if self._refusal:
            raise self._refusal
        if not 0 < self.size <= MAX_BATCH_SIZE or self.choices > MAX_BATCH_SIZE:
            raise RequestError(f"a batch must ask for 1 to {MAX_BATCH_SIZE} replies in all", "batch_size")

    def on_ready(self, request: OpenRequest, run: Callable[[], None]) -> None:
        del self._preparing[request]
        self._ready[request] = run
        self._run_if_whole()

    def on_end(self, request: OpenRequest) -> None:
        """Before the start, a failure refuses the others. An abort or a cancel ends only its own request."""
        if request not in self._preparing and request not in self._ready:
            return
        self._preparing.pop(request, None)
        self._ready.pop(request, None)
        if (error := request.error) is None:
            self._run_if_whole()
        elif not self._refusal:
            self._refuse(RequestError(f"its batch was refused: {error.message}", error.param, error.code))

    def _run_if_whole(self) -> None:
        if self._expected > 0 or self._preparing or self._refusal or self._has_started:
            return
        self._has_started = True  # starting one request may abort another, which leads back here
        # They stay listed meanwhile, so that one which no node can take still refuses the rest.
        for request, run in sorted(self._ready.items(), key=lambda each: each[0].arrived):
            if not request.ended:
                run()
        self._ready.clear()

    def _refuse(self, refusal: RequestError) -> None:
        self._refusal = refusal
        for request in [*self._preparing, *self._ready]:
            request.on_error(refusal)

    def _give_up(self) -> None:
        self._on_complete()
        message = f"only {self.size - self._expected} of the batch's {self.size} requests arrived"
        self._refuse(RequestError(message, "batch_size"))
