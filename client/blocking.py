"""An event loop on a thread of its own, for the clients that block."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from baton.client.routers import closed_error

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_report_unless_spurious)
        # Held to hand the loop some work, so that none arrives after `close`, to wait for ever.
        self._lock = threading.RLock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="baton-client", daemon=True)
        self._thread.start()

    def close(self, last: Callable[[], Coroutine[Any, Any, None]]) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(last(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def start(self, call: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Does not wait, and does nothing once closed."""
        with self._lock:
            if not self._closed:
                asyncio.run_coroutine_threadsafe(call(), self._loop)

    def wait(self, call: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await call()

        with self._lock:
            if self._closed:
                raise closed_error()
            future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise closed_error() from None
        finally:
            future.cancel()  # so that Ctrl-C ends the request

    def _run(self) -> None:
        # On its way out, a Runner cancels the tasks that are left and closes their generators.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()


def _report_unless_spurious(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # gRPC wakes every loop in the process through one socket, and those that come second find it empty.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
