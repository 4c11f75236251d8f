"""The real scheduler and step loop, on a device whose steps take what a formula says."""

import random
from typing import NamedTuple

import pytest

from baton.engine.core.pacing import LEAST_CHUNK_TOKENS, Pacer
from baton.engine.core.page_pool import PagePool
from baton.engine.core.plan import Sampled
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence, Status
from baton.engine.engine import Engine
from baton.proto.node_pb2 import Job

CHUNK_TOKENS = 8192


class Step(NamedTuple):
    duration_s: float
    start: int
    tokens: int


class Node:
    """Its own runner and clock. As on a GPU, the first rows are free and a short chunk's attention is no quicker."""

    def __init__(self, target_s, streams=8, noise=0.02):
        self.scheduler = Scheduler(PagePool(4000, 256), CHUNK_TOKENS, 256, Pacer(target_s, row_multiple=64))
        self.engine = Engine(self.scheduler, self)
        self.rng, self.noise = random.Random(0), noise
        self.now, self.slowness, self.stall_s = 0.0, 1.0, 0.0
        self.chunks = []
        self._attempts = iter(range(1, 10**6))
        self.add_streams(streams, 20)

    def forward(self, plan):
        pass

    def sample(self, plan):
        return lambda: self._run(plan)

    def _run(self, plan):
        duration_s = 1.5e-3 + 21e-6 * max(200, -(-len(plan.token_ids) // 64) * 64)
        for span in plan.spans:
            tokens = span.end - span.start
            duration_s += 45e-9 * span.end if tokens == 1 else 1.1e-9 * max(tokens, 512) * (span.end - tokens / 2)
        duration_s *= self.slowness * self.rng.uniform(1 - self.noise, 1 + self.noise)
        self.now += duration_s + self.stall_s
        self.stall_s = 0.0
        self.chunks += [Step(duration_s, s.start, s.end - s.start) for s in plan.spans if s.end - s.start > 1]
        return [Sampled(0)] * len(plan.sampling)

    def step(self, count=1):
        for _ in range(count):
            self.engine.collect(self.engine.launch(self.now))

    def submit(self, length, new_tokens=1):
        attempt = next(self._attempts)
        job = Job(attempt=attempt, tokens=[attempt] * length, prompt_length=length, max_length=length + new_tokens)
        self.scheduler.submit(sequence := Sequence(job, self.now))
        return sequence

    def add_streams(self, count, length):
        streams = [self.submit(length, new_tokens=10**6) for _ in range(count)]
        while any(len(stream.tokens) == length for stream in streams):
            self.step()
        self.step(10)

    def prompts(self, *lengths):
        """Sends them at once, and returns their chunks."""
        self.chunks = []
        sequences = [self.submit(length) for length in lengths]
        while any(sequence.status is not Status.ENDED for sequence in sequences):
            self.step()
        return self.chunks


def assert_paced(chunks, target_s):
    """Under the target, and not by wasting it."""
    durations_s = sorted(chunk.duration_s for chunk in chunks)
    assert durations_s[-1] <= target_s
    assert durations_s[len(durations_s) // 2] > 0.75 * target_s


@pytest.mark.parametrize("target_s", [0.015, 0.02, 0.05])
def test_steps_fill_the_target_and_stay_under_it(target_s):
    node = Node(target_s)
    assert max(chunk.duration_s for chunk in node.prompts(8192)) < 1.25 * target_s  # with nothing known yet
    node.prompts(*[8192] * 3)
    assert_paced(node.prompts(8192, 100, 3000, 40, 40, 8192), target_s)


def test_chunks_shrink_as_their_position_grows():
    node = Node(0.03)
    node.prompts(30_000, 30_000)
    chunks = node.prompts(30_000)
    assert_paced(chunks, 0.03)
    assert chunks[0].tokens > 2 * chunks[-2].tokens


def test_chunks_shrink_as_the_streams_grow():
    node = Node(0.02)
    before = node.prompts(8192, 8192, 8192)[-2]
    node.add_streams(60, 2000)
    chunks = node.prompts(8192)
    assert_paced(chunks, 0.02)
    assert chunks[-2].tokens < before.tokens


def test_costs_survive_a_long_run_of_decode_steps_and_a_stall():
    node = Node(0.02)
    node.prompts(*[8192] * 4)
    node.step(1000)
    node.submit(2000)
    node.step(2)
    node.stall_s = 5.0
    assert_paced(node.prompts(8192), 0.02)


def test_a_device_that_slows_down_is_followed_within_a_few_steps():
    node = Node(0.03)
    node.prompts(*[8192] * 4)
    node.slowness = 1.5
    assert sum(chunk.duration_s > 0.03 for chunk in node.prompts(8192, 8192)) <= 4


def test_a_prompt_advances_under_a_target_that_cannot_be_met():
    chunks = Node(0.001).prompts(2000)
    assert all(LEAST_CHUNK_TOKENS <= chunk.tokens <= 64 for chunk in chunks[:-1])


def test_with_no_stream_to_protect_the_full_chunk_is_used():
    assert [chunk.tokens for chunk in Node(0.02, streams=0).prompts(20_000)] == [8192, 8192, 3616]


def test_a_generous_target_leads_up_to_the_full_chunk_and_no_further():
    assert max(chunk.tokens for chunk in Node(10.0).prompts(100_000)) == CHUNK_TOKENS
