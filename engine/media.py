"""Encodes images and audio on a thread of its own, so that the steps of other requests go on meanwhile.

A sequence computes nothing until it has all the embeddings that it still needs, so a failure spoils no page. Each run
of tokens is encoded by itself, which makes its embeddings independent of other requests and of cache hits. They wait
in host memory, and are shared for as long as any sequence holds them.

A prefix hit ends at a page's end, and a second question about an image shares a page with the image's last tokens. So
the last page's worth of each run is kept for longer, or nearly every hit would run the encoder again.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple
from weakref import ReferenceType, WeakValueDictionary, ref

import safetensors.torch
import torch
from torch import Tensor

from baton.engine.core.media import Encoders, NoEncoders
from baton.engine.core.sequence import Sequence, Status
from baton.models.media import Encoder, one_line
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE, Media
from baton.proto.node_pb2 import Job

KINDS = {"image": MEDIA_KIND_IMAGE, "audio": MEDIA_KIND_AUDIO}
MAX_TAILS_BYTES = 128 * 2**20

Wake = Callable[[], None]

log = logging.getLogger(__name__)


class RunKey(NamedTuple):
    weights: str
    namespace: str
    digest: bytes
    run: int


@dataclass
class Encoding:
    """Of a run's last `tokens`. The encoder's thread sets either of the other fields, once."""

    key: RunKey
    tokens: int
    embeddings: Tensor | None = None
    error: str = ""


def open_encoders(encoder: Encoder | None, has_axes: bool, page_size: int, threads: int, wake: Wake) -> Encoders:
    return MediaEncoders(encoder, has_axes, page_size, threads, wake) if encoder else NoEncoders()


class MediaEncoders:
    """For the step loop's thread. `wake` must cause another step, from any thread."""

    def __init__(self, encoder: Encoder, has_axes: bool, page_size: int, threads: int, wake: Wake) -> None:
        self.failed: list[tuple[Sequence, str]] = []
        self.encoder = encoder
        self._has_axes = has_axes
        self._page_size = page_size
        self._wake = wake
        self._stream = torch.cuda.Stream(encoder.device) if encoder.device.type == "cuda" else None
        self._worker = ThreadPoolExecutor(1, "baton-encoder", initializer=torch.set_num_threads, initargs=(threads,))
        self._shared: WeakValueDictionary[RunKey, Encoding] = WeakValueDictionary()
        # Least recently used first.
        self._tails: OrderedDict[RunKey, Tensor] = OrderedDict()
        self._tails_bytes = 0
        self._latest: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._latest is not None and not self._latest.done()

    def new(self, sequence: Sequence) -> "JobMedia":
        check_media(sequence.job, self.encoder.kind, self._has_axes)
        return JobMedia(sequence, self)

    def take_failed(self) -> list[tuple[Sequence, str]]:
        if not self.failed:
            return []
        failed, self.failed = dict(self.failed), []
        return [(sequence, why) for sequence, why in failed.items() if sequence.status is not Status.ENDED]

    def forget(self) -> None:
        self._shared.clear()
        self._tails.clear()
        self._tails_bytes = 0

    def encodings(self, job: Job, item: Media, wanted: dict[int, int]) -> dict[int, Encoding]:
        """`wanted` says how many of each run's last tokens are needed. It begins the runs that are not at hand."""
        encodings, fresh = {}, []
        for run, tokens in wanted.items():
            key, length = RunKey(job.weights, job.cache_namespace, item.digest, run), item.runs[run].length
            if (tail := self._tails.get(key)) is not None and tokens <= len(tail):
                encoding = Encoding(key, len(tail), tail)
            elif (shared := self._shared.get(key)) and shared.tokens == length and not shared.error:
                encoding = shared
            else:
                encoding = self._shared[key] = Encoding(key, length)
                fresh.append(ref(encoding))
            encodings[run] = encoding
        if fresh:
            self._latest = self._worker.submit(self._encode_item, item, fresh)
            self._latest.add_done_callback(lambda _: self._wake())
        return encodings

    def keep_tail(self, key: RunKey, embeddings: Tensor) -> None:
        if key not in self._tails:
            tail = self._tails[key] = torch.empty_like(embeddings[-self._page_size :])
            # Through numpy, since a copy by torch could start a team of threads beside the step's.
            tail.view(torch.uint8).numpy()[:] = embeddings[-len(tail) :].view(torch.uint8).numpy()
            self._tails_bytes += tail.nbytes
        self._tails.move_to_end(key)
        while self._tails_bytes > MAX_TAILS_BYTES:
            self._tails_bytes -= self._tails.popitem(last=False)[1].nbytes

    def _encode_item(self, item: Media, runs: list[ReferenceType[Encoding]]) -> None:
        inputs = None
        for wanted in runs:
            if (encoding := wanted()) is None:  # its sequences have ended
                continue
            try:
                inputs = inputs or safetensors.torch.load(item.tensors)
                encoding.embeddings = self._encode_run(inputs, encoding.key.run, encoding.tokens)
            except Exception as error:  # whatever it is, it costs this item's requests alone
                encoding.error = one_line(error)
                log.warning("the encoder failed: %s", encoding.error)
                self._wake()
        if self._stream is None:
            from baton.kernels.threads_cpu import release_threads

            release_threads()  # this thread's idle team would make the step's threads sleep between kernels

    @torch.inference_mode()
    def _encode_run(self, inputs: dict[str, Tensor], run: int, tokens: int) -> Tensor:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            embeddings = self.encoder.encode(inputs, run)
            if len(embeddings) != tokens:
                raise ValueError(f"it gives {len(embeddings)} tokens, and the prompt has room for {tokens}")
            if not embeddings.isfinite().all():
                raise ValueError(f"its embeddings are not finite in {embeddings.dtype}")
            return embeddings.contiguous().cpu()


class JobMedia:
    """One sequence's embeddings, for as long as it has yet to compute their positions."""

    def __init__(self, sequence: Sequence, encoders: MediaEncoders) -> None:
        self._sequence = ref(sequence)  # with no cycle, an ended sequence lets go of its encodings at once
        self._job = job = sequence.job
        self._encoders = encoders
        self._end = max(run.start + run.length for run in job.media[-1].runs)
        # By their runs' ends, each with the index of its item.
        self._held: dict[int, tuple[int, Encoding]] = {}
        # They cover every run from this position on.
        self._held_from = self._end

    def ready(self, start: int) -> bool:
        if start < self._held_from:
            self._gather(start)
        self._held_from = min(start, self._end)
        if not self._held:
            return True
        self._held = {end: held for end, held in self._held.items() if end > start}
        for index, encoding in self._held.values():
            if encoding.error and (sequence := self._sequence()):
                self._encoders.failed.append((sequence, f"media item {index} cannot be encoded: {encoding.error}"))
                return False
        return all(encoding.embeddings is not None for _, encoding in self._held.values())

    def take(self, start: int, end: int, first_row: int) -> list[tuple[int, Tensor]]:
        parts = []
        for run_end, (_, encoding) in self._held.items():
            if (first := run_end - encoding.tokens) < end and (embeddings := encoding.embeddings) is not None:
                parts.append((first_row + max(first - start, 0), embeddings[max(start - first, 0) : end - first]))
                if run_end <= end:
                    self._encoders.keep_tail(encoding.key, embeddings)
        return parts

    def _gather(self, start: int) -> None:
        held = {}
        for index, item in enumerate(self._job.media):
            ends = [run.start + run.length for run in item.runs]
            wanted = {n: min(item.runs[n].length, end - start) for n, end in enumerate(ends) if end > start}
            for run, encoding in self._encoders.encodings(self._job, item, wanted).items():
                held[ends[run]] = index, encoding
        self._held = held


def check_media(job: Job, kind: str, has_axes: bool) -> None:
    end = 0
    for index, item in enumerate(job.media):
        if item.kind != KINDS[kind]:
            raise ValueError(f"media item {index} is not of the kind {kind}, which alone this model takes")
        for run in item.runs:
            if not end <= run.start < run.start + run.length <= job.prompt_length:
                raise ValueError(f"the runs of media item {index} must lie in the prompt, in order")
            end = run.start + run.length
        lengths = [run.length for run in item.runs]
        if not lengths or (has_axes and (len(item.grid) != 3 or lengths != [math.prod(item.grid)])):
            raise ValueError(f"the runs of media item {index} do not fill its grid")
