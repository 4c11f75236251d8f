"""Each layer's output of a node's first steps, as one safetensors file for each step."""

import json
import logging
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from baton.cluster.errors import StartError
from baton.engine.core.plan import Plan

FORMAT_VERSION = "1"
MOST_BYTES = 8 << 30

log = logging.getLogger(__name__)


class TensorDump:
    """Give it a step's tensors with `add`, then `write` them. It stays `active` until a limit or a failed write."""

    def __init__(self, folder: Path, most_steps: int, most_bytes: int = MOST_BYTES) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True)  # the files give the prompts away
        except OSError as error:
            raise StartError(f"--debug-tensor-dump-folder: cannot make {folder}: {error.strerror}") from error
        self.active = True
        self._folder = folder
        self._most_steps = most_steps
        self._left_bytes = most_bytes
        self._steps = 0
        self._tensors: dict[str, Tensor] = {}
        log.warning("writing the tensors of up to %d steps to %s", most_steps, folder)

    def add(self, name: str, tensor: Tensor) -> None:
        self._left_bytes -= tensor.nbytes
        if self._left_bytes >= 0:
            self._tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def write(self, plan: Plan) -> None:
        tensors, self._tensors = self._tensors, {}
        if self._left_bytes < 0:
            self._end("the next would pass the limit of its size")
            return
        spans = [{"attempt": f"{span.sequence.attempt:x}", "start": span.start, "end": span.end} for span in plan.spans]
        path = self._folder / f"step-{self._steps + 1:06}.safetensors"
        try:
            safetensors.torch.save_file(tensors, path, {"version": FORMAT_VERSION, "spans": json.dumps(spans)})
        except (OSError, safetensors.SafetensorError) as error:
            self._end(f"cannot write {path}: {error}")
            return
        self._steps += 1
        if self._steps >= self._most_steps:
            self._end("that is --debug-tensor-dump-steps")

    def _end(self, why: str) -> None:
        self.active = False
        log.warning("the tensor dump ends after %d steps: %s", self._steps, why)
