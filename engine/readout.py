"""What requests ask of a step's hidden states besides a token: prompt logprobs, the states themselves, or a pooling."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from baton.engine.core.plan import Plan, Sampled, Span
from baton.engine.core.sequence import Sequence
from baton.engine.sampler import Sampler
from baton.proto.node_pb2 import POOLING_FIRST, POOLING_LAST, POOLING_MEAN, PromptOutput

# A prompt's logits exist for this many rows at a time.
BLOCK_ROWS = 128
# A mean adds whole multiples of this fraction, so that its sum does not depend on where chunks end.
MEAN_UNIT = 2.0**-24

Finish = Callable[[list[Sampled]], list[Sampled]]


@dataclass
class _Gathered:
    """One prompt's results so far, on the device."""

    scores: list[tuple[Tensor, ...]] = field(default_factory=list)
    hidden: list[Tensor] = field(default_factory=list)
    pooled: Tensor | None = None


class Readouts:
    def __init__(self, head: Callable[[Tensor], Tensor], sampler: Sampler) -> None:
        self._head = head
        self._sampler = sampler
        self._gathered: WeakKeyDictionary[Sequence, _Gathered] = WeakKeyDictionary()

    def read_prompts(self, plan: Plan, hidden: Tensor) -> None:
        """`hidden` has every row of the step."""
        for first_row, span in plan.readings:
            sequence = span.sequence
            if span.start <= sequence.first_read:  # also after a retraction, which computes all of it again
                self._gathered[sequence] = _Gathered()
            for start in range(max(span.start, sequence.first_read), span.end, BLOCK_ROWS):
                rows = hidden[first_row + start - span.start : first_row + span.end - span.start][:BLOCK_ROWS]
                self._read(sequence, start, rows)

    def send(self, plan: Plan, hidden: Tensor) -> Finish:
        """Starts the copies to the host. `hidden` has the rows that sample. Call the result once the step has run."""
        states = torch.empty(0)
        if plan.hidden_rows:
            states = _to_host(hidden.index_select(0, indices(plan.hidden_rows, hidden)).float())
        prompts = {span.sequence: self._send_prompt(span) for _, span in plan.readings if span.samples}

        def finish(samples: list[Sampled]) -> list[Sampled]:
            for row, state in zip(plan.hidden_rows, states.numpy(), strict=True):
                samples[row] = samples[row]._replace(hidden_state=state.tobytes())
            for row, span in enumerate(plan.sampling if prompts else ()):
                if span.sequence in prompts:
                    samples[row] = samples[row]._replace(prompt=_prompt_output(prompts[span.sequence]))
            return samples

        return finish

    def _read(self, sequence: Sequence, start: int, rows: Tensor) -> None:
        asked, gathered = sequence.job.readout, self._gathered[sequence]
        # A row predicts the token after its own.
        first, end = max(start + 1, asked.logprobs_from), min(start + 1 + len(rows), sequence.prompt_length)
        if asked.logprobs_from and first < end:
            targets = indices(sequence.tokens[first:end], rows)
            logits = self._head(rows[first - 1 - start : end - 1 - start])
            gathered.scores.append(self._sampler.score(logits, targets, sequence.sampling))
        if asked.hidden_states:
            gathered.hidden.append(rows.to(torch.float32, copy=True))
        if asked.pooling == POOLING_MEAN:
            units = rows.float().div(MEAN_UNIT).round_().long().sum(0)
            gathered.pooled = units if gathered.pooled is None else gathered.pooled + units
        elif asked.pooling == POOLING_LAST or (asked.pooling == POOLING_FIRST and start == 0):
            gathered.pooled = rows[-1 if asked.pooling == POOLING_LAST else 0].to(torch.float32, copy=True)

    def _send_prompt(self, span: Span) -> dict[str, Tensor]:
        """By the fields of a PromptOutput."""
        gathered = self._gathered.pop(span.sequence)
        columns = zip(
            ("logprobs", "top_tokens", "top_logprobs", "listed"), zip(*gathered.scores, strict=True), strict=False
        )
        parts = {name: torch.cat(blocks) for name, blocks in columns}
        if gathered.hidden:
            parts["hidden_states"] = torch.cat(gathered.hidden)
        if (pooled := gathered.pooled) is not None:
            parts["pooled"] = pooled if pooled.is_floating_point() else pooled.double() * (MEAN_UNIT / span.end)
        return {name: _to_host(part) for name, part in parts.items()}


def indices(values: Collection[int], beside: Tensor) -> Tensor:
    """Through pinned memory, or the host would wait for the step."""
    return torch.tensor(values, dtype=torch.int32, pin_memory=beside.is_cuda).to(beside.device, non_blocking=True)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)


def _prompt_output(parts: dict[str, Tensor]) -> PromptOutput:
    output = PromptOutput()
    for name, part in parts.items():
        if name == "hidden_states":
            output.hidden_states = part.numpy().tobytes()
        else:
            getattr(output, name).extend(part.flatten().tolist())
    return output
