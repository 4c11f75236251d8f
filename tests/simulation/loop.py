"""Runs coroutines in a world's own time."""

import asyncio
from contextlib import contextmanager


class WorldLoop(asyncio.AbstractEventLoop):
    def __init__(self, world):
        self._world = world
        # Asyncio would only log these.
        self.errors = []
        self._coroutines = []

    @contextmanager
    def running(self):
        asyncio.events._set_running_loop(self)
        try:
            yield
        finally:
            asyncio.events._set_running_loop(None)

    def close(self):
        """A run that fails leaves some unfinished, and their clean-up needs the loop."""
        for coroutine in self._coroutines:
            coroutine.close()

    def time(self):
        return self._world.now

    def call_soon(self, callback, *arguments, context=None):
        return self.call_later(0, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        return self.call_later(max(0, when - self.time()), callback, *arguments, context=context)

    def call_later(self, delay, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        self._world.later(delay, lambda: handle.cancelled() or handle._run())
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        self._coroutines.append(coroutine)
        return asyncio.Task(coroutine, loop=self, **options)

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        self.errors.append(context)
