"""Drives a runner with hand-built plans, in the engine's overlapped order."""

import random
from array import array
from dataclasses import dataclass, field

import torch

from baton.cluster.settings import Settings
from baton.engine.core.plan import Plan, Span
from baton.engine.core.sequence import Sequence
from baton.engine.loading import load_runner
from baton.proto.node_pb2 import Job, Sampling

SMALL = {"device": "cpu", "threads": 1, "kv_tokens": 2048, "max_running_requests": 8, "chunked_prefill_size": 256}


def poisoned_pool(shape, dtype, device):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def load(folder, progress=lambda text: None, allocate_pool=poisoned_pool, **settings):
    return load_runner(Settings(model=str(folder), **(SMALL | settings)), allocate_pool, progress)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(512) for _ in range(length)] for length in lengths]


@dataclass
class Reply:
    sequence: Sequence
    length: int
    samples: list = field(default_factory=list)

    @property
    def tokens(self):
        return [sample.token for sample in self.samples]


def generate(loaded, prompts, new_tokens, chunk=256, seed=0, adapters=None):
    """Greedy replies. A step gives each prompt at most `chunk` tokens; pages and the order of rows are shuffled."""
    rng = random.Random(seed)
    page_size = loaded.pool.shape[4]
    free = rng.sample(range(loaded.pool.shape[1]), loaded.pool.shape[1])
    replies = {}
    for prompt, adapter in zip(prompts, adapters or [""] * len(prompts), strict=True):
        job = Job(tokens=prompt, prompt_length=len(prompt), sampling=Sampling(logprobs=True, top_logprobs=20))
        job.adapter = adapter
        sequence, length = Sequence(job, now=0), len(prompt) + new_tokens
        sequence.pages.extend(free.pop() for _ in range(-(-length // page_size)))
        replies[sequence] = Reply(sequence, length)
    previous, wait = Plan(), list
    while True:
        plan = _next_plan(rng.sample(list(replies.values()), len(replies)), previous, chunk)
        if plan.spans:
            loaded.runner.forward(plan)
        for span, sample in zip(previous.sampling, wait(), strict=True):
            span.sequence.tokens.append(sample.token)
            replies[span.sequence].samples.append(sample)
        if not plan.spans:
            return list(replies.values())
        previous, wait = plan, loaded.runner.sample(plan)


def _next_plan(replies, previous, chunk):
    pending_rows = {span.sequence: row for row, span in enumerate(previous.sampling)}
    plan = Plan()
    for reply in replies:
        sequence, start = reply.sequence, reply.sequence.computed
        if start == reply.length - 1:
            continue
        pending = sequence in pending_rows
        ids = array("i", [~pending_rows[sequence]]) if pending else sequence.tokens[start : start + chunk]
        sequence.computed += len(ids)
        span = Span(sequence, start, sequence.computed, sequence.pages, sequence.computed >= sequence.prompt_length)
        plan.spans.append(span)
        plan.token_ids += ids
        plan.adapted |= bool(sequence.adapter)
        if span.samples:
            plan.sampling.append(span)
    return plan


def assert_matches(reference, replies, tolerance=1e-4, greedy=True):
    """Compares each sampled row's top logprobs with a Transformers model's, given the same history."""
    for reply in replies:
        with torch.inference_mode():
            logits = reference(torch.tensor([list(reply.sequence.tokens[:-1])])).logits[0]
        expected = logits[reply.sequence.prompt_length - 1 :].float().log_softmax(-1)
        top_tokens = torch.tensor([sample.top_tokens for sample in reply.samples])
        top_logprobs = torch.tensor([sample.top_logprobs for sample in reply.samples])
        torch.testing.assert_close(top_logprobs, expected.gather(1, top_tokens), atol=tolerance, rtol=0)
        torch.testing.assert_close(top_logprobs, expected.topk(20).values, atol=tolerance, rtol=0)
        if greedy:
            assert reply.tokens == expected.argmax(-1).tolist()
