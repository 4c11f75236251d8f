"""Encodes images and audio on a thread of its own, so that the steps of other requests go on meanwhile.

A sequence computes nothing until it has all the embeddings that it still needs, so a failure spoils no page. Each run
of tokens is encoded by itself, which makes its embeddings independent of other requests and of cache hits. They wait
in host memory, and are shared for as long as any sequence holds them.
"""

import logging
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from weakref import ReferenceType, WeakValueDictionary, ref

import safetensors.torch
import torch
from torch import Tensor

from baton.engine.core.sequence import Sequence, Status
from baton.models.media import Encoder, one_line
from baton.proto.media_pb2 import Media, MediaKind
from baton.proto.node_pb2 import Job

log = logging.getLogger(__name__)


@dataclass
class Encoding:
    """Of one run. The encoder's thread sets either field, once."""

    embeddings: Tensor | None = None
    error: str = ""


class MediaEncoders:
    """For the step loop's thread. `wake` must cause another step, from any thread."""

    def __init__(self, encoder: Encoder, has_axes: bool, threads: int, wake: Callable[[], None]) -> None:
        self.failed: list[tuple[Sequence, str]] = []
        self._encoder = encoder
        self._has_axes = has_axes
        self._wake = wake
        self._stream = torch.cuda.Stream(encoder.device) if encoder.device.type == "cuda" else None
        self._worker = ThreadPoolExecutor(1, "baton-encoder", initializer=torch.set_num_threads, initargs=(threads,))
        self._shared: WeakValueDictionary[tuple[str, str, bytes, int], Encoding] = WeakValueDictionary()
        self._latest: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._latest is not None and not self._latest.done()

    def new(self, sequence: Sequence) -> "JobMedia":
        check_media(sequence.job, self._encoder.kind, self._has_axes)
        return JobMedia(sequence, self)

    def take_failed(self) -> list[tuple[Sequence, str]]:
        failed, self.failed = self.failed, []
        return [(sequence, why) for sequence, why in failed if sequence.status is not Status.ENDED]

    def encodings(self, job: Job, item: Media, runs: list[int]) -> list[Encoding]:
        """Begins those that no sequence holds."""
        encodings, fresh = [], []
        for run in runs:
            key = job.weights, job.cache_namespace, item.digest, run
            if (encoding := self._shared.get(key)) is None or encoding.error:
                encoding = self._shared[key] = Encoding()
                fresh.append((run, ref(encoding)))
            encodings.append(encoding)
        if fresh:
            if self._stream:  # new weights may still be on their way
                self._stream.wait_stream(torch.cuda.current_stream(self._encoder.device))
            self._latest = self._worker.submit(self._encode_item, item, fresh)
            self._latest.add_done_callback(lambda _: self._wake())
        return encodings

    def _encode_item(self, item: Media, runs: list[tuple[int, ReferenceType[Encoding]]]) -> None:
        inputs = None
        for run, wanted in runs:
            if (encoding := wanted()) is None:  # its sequences have ended
                continue
            try:
                inputs = inputs or safetensors.torch.load(item.tensors)
                encoding.embeddings = self._encode_run(inputs, run, item.runs[run].length)
            except Exception as error:  # whatever it is, it costs this item's requests alone
                encoding.error = one_line(error)
                log.warning("the encoder failed: %s", encoding.error)

    @torch.inference_mode()
    def _encode_run(self, inputs: dict[str, Tensor], run: int, tokens: int) -> Tensor:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            embeddings = self._encoder.encode(inputs, run)
            if len(embeddings) != tokens:
                raise ValueError(f"it gives {len(embeddings)} tokens, and the prompt has room for {tokens}")
            if not embeddings.isfinite().all():
                raise ValueError(f"its embeddings are not finite in {embeddings.dtype}")
            return embeddings.cpu()


class JobMedia:
    """One sequence's embeddings, for as long as it has yet to compute their positions."""

    def __init__(self, sequence: Sequence, encoders: MediaEncoders) -> None:
        self._sequence = ref(sequence)  # with no cycle, an ended sequence lets go of its encodings at once
        self._job = job = sequence.job
        self._encoders = encoders
        self._end = max(run.start + run.length for run in job.media[-1].runs)
        # By their runs' first positions.
        self._held: dict[int, Encoding] = {}

    def ready(self, start: int) -> bool:
        held, self._held = self._held, {}
        for index, item in enumerate(self._job.media if start < self._end else ()):
            needed = {n: run.start for n, run in enumerate(item.runs) if start < run.start + run.length}
            absent = [n for n, first in needed.items() if first not in held]
            held |= zip(map(needed.__getitem__, absent), self._encoders.encodings(self._job, item, absent), strict=True)
            for first in needed.values():
                encoding = self._held[first] = held[first]
                if encoding.error and (sequence := self._sequence()):
                    self._encoders.failed.append((sequence, f"media item {index} cannot be encoded: {encoding.error}"))
                    return False
        return all(encoding.embeddings is not None for encoding in self._held.values())

    def take(self, start: int, end: int, first_row: int) -> list[tuple[int, Tensor]]:
        return [
            (first_row + max(first - start, 0), encoding.embeddings[max(start - first, 0) : end - first])
            for first, encoding in self._held.items()
            if first < end and encoding.embeddings is not None
        ]


def check_media(job: Job, kind: int, has_axes: bool) -> None:
    end = 0
    for index, item in enumerate(job.media):
        if item.kind != kind:
            raise ValueError(f"media item {index} is not of {MediaKind.Name(kind)}, which alone this model takes")
        for run in item.runs:
            if not end <= run.start < run.start + run.length <= job.prompt_length:
                raise ValueError(f"the runs of media item {index} must lie in the prompt, in order")
            end = run.start + run.length
        lengths = [run.length for run in item.runs]
        if not lengths or (has_axes and (len(item.grid) != 3 or lengths != [math.prod(item.grid)])):
            raise ValueError(f"the runs of media item {index} do not fill its grid")
