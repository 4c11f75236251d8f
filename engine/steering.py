"""What a step's requests ask of sampling beyond its plain parameters: biases, bans, grammars and processors."""

from array import array
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.core.plan import Span
from baton.engine.core.sequence import Sequence, Status
from baton.engine.grammar import GrammarGuide, compute_masks
from baton.engine.processors import Processor, ProcessorError, run_processor
from baton.kernels.sampling import BIAS, NO_EXTRAS, Extras


class Steering:
    """One sequence's, in the form that the kernels read."""

    def __init__(self, sequence: Sequence) -> None:
        sampling = sequence.sampling
        self.listed = np.array(sampling.listed_tokens if sampling.logprobs else (), np.int32)
        biases = dict(zip(sampling.bias_tokens, sampling.biases, strict=True))
        self._biases = np.array(list(biases.items()), BIAS).tobytes()
        # A grammar's mask holds these bans, since it may have to lift them.
        bans = dict.fromkeys(() if sequence.guide else sequence.stop_token_ids, -np.inf)
        self._early_biases = np.array(list((biases | bans).items()), BIAS).tobytes()
        self._min_length = sequence.prompt_length + sampling.min_new_tokens
        self.processor = sampling.processor
        self.guide = sequence.guide if isinstance(sequence.guide, GrammarGuide) else None

    @classmethod
    def of(cls, sequence: Sequence) -> "Steering | None":
        asked = sequence.sampling
        needed = sequence.guide or asked.processor or asked.bias_tokens or asked.min_new_tokens or asked.listed_tokens
        return cls(sequence) if needed else None

    def biases_at(self, position: int) -> bytes:
        return self._early_biases if position < self._min_length else self._biases


class SteeredStep:
    """Gathers a step's `Extras`, and points its ROW records at them."""

    def __init__(
        self,
        steered: list[tuple[int, Span, Steering]],
        rows: NDArray[np.void],
        logits: Tensor,
        processors: Mapping[str, Processor],
    ) -> None:
        # By row.
        self.errors: dict[int, str] = {}
        self._processed: dict[int, Tensor] = {}
        self._names: list[str] = []
        listed, biases, guided = [NO_EXTRAS.listed], bytearray(), []
        listed_count = 0
        latest: dict[Sequence, GrammarGuide] = {}
        for row, span, steering in steered:
            sequence = span.sequence
            drafts = span.drafts
            if sequence.status is Status.ENDED or len(sequence.tokens) + len(drafts) != span.end:
                continue  # the scheduler will drop this row
            history = sequence.tokens + array("i", drafts) if drafts else sequence.tokens
            if len(steering.listed):
                listed.append(steering.listed)
                rows["listed_start"][row] = listed_count
                rows["listed_end"][row] = listed_count = listed_count + len(steering.listed)
            if own := steering.biases_at(span.end):
                rows["bias_start"][row] = len(biases) // BIAS.itemsize
                biases += own
                rows["bias_end"][row] = len(biases) // BIAS.itemsize
            if steering.processor:
                self._process(row, sequence, history, logits[row], processors)
            if guide := steering.guide:
                # A draft's row comes after that of the token before it.
                guide = latest[sequence] = latest[sequence].branch(history) if drafts else guide
                if guide.error:
                    self.errors[row] = guide.error
                else:
                    guided.append((row, guide, history))
        if self._processed:
            rows["processed"][list(self._processed)] = 1
        masks = self._masks(guided, rows) if guided else NO_EXTRAS.masks
        self.extras = Extras(np.concatenate(listed), np.frombuffer(biases, BIAS), masks, self._processed)
        self._verdicts: Tensor | None = None

    def check(self, tokens: Tensor) -> None:
        """Starts to find out, on the device, what the processors did wrong."""
        if self._processed:
            scores = torch.stack(list(self._processed.values()))
            picked = scores.gather(1, torch.stack([tokens[row] for row in self._processed]).long()[:, None])[:, 0]
            self._verdicts = torch.stack([scores.isnan().any(1), picked.isneginf()], 1).to("cpu", non_blocking=True)

    def all_errors(self) -> dict[int, str]:
        """Once the step has run."""
        verdicts = [] if self._verdicts is None else self._verdicts.tolist()
        for row, name, (has_nan, banned) in zip(self._processed, self._names, verdicts, strict=True):
            if has_nan or banned:
                fault = "returned NaN" if has_nan else "left no token to pick"
                self.errors.setdefault(row, f"the logit processor {name!r} {fault}")
        return self.errors

    def _process(
        self, row: int, sequence: Sequence, history: "array[int]", logits: Tensor, processors: Mapping[str, Processor]
    ) -> None:
        name, params_json = sequence.sampling.processor, sequence.sampling.processor_params_json
        prompt, output = history[: sequence.prompt_length], history[sequence.prompt_length :]
        try:
            self._processed[row] = run_processor(processors, name, params_json, logits, prompt, output)
            self._names.append(name)
        except ProcessorError as error:
            self.errors[row] = str(error)

    def _masks(self, guided: list[tuple[int, GrammarGuide, "array[int]"]], rows: NDArray[np.void]) -> NDArray[np.int32]:
        masks = compute_masks([guide for _, guide, _ in guided], [history for _, _, history in guided])
        rows["mask"][[row for row, _, _ in guided]] = [
            0 if guide.error else number for number, (_, guide, _) in enumerate(guided, 1)
        ]
        self.errors |= {row: guide.error for row, guide, _ in guided if guide.error}
        return masks
