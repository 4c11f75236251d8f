"""Runs the scheduler's plans on an encoder. Each span is a whole prompt, and its result is one vector."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.core.plan import Plan, Sampled
from baton.kernels.encoder_attention import Packing
from baton.models.bert import Bert
from baton.proto.node_pb2 import POOLING_CLASSIFIER, POOLING_LAST, POOLING_MEAN, Job, PromptOutput, Readout


class EncoderRunner:
    """One worker thread takes the steps in order while the caller goes on."""

    def __init__(self, model: Bert, device: torch.device, threads: int) -> None:
        self._model = model
        self._device = device
        self._step: Future[list[Sampled]] | None = None
        self._worker = ThreadPoolExecutor(1, "baton-step", initializer=_enter, initargs=(device, threads))

    def forward(self, plan: Plan) -> None:
        assert all(span.start == 0 and span.samples for span in plan.spans), "an encoder's prompt is never cut"
        self._step = self._worker.submit(self._encode, [span.sequence.job for span in plan.spans])

    def sample(self, plan: Plan) -> Callable[[], list[Sampled]]:
        step, self._step = self._step, None
        assert step is not None, "sample follows forward"
        return step.result

    def on_step_thread(self, work: Callable[[], None]) -> None:
        """Runs `work` after the steps that have been launched, and waits for it."""
        self._worker.submit(work).result()

    def warm_up(self, lengths: Sequence[int], exact: bool) -> None:
        """Runs prompts of these lengths together and alone. No library promises equal bits, so `exact` checks them."""
        config, random = self._model.config, np.random.default_rng(0)
        readout = Readout(pooling=POOLING_CLASSIFIER if config.labels else POOLING_MEAN)
        jobs = [Job(tokens=random.integers(config.vocab_size, size=n).tolist(), readout=readout) for n in lengths]
        together = self._worker.submit(self._encode, jobs).result()
        alone = [self._worker.submit(self._encode, [job]).result()[0] for job in jobs]
        if exact and together != alone:
            raise StartError(f"cannot keep --deterministic: on {self._device}, this encoder's bits depend on its batch")

    @torch.inference_mode()
    def _encode(self, jobs: list[Job]) -> list[Sampled]:
        rows = [self._model.config.table_rows(np.array(job.tokens, np.int32), job.second_segment) for job in jobs]
        packing = Packing([len(job.tokens) for job in jobs], self._device)
        hidden = self._model.forward(torch.from_numpy(np.concatenate(rows, axis=1)).to(self._device), packing)
        poolings = [job.readout.pooling for job in jobs]
        vectors = {pooling: self._pool(hidden, packing.offsets, pooling).tolist() for pooling in set(poolings)}
        return [Sampled(0, prompt=PromptOutput(pooled=vectors[pooling][row])) for row, pooling in enumerate(poolings)]

    def _pool(self, hidden: torch.Tensor, offsets: torch.Tensor, pooling: int) -> torch.Tensor:
        """A row for each sequence."""
        if pooling == POOLING_MEAN:
            return torch.segment_reduce(hidden.float(), "mean", offsets=offsets)
        if pooling == POOLING_CLASSIFIER and self._model.config.labels:
            return self._model.classify(hidden[offsets[:-1]])
        return hidden[offsets[1:] - 1 if pooling == POOLING_LAST else offsets[:-1]]


def _enter(device: torch.device, threads: int) -> None:
    """Both are settings of the thread that launches the work."""
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)


def check_encoder_flags(settings: Settings, device: torch.device, context_length: int) -> None:
    """Refuses those that an encoder cannot honour."""
    backends = ("auto", "triton") if device.type == "cuda" else ("auto",)
    chunk_tokens, one_kernel = settings.chunked_prefill_size, "its attention is Triton's on a GPU and torch's on a CPU"
    for flag, is_set, reason in (
        ("--quantization", settings.quantization != "auto", "its layers are never quantised"),
        ("--kv-cache-dtype", settings.kv_cache_dtype != "auto", "it keeps no KV"),
        ("--attention-backend", settings.attention_backend not in backends, one_kernel),
        ("--prefill-attention-backend", settings.prefill_attention_backend not in backends, one_kernel),
        ("--decode-attention-backend", settings.decode_attention_backend != "auto", "it generates nothing"),
        ("--itl-target", settings.itl_target, "it generates nothing"),
        ("--logit-processors", settings.logit_processors, "it generates nothing"),
        (
            f"--chunked-prefill-size {chunk_tokens}",
            chunk_tokens and chunk_tokens < context_length,
            f"a step must hold a whole prompt, and --context-length is {context_length}",
        ),
    ):
        if is_set:
            raise StartError(f"cannot use {flag} with an encoder: {reason}")
