"""A plan on its way from rank 0 to the others. It keeps all that a forward pass depends on, and nothing of sampling."""

from array import array
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import safetensors.torch
import torch

from baton.engine.core.plan import Plan, Span
from baton.engine.core.sequence import Sequence
from baton.proto.media_pb2 import Media
from baton.proto.node_pb2 import Job
from baton.proto.ranks_pb2 import RankStep

# Longer than any context, so that a stand-in asks for no readout.
ENDLESS_PROMPT = 2**30


class StepWriter:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._jobs: WeakKeyDictionary[Sequence, bytes] = WeakKeyDictionary()

    def write(self, plan: Plan) -> RankStep:
        spans, page_size = plan.spans, self._page_size
        return RankStep(
            spans=array("i", [value for span in spans for value in (span.start, span.end, span.samples)]).tobytes(),
            pages=b"".join([span.pages[: -(-span.end // page_size)] for span in spans]),
            token_ids=plan.token_ids.tobytes(),
            jobs={
                n: self._job_of(s.sequence) for n, s in enumerate(spans) if s.sequence.adapter or s.sequence.has_media
            },
            reads_prompts=bool(plan.readings),
            is_embedded=bool(plan.embedded),
        )

    def _job_of(self, sequence: Sequence) -> bytes:
        if (job := self._jobs.get(sequence)) is None:
            media = [Media(runs=item.runs, grid=item.grid) for item in sequence.job.media]
            job = self._jobs[sequence] = Job(adapter=sequence.adapter, media=media).SerializeToString()
        return job


def write_given(plan: Plan) -> bytes:
    given = {str(row): embeddings.clone() for row, embeddings in plan.encoded}  # safetensors takes no two views of one
    for row, (sequence, start, end, _, _) in plan.embedded:
        if sequence.input_embeds:
            values = np.frombuffer(sequence.input_embeds, "<f4").reshape(sequence.prompt_length, -1)
            given[str(row)] = torch.tensor(values[start:end])
    return safetensors.torch.save(given)


class StepReader:
    def __init__(self, page_size: int, max_running: int) -> None:
        self._page_size = page_size
        # The same stand-in from step to step, since the places of its media are worked out once for each sequence.
        self._stand_in = lru_cache(2 * max_running)(_stand_in)

    def read(self, step: RankStep) -> Plan:
        plan, pages, jobs = Plan(token_ids=array("i", step.token_ids)), array("i", step.pages), dict(step.jobs)
        first_page = 0
        for index, (start, end, samples) in enumerate(np.frombuffer(step.spans, np.int32).reshape(-1, 3).tolist()):
            table = pages[first_page : first_page - (-end // self._page_size)]
            plan.spans.append(Span(self._stand_in(jobs.get(index, b"")), start, end, table, bool(samples)))
            first_page += len(table)
        plan.sampling = [span for span in plan.spans if span.samples]
        plan.adapted = any(span.sequence.adapter for span in plan.spans)
        # These two choose the step's path, which must be the same on every rank.
        plan.readings = [(0, plan.spans[0])] if step.reads_prompts else []
        plan.embedded = [(0, plan.spans[0])] if step.is_embedded else []
        if step.given:
            plan.encoded = [(int(row), embeddings) for row, embeddings in safetensors.torch.load(step.given).items()]
        return plan


def _stand_in(data: bytes) -> Sequence:
    job = Job.FromString(data)
    job.prompt_length = ENDLESS_PROMPT
    return Sequence(job, now=0)
