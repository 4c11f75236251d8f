"""A real scheduler, runner and encoder, stepped as a node steps them."""

import itertools
import threading
import time
from dataclasses import dataclass, field

import torch

from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.engine import Engine
from baton.proto.node_pb2 import Job, Sampling


@dataclass
class Reply:
    prompt: object
    sequence: Sequence
    samples: list = field(default_factory=list)
    error: str = ""

    @property
    def tokens(self):
        return [sample.token for sample in self.samples]

    def errors(self, reference):
        """Of the top logprobs. Each row's first compares the two best tokens, which may differ."""
        assert not self.error and len(self.sequence.tokens) == self.sequence.max_length
        expected = self.prompt.logprobs(reference, self.tokens)[len(self.prompt.tokens) - 1 :]
        top_tokens = torch.tensor([sample.top_tokens for sample in self.samples])
        top_logprobs = torch.tensor([sample.top_logprobs for sample in self.samples])
        return torch.cat(
            [top_logprobs[:, :1] - expected.amax(1, True), top_logprobs - expected.gather(1, top_tokens)], 1
        )

    def assert_matches(self, reference, tolerance=2e-4):
        assert self.errors(reference).abs().max() < tolerance
        assert self.tokens == [sample.top_tokens[0] for sample in self.samples]


class MediaEngine:
    """It starts with empty caches. `encoded` has the index of each run that the encoder was given."""

    def __init__(self, loaded, chunk=256, pages=None, max_running=8):
        pool = PagePool(pages or loaded.pool.shape[1], loaded.pool.shape[4])
        self.scheduler = Scheduler(pool, chunk, max_running, slots=loaded.adapters and loaded.adapters.slots)
        self.engine = Engine(self.scheduler, loaded.runner)
        self.woken, self.may_encode = threading.Event(), threading.Event()
        self.may_encode.set()
        self.encoders = loaded.open_encoders(self.woken.set)
        self.encoded, self.plans, self._replies, self._attempts = [], [], {}, itertools.count(1)
        encode_run = getattr(self.encoders, "_encode_run", None)  # a text model has none

        def watched(inputs, run, tokens):
            assert self.may_encode.wait(60)
            self.encoded.append(run)
            return encode_run(inputs, run, tokens)

        self.encoders._encode_run = watched

    def submit(self, prompt, new_tokens, **fields):
        length, attempt = len(prompt.tokens), next(self._attempts)
        job = Job(attempt=attempt, tokens=prompt.tokens, prompt_length=length, max_length=length + new_tokens, **fields)
        job.media.extend(prompt.media)
        job.sampling.CopyFrom(Sampling(logprobs=True, top_logprobs=10))
        sequence = Sequence(job, now=0)
        sequence.media = self.encoders.new(sequence) if sequence.has_media else None
        self.scheduler.submit(sequence)
        self._replies[attempt] = Reply(prompt, sequence)
        return self._replies[attempt]

    def step(self):
        self.woken.clear()
        self.plans.append(plan := self.engine.launch(now=0))
        for sequence, sampled in self.engine.collect(plan).tokens:
            self._replies[sequence.attempt].samples += [*sampled.accepted, sampled]
        while self.encoders.busy and self.may_encode.is_set():  # so that a test's batches are the same each time
            time.sleep(0.001)
        for sequence, why in self.encoders.take_failed():
            self._replies[sequence.attempt].error = why
            self.scheduler.end(sequence.attempt)

    def finish(self):
        """Like a node, it sleeps whenever the engine is not busy."""
        self.step()
        while self.scheduler.sequences or self.engine.busy:
            assert self.engine.busy or self.woken.wait(60)
            self.step()

    def generate(self, prompts, new_tokens, **fields):
        replies = [self.submit(prompt, new_tokens, **fields) for prompt in prompts]
        self.finish()
        return replies
