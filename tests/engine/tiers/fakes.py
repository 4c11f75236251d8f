"""Both of the tiers' movers over a `FakeRunner`'s memory. Work runs only when the test says so."""

from collections import deque
from concurrent.futures import Future

from baton.engine.tiers.store import Miss


class FakeMover:
    """`store` is a dictionary that nodes may share. `fault()` gives the cause of a store's next failure, or ""."""

    batch_pages, readers = 2, 2

    def __init__(self, runner, store, fault=lambda: ""):
        self.store = store
        self.fault = fault
        self.slots = {}
        self.page_s = 0.0
        self.lanes = {name: deque() for name in ("down", "up", "write", "read")}
        self._memory = runner.memory

    def run(self, lane):
        """The lane's next piece of work. False if it has none."""
        if not self.lanes[lane]:
            return False
        self.lanes[lane].popleft()()
        return True

    def copy_down(self, pages, slots):
        def copy():
            for page, slot in zip(pages, slots, strict=True):
                self.slots[slot] = [list(layer[page]) for layer in self._memory]

        return self._later("down", copy)

    def copy_up(self, slots, pages):
        return self._later("up", lambda: self._land([self.slots[slot] for slot in slots], pages))

    @property
    def held_pages(self):
        return len(self.store)

    def write(self, pages):
        def write(key, slot):
            if not (outcome := "present" if key in self.store else self.fault()):
                self.store[key] = self.slots[slot]
            return outcome

        return self._later("write", lambda: [write(use.key, slot) for use, slot in pages])

    def touch(self, uses):
        return self._later("write", lambda: [use for use in uses if use.key not in self.store])

    def clear(self):
        return self._later("write", self.store.clear)

    def read(self, read):
        self._later("read", lambda: self._stage(read))

    def _stage(self, read):
        if not (batch := read.take()):
            return
        staged = []
        for index in batch:
            try:
                staged.append(self.slots[read.slots[index]] if index in read.slots else self._load(read.keys[index]))
            except Miss as miss:
                read.miss(index, miss.cause)
                break
            read.arrive()

        def land():
            with read.landing(batch[: len(staged)]) as allowed:
                if allowed:
                    self._land(staged, read.pages[batch.start :][: len(staged)])
                    read.duration_s = read.arrived * self.page_s
            read.finish()

        self.read(read)
        self._later("read", land)

    def _load(self, key):
        if cause := self.fault() if key in self.store else "absent":
            raise Miss(cause)
        return self.store[key]

    def _land(self, contents, pages):
        for content, page in zip(contents, pages, strict=True):
            for layer, values in zip(self._memory, content, strict=True):
                layer[page] = list(values)
        return len(pages) * self.page_s

    def _later(self, lane, work):
        future = Future()
        self.lanes[lane].append(lambda: future.set_running_or_notify_cancel() and future.set_result(work()))
        return future
