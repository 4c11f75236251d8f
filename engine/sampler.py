"""Turns a step's logits into tokens, without making the host wait for the device.

A token depends on its row of logits, the request's parameters and the history, and on nothing that an earlier step
left behind. What is kept here for a sequence is a cache, and goes when the sequence does.
"""

import math
from array import array
from collections import Counter
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.core.plan import Sampled, Span
from baton.engine.core.sequence import Sequence
from baton.engine.processors import Processor
from baton.engine.steering import SteeredStep, Steering
from baton.kernels.sampling import (
    ENTROPY_COLUMN,
    LISTED_COLUMN,
    MAX_TOP_LOGPROBS,
    NO_EXTRAS,
    ROW,
    TOP_COLUMN,
    Logprobs,
    sample,
    score,
)
from baton.proto.node_pb2 import Job, Sampling

# A temperature beyond these draws as they do, and within them the arithmetic is safe in float32.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-30, 1e20
# Likewise: the best token alone fills a nucleus this small.
MIN_TOP_P = 1e-30


class SampledStep:
    """A step's results on their way to the host. `tokens` stays on the device, for the next step to read."""

    def __init__(
        self,
        tokens: Tensor,
        logprobs: Logprobs | None,
        rows: NDArray[np.void],
        steered: SteeredStep | None = None,
        urgent: bool = False,
    ) -> None:
        """No step is queued behind an `urgent` one, so the host spins for it rather than sleep."""
        self.tokens = tokens
        self._rows = rows
        self._steered = steered
        if steered:
            steered.check(tokens)
        # Each copy lands in pinned memory of its own, so a later step cannot overwrite it.
        self._host_tokens = tokens.to("cpu", non_blocking=True)
        self._host_logprobs = [part.to("cpu", non_blocking=True) for part in logprobs or ()]
        self._copied = None
        if tokens.is_cuda:
            self._copied = torch.cuda.Event(blocking=not urgent)
            self._copied.record(torch.cuda.current_stream(tokens.device))

    def wait(self) -> list[Sampled]:
        """Blocks until all that was queued up to the sampling has run."""
        if self._copied is not None:
            self._copied.synchronize()
        tokens = self._host_tokens.tolist()
        samples = self._with_logprobs(tokens) if self._host_logprobs else [Sampled(token) for token in tokens]
        for row, error in self._steered.all_errors().items() if self._steered else ():
            samples[row] = Sampled(tokens[row], error=error)
        return samples

    def _with_logprobs(self, tokens: list[int]) -> list[Sampled]:
        values, top_tokens = (part.numpy() for part in self._host_logprobs)
        asked = self._rows[["logprobs", "top_logprobs", "entropy", "listed_start", "listed_end"]].tolist()
        columns = zip(tokens, values[:, :LISTED_COLUMN].tolist(), top_tokens.tolist(), asked, strict=True)
        return [
            Sampled(
                token,
                value[0],
                tuple(top[:count]),
                tuple(value[TOP_COLUMN : TOP_COLUMN + count]),
                tuple(values[row, LISTED_COLUMN:][: end - start].tolist()) if start < end else (),
                value[ENTROPY_COLUMN] if entropy else 0.0,
            )
            if wanted
            else Sampled(token)
            for row, (token, value, top, (wanted, count, entropy, start, end)) in enumerate(columns)
        ]


class SeenTokens:
    """The distinct tokens that a sequence's penalties apply to, each with the number of times it was output."""

    def __init__(self, sequence: Sequence) -> None:
        # Only the repetition penalty looks at the prompt, and one of embeddings has no tokens but placeholders.
        repetition = sequence.sampling.repetition_penalty not in (0, 1) and not sequence.input_embeds
        prompt = dict.fromkeys(sequence.tokens[: sequence.prompt_length] if repetition else ())
        self._count_index = {token: 2 * entry + 1 for entry, token in enumerate(prompt)}
        # Token, count, token, count.
        self._entries = array("i", [0]) * (2 * len(prompt))
        self._entries[::2] = array("i", prompt)
        self._end = sequence.prompt_length

    def up_to(self, tokens: "array[int]", end: int) -> "array[int]":
        """Reads only the tokens that are new since the last call."""
        assert self._end <= end <= len(tokens), "a history only grows, and is known up to the sampled position"
        for token in tokens[self._end : end]:
            if token not in self._count_index:
                self._count_index[token] = len(self._entries) + 1
                self._entries.extend((token, 0))
            self._entries[self._count_index[token]] += 1
        self._end = end
        return self._entries

    def with_drafts(self, drafts: list[int]) -> "array[int]":
        """As if these followed the tokens that it has read. It remembers nothing of them."""
        entries = self._entries[:]
        for token, count in Counter(drafts).items():
            if token in self._count_index:
                entries[self._count_index[token]] += count
            else:
                entries.extend((token, count))
        return entries


# A sequence's ROW record, and its penalties and steering if it has any.
Known = tuple[bytes, SeenTokens | None, Steering | None]


class Sampler:
    def __init__(self, vocab_size: int, device: torch.device | str) -> None:
        self.vocab_size = vocab_size
        self.device = torch.device(device)
        # Those that requests may name.
        self.processors: Mapping[str, Processor] = {}
        self._known: WeakKeyDictionary[Sequence, Known] = WeakKeyDictionary()

    def sample(self, logits: Tensor, spans: list[Span]) -> SampledStep:
        """Samples the token at each span's end from its row of `logits`, which later work may overwrite."""
        assert logits.shape == (len(spans), self.vocab_size)
        records, seen, seen_offsets = bytearray(), array("i"), [0]
        steered = []
        for span in spans:
            record, seen_tokens, steering = self._known.get(span.sequence) or self._learn(span.sequence)
            records += record
            if seen_tokens is not None:
                # A sequence whose last step failed is a token short, and its row is dropped.
                entries = seen_tokens.up_to(span.sequence.tokens, min(span.end, len(span.sequence.tokens)))
                seen += seen_tokens.with_drafts(drafts) if (drafts := span.drafts) else entries
            if steering is not None:
                steered.append((len(seen_offsets) - 1, span, steering))
            seen_offsets.append(len(seen) // 2)
        rows = np.frombuffer(records, ROW)
        rows["position"] = [span.end for span in spans]
        if seen:
            rows["seen_start"], rows["seen_end"] = seen_offsets[:-1], seen_offsets[1:]
        step = SteeredStep(steered, rows, logits, self.processors) if steered else None
        pairs = np.frombuffer(seen, np.int32).reshape(-1, 2)
        picked = sample(logits, rows, pairs, step.extras if step else NO_EXTRAS)
        return SampledStep(*picked, rows, step, urgent=bool(spans and spans[-1].sequence.drafts))

    def guess(self, logits: Tensor, spans: list[Span]) -> Tensor:
        """A drafter's tokens, on the device. They get the noise that `sample` will use, so they often equal its."""
        records = ((self._known.get(span.sequence) or self._learn(span.sequence))[0] for span in spans)
        rows = np.frombuffer(bytearray().join(records), ROW)
        rows["position"], rows["logprobs"] = [span.end for span in spans], 0
        return sample(logits, rows, np.empty((0, 2), np.int32))[0]

    def score(self, logits: Tensor, targets: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each row: its target's logprob, the top tokens, their logprobs and the listed tokens' logprobs."""
        rows = np.zeros(len(logits), ROW)
        rows["logprobs"], rows["listed_end"] = 1, len(sampling.listed_tokens)
        rows["logprob_scale"] = _inverse(sampling.logprob_temperature)
        rows["top_logprobs"] = top = min(sampling.top_logprobs, MAX_TOP_LOGPROBS, self.vocab_size)
        values, top_tokens = score(logits, rows, targets, np.array(sampling.listed_tokens, np.int32))
        return values[:, 0], top_tokens[:, :top], values[:, TOP_COLUMN : TOP_COLUMN + top], values[:, LISTED_COLUMN:]

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compiles every kernel. Parameters and batch sizes make no variants, so one row that asks for all will do."""
        sampling = Sampling(temperature=1, top_p=0.5, repetition_penalty=2, logprobs=True)
        sequence = Sequence(Job(tokens=[0], prompt_length=1, sampling=sampling), now=0)
        logits = torch.zeros((1, self.vocab_size), dtype=dtype, device=self.device)
        self.sample(logits, [Span(sequence, 0, 1, sequence.pages, samples=True)]).wait()

    def _learn(self, sequence: Sequence) -> Known:
        sampling = sequence.sampling
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty not in (0, 1)
        seen_tokens = SeenTokens(sequence) if penalised else None
        known = self._known[sequence] = _record(sampling, self.vocab_size), seen_tokens, Steering.of(sequence)
        return known


def _record(sampling: Sampling, vocab_size: int) -> bytes:
    """The fields of a ROW that hold for a whole request."""
    greedy = sampling.temperature == 0 or sampling.top_p == 0 or sampling.top_k == 1
    row = np.zeros((), ROW)
    row["seed"] = sampling.seed
    row["inverse_temperature"] = 0 if greedy else _inverse(sampling.temperature)
    row["top_k"] = sampling.top_k if sampling.top_k < vocab_size else 0
    row["top_p"] = max(sampling.top_p, MIN_TOP_P)
    row["log_min_p"] = math.log(min(sampling.min_p, 1)) if sampling.min_p else -math.inf
    row["repetition_penalty"] = sampling.repetition_penalty or 1  # 0 is an unset field
    row["presence_penalty"] = sampling.presence_penalty
    row["frequency_penalty"] = sampling.frequency_penalty
    row["logprobs"] = sampling.logprobs or sampling.entropy
    row["logprob_scale"] = _inverse(sampling.logprob_temperature)
    row["entropy"] = sampling.entropy
    row["top_logprobs"] = min(sampling.top_logprobs, MAX_TOP_LOGPROBS, vocab_size)
    return row.tobytes()


def _inverse(temperature: float) -> float:
    """0 stays 0."""
    return temperature and 1 / min(max(temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)
