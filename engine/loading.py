"""From a node's settings to a runner that is ready for its first request."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from baton.cluster.errors import StartError
from baton.cluster.model_files import read_overrides
from baton.cluster.settings import Settings
from baton.engine.adapters import Adapters, refuse_adapters
from baton.engine.core.media import Encoders, NoEncoders
from baton.engine.core.plan import Runner
from baton.engine.embedding import EMBEDDINGS, PoolingOnly
from baton.engine.encoder import EncoderRunner, check_encoder_flags
from baton.engine.expert_record import ExpertRecord, expert_layers
from baton.engine.graphs import MIXED_ROW_MULTIPLE
from baton.engine.lending import GpuLoan
from baton.engine.media import Wake, open_encoders
from baton.engine.memory import PoolSizer
from baton.engine.planning import (
    CHUNK_TOKENS,
    Forecast,
    Progress,
    architecture_of,
    check_architecture,
    check_checkpoint,
    check_pages,
    check_weights_fit,
    context_length_of,
    device_memory,
    encoder_weights,
    forecast,
    read_config,
    refuse_ranks,
    rounds_by_layout,
)
from baton.engine.runner import CpuRunner, GpuRunner, Stepper
from baton.engine.sampler import Sampler
from baton.engine.share import AllocatePool, Share, as_start_error, load_share, prepare_device
from baton.engine.updates.live import LiveWeights
from baton.kernels.fp8 import FP8
from baton.models.bert import Bert, BertConfig
from baton.models.experts import ExpertsConfig
from baton.models.places import Place
from baton.models.registry import Architecture, Model, is_encoder, read_encoder
from baton.models.weights import Weights
from baton.proto.node_pb2 import POOLING_CLASSIFIER

__all__ = [
    "Forecast",
    "LoadedModel",
    "architecture_of",
    "check_architecture",
    "check_checkpoint",
    "forecast",
    "load_runner",
    "runner_of",
]

ENCODER_POOL_WIDTH = 16


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    pool: torch.Tensor  # [layers, pages, 2, kv_heads, page_size, head_dim]
    vocab_size: int
    context_length: int
    chunk_tokens: int
    weights_digest: str
    # What a decode step reads.
    weight_bytes: int
    # A small step with a prompt chunk costs as much as if its tokens were rounded up to a multiple of this.
    row_multiple: int
    # The dtypes of the products and the pool, and any order of sums, which two nodes must share.
    number_format: str
    # An encoder has none.
    stepper: Stepper | None
    hidden_size: int
    weights: LiveWeights
    # Of the whole model's page across all layers, however the ranks share it.
    page_shape: tuple[int, ...]
    causal: bool = True
    # Runs a function on the thread that computes the steps, and waits for it.
    on_step_thread: Callable[[Callable[[], None]], None] = lambda work: work()
    # On a GPU only.
    loan: GpuLoan | None = None
    # With --enable-lora. It starts empty.
    adapters: Adapters | None = None
    # Of a mixture of experts.
    experts: ExpertRecord | None = None
    # Of images and audio.
    open_encoders: Callable[[Wake], Encoders] = lambda _: NoEncoders()


def load_runner(settings: Settings, allocate_pool: AllocatePool, progress: Progress) -> LoadedModel:
    """Raises StartError if the model cannot be served. On a GPU, call the runner from the thread that loaded it."""
    with as_start_error(settings):
        if is_encoder(read_config(settings)):
            return _load_encoder(settings, allocate_pool, progress)
        return runner_of(settings, load_share(settings, allocate_pool, progress), progress)


def runner_of(settings: Settings, share: Share, progress: Progress, stage: Model | None = None) -> LoadedModel:
    """For the rank that samples. Among several, its steps go through `stage`."""
    architecture, model, pool, weights = share.architecture, share.model, share.pool, share.weights
    sampler = Sampler(architecture.vocab_size, pool.device)
    stepper = Stepper(stage or model, pool, share.builder, sampler, settings.max_running_requests, share.adapters)
    stepper.axes, stepper.shadow = share.axes, share.shadow
    progress("compiling kernels and capturing CUDA graphs" if pool.is_cuda else "warming up")
    runner = (
        GpuRunner(stepper, share.context_length, share.max_tokens)
        if pool.is_cuda
        else CpuRunner(stepper, share.threads)
    )
    return LoadedModel(
        PoolingOnly(runner, EMBEDDINGS) if settings.is_embedding else runner,
        pool,
        architecture.vocab_size,
        share.context_length,
        share.chunk_tokens,
        share.weights_digest,
        model.weight_bytes,
        row_multiple=MIXED_ROW_MULTIPLE if share.builder.graph_tokens else 1,
        number_format=_number_format(weights, pool.dtype, rounds_by_layout(settings, architecture)),
        stepper=stepper,
        hidden_size=architecture.hidden_size,
        weights=_live_weights(settings, weights, share.places, architecture),
        page_shape=share.page_shape,
        adapters=share.adapters,
        experts=ExpertRecord(expert_layers(share.model), weights.shard, runner.on_step_thread)
        if isinstance(architecture, ExpertsConfig)
        else None,
        open_encoders=partial(open_encoders, share.encoder, share.axes is not None, settings.page_size, share.threads),
        loan=share.loan(runner) if isinstance(runner, GpuRunner) else None,
        on_step_thread=runner.on_step_thread,
    )


def _load_encoder(settings: Settings, allocate_pool: AllocatePool, progress: Callable[[str], None]) -> LoadedModel:
    config = read_encoder(read_config(settings))
    check_pages(settings.page_size, settings.kv_tokens)
    refuse_adapters(settings, "an encoder")
    refuse_ranks(settings, "an encoder")
    if settings.speculative_algorithm != "none":
        raise StartError("cannot use --speculative-algorithm with an encoder, which generates nothing")
    context_length = context_length_of(settings, config.max_positions, is_embedding=True)
    device, dtype, threads = prepare_device(settings)
    check_encoder_flags(settings, device, context_length)
    if settings.debug_tensor_dump_folder:
        raise StartError("cannot use --debug-tensor-dump-folder with an encoder: only a decoder's layers are dumped")
    weights = encoder_weights(settings, config, dtype, device, progress)
    check_weights_fit(weights.size_bytes, dtype, device)
    model = Bert(config, weights, settings.deterministic)

    # There is no KV. Nothing reads this pool, whose pages only count the tokens that the node has admitted.
    page_shape = (2, 1, settings.page_size, ENCODER_POOL_WIDTH)
    page_bytes = math.prod(page_shape) * dtype.itemsize
    sizer = PoolSizer(settings.page_size, page_bytes, context_length, settings.max_running_requests)
    pages = sizer.pages(device_memory(device, weights.size_bytes, 0), settings.kv_tokens, settings.mem_fraction_static)

    progress("warming up")
    runner = EncoderRunner(model, device, threads)
    runner.warm_up([min(length, context_length) for length in (1, 7, 45, 130)], settings.deterministic)
    pool = allocate_pool((1, pages, *page_shape), dtype, device)
    return LoadedModel(
        PoolingOnly(runner, [POOLING_CLASSIFIER] if config.labels else EMBEDDINGS),
        pool,
        config.vocab_size,
        context_length,
        settings.chunked_prefill_size or max(CHUNK_TOKENS[device.type], context_length),
        weights.digest(),
        model.weight_bytes,
        row_multiple=1,
        number_format=_number_format(weights, dtype),
        stepper=None,
        hidden_size=config.hidden_size,
        weights=_live_weights(settings, weights, weights.places, config),
        page_shape=(1, *page_shape),
        causal=False,
        loan=GpuLoan(pool, (model, weights.places), None) if pool.is_cuda else None,
        on_step_thread=runner.on_step_thread,
    )


def _live_weights(
    settings: Settings, weights: Weights, places: Mapping[str, Place], architecture: Architecture | BertConfig
) -> LiveWeights:
    overrides = read_overrides(settings.json_model_override_args)
    return LiveWeights(weights, places, architecture, overrides, settings.is_embedding)


def _number_format(weights: Weights, pool_dtype: torch.dtype, by_layout: bool = False) -> str:
    shard = weights.shard
    parts = [
        str(weights.dtype).removeprefix("torch."),
        weights.fp8 and "fp8 products",
        weights.narrow and f"{weights.narrow_format} weights",
        pool_dtype == FP8 and "fp8 KV",
        by_layout and shard.tp_size > 1 and f"experts summed by --tp-size {shard.tp_size} --ep-size {shard.ep_size}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))
