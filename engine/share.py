"""Loads one rank's share of a decoder: its weights, its adapters' slots and its part of the pool."""

import errno
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from baton.cluster.errors import StartError
from baton.cluster.machine import usable_cores
from baton.cluster.ranks import ranks_on_host
from baton.cluster.settings import Settings
from baton.engine.adapters import Adapters, adapter_layout
from baton.engine.attention_choice import attention_libraries, chosen_backends
from baton.engine.device import pick_device, pick_dtype
from baton.engine.expert_record import COUNTS_CALL, answer_counts, expert_layers
from baton.engine.graphs import MOST_MIXED_ROWS
from baton.engine.lending import GpuLoan, Graphs
from baton.engine.media_axes import StepAxes, step_axes
from baton.engine.memory import gibibytes
from baton.engine.planning import (
    Progress,
    architecture_of,
    check_pages,
    check_weights_fit,
    context_length_of,
    decoder_weights,
    device_memory,
    pool_dtype_of,
    pool_shape,
    pool_sizer,
    read_config,
    refuse_ranks,
    slots_that_fit,
    step_bytes,
    step_tokens,
)
from baton.engine.speculation.flags import drafts_with_model
from baton.engine.speculation.planning import plan_shadow
from baton.engine.speculation.shadows import Shadow
from baton.engine.updates import spread
from baton.kernels.attention_work import Geometry
from baton.kernels.batch import BatchBuilder
from baton.kernels.fp8 import FP8, require_fp8
from baton.kernels.linear import prepare_exact
from baton.models.config import ModelError
from baton.models.media import Encoder, encoder_of
from baton.models.places import Place
from baton.models.registry import Architecture, Model, is_encoder
from baton.models.shard import WHOLE, Shard
from baton.models.weights import Weights

AllocatePool = Callable[[tuple[int, ...], torch.dtype, torch.device], torch.Tensor]


@dataclass(frozen=True)
class Share:
    architecture: Architecture
    weights: Weights
    model: Model
    # Every rank's has the same number of pages. That of a node's only rank ends in the shadow's layers.
    pool: torch.Tensor  # [own layers, pages, 2, own kv_heads, page_size, head_dim]
    # The one allocation that holds the pool and the shadow's.
    pool_memory: torch.Tensor
    builder: BatchBuilder
    # With --enable-lora. It starts empty.
    adapters: Adapters | None
    context_length: int
    chunk_tokens: int
    # In a step.
    max_tokens: int
    threads: int
    # Of the whole model.
    weights_digest: str
    # On rank 0, of the whole model too.
    places: Mapping[str, Place]
    # For a model with several rotary axes.
    axes: StepAxes | None
    # Of images or audio, on rank 0.
    encoder: Encoder | None
    # A drafter that is a model, on rank 0. Every rank knows whether there is one.
    shadow: Shadow | None
    is_shadowed: bool

    @property
    def page_shape(self) -> tuple[int, ...]:
        """On rank 0: of the whole model's page, across all layers."""
        draft_layers = len(self.shadow.pool) if self.shadow else 0
        return self.architecture.layers + draft_layers, *self.architecture.page_shape(self.pool.shape[4])

    @property
    def weight_holders(self) -> tuple[object, ...]:
        """All that holds a tensor of this rank's weights."""
        return self.model, self.weights.places, self.adapters, self.shadow and self.shadow.model

    def loan(self, graphs: Graphs | None) -> GpuLoan:
        """Of this rank's own memory, on a GPU. Make it once the rank is warm."""
        return GpuLoan(self.pool_memory, self.weight_holders, graphs)

    def answer(self, data: bytes) -> bytes:
        """To what rank 0 sent with `Peers.call`."""
        return answer_counts(expert_layers(self.model)) if data == COUNTS_CALL else spread.answer(self.weights, data)


@contextmanager
def as_start_error(settings: Settings) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise StartError(str(error)) from error
    except (RuntimeError, MemoryError, OSError) as error:
        if not _is_out_of_memory(error):
            raise
        raise StartError(
            f"out of memory while starting on --device {settings.device}; lower --mem-fraction-static, --kv-tokens, "
            "--chunked-prefill-size or --max-running-requests, or free the device"
        ) from error


def load_share(settings: Settings, allocate_pool: AllocatePool, progress: Progress, shard: Shard = WHOLE) -> Share:
    """All of a node's ranks call it together. Raises StartError if the model cannot be served."""
    check_pages(settings.page_size, settings.kv_tokens)
    with as_start_error(settings):
        return _load(settings, allocate_pool, progress, shard)


def _load(settings: Settings, allocate_pool: AllocatePool, progress: Progress, shard: Shard) -> Share:
    if is_encoder(read_config(settings)):
        refuse_ranks(settings, "an encoder")
    architecture = architecture_of(settings)
    context_length = context_length_of(settings, architecture.max_positions, settings.is_embedding)
    device, dtype, threads = prepare_device(settings)
    chunk_tokens, max_tokens = step_tokens(settings, context_length, device)
    builder = _batch_builder(settings, architecture, context_length, dtype, device, shard)

    drafter = plan_shadow(settings, architecture, dtype) if shard.leads else None
    draft_layers = drafter.pool_layers if drafter else 0
    draft_bytes = drafter.size_bytes(device, max_tokens) if drafter else 0
    weights = decoder_weights(settings, architecture, dtype, device, progress, shard)
    pool_dtype = pool_dtype_of(settings, dtype)
    _check_fp8(weights, pool_dtype)
    check_weights_fit(weights.size_bytes + draft_bytes, dtype, device, ranks_on_host(settings))
    layout = adapter_layout(settings, architecture, dtype, device)
    own_layout = layout and layout.part(weights.cuts)
    static_bytes = weights.size_bytes + slots_that_fit(settings, own_layout, weights.size_bytes)
    model = architecture.build(weights, context_length, settings.deterministic)
    slots, graph_rows = settings.max_loras_per_batch, max(settings.max_running_requests, builder.graph_tokens)
    adapters = Adapters(layout, weights.cuts, architecture.tensor_name, slots, graph_rows) if layout else None

    working_bytes = step_bytes(settings, architecture, context_length, dtype, device)
    memory = device_memory(device, static_bytes, working_bytes, ranks_on_host(settings)).after(draft_bytes)
    sizer = pool_sizer(settings, architecture, context_length, dtype, shard, draft_layers)
    own_pages = sizer.pages(memory, settings.kv_tokens, settings.mem_fraction_static)
    pages = min(map(int, shard.peers.all_gather(b"%d" % own_pages)))
    progress(f"allocating a KV pool of {pages * settings.page_size:,} tokens ({gibibytes(pages * sizer.page_bytes)})")
    room = allocate_pool(pool_shape(architecture, shard, pages, settings.page_size, draft_layers), pool_dtype, device)
    own_layers = len(shard.layers(architecture.layers))
    draft_pool = room[own_layers:].view(draft_layers, pages, *architecture.page_shape(settings.page_size))
    return Share(
        architecture,
        weights,
        model,
        room if shard.ranks == 1 else room[:own_layers],
        room,
        builder,
        adapters,
        context_length,
        chunk_tokens,
        max_tokens,
        threads,
        weights.digest(),
        spread.whole_places(weights),
        axes=step_axes(architecture, max(max_tokens, graph_rows), device),
        encoder=encoder_of(model),
        shadow=drafter.load(model, draft_pool, context_length, max_tokens) if drafter else None,
        is_shadowed=drafts_with_model(settings),
    )


def prepare_device(settings: Settings) -> tuple[torch.device, torch.dtype, int]:
    device = pick_device(settings.device)
    dtype = pick_dtype(settings.dtype, device)
    threads = settings.threads or max(1, usable_cores() // ranks_on_host(settings))
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if settings.deterministic:
        try:
            prepare_exact(device, dtype)
        except ValueError as error:
            raise StartError(f"cannot keep --deterministic: {error}") from error
    return device, dtype, threads


def _batch_builder(
    settings: Settings,
    architecture: Architecture,
    context_length: int,
    dtype: torch.dtype,
    device: torch.device,
    shard: Shard,
) -> BatchBuilder:
    heads, kv_heads = len(shard.heads(architecture.heads)), len(shard.kv_heads(architecture.kv_heads))
    head_dim, latent = architecture.head_dim, architecture.page_shape(1)[0] == 1
    exact, fp8_cache, on_gpu = settings.deterministic, settings.kv_cache_dtype != "auto", device.type == "cuda"
    # FlashInfer's graphs have a fixed number of sequences, which a mixed step has not.
    mixed_graphs = on_gpu and "flashinfer" not in chosen_backends(settings).values()
    try:
        geometry = Geometry(heads, kv_heads, head_dim, settings.page_size, dtype, exact, fp8_cache, latent)
        return BatchBuilder(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            page_size=settings.page_size,
            dtype=dtype,
            device=device,
            context_length=context_length,
            graph_rows=settings.max_running_requests if on_gpu else 0,
            graph_tokens=MOST_MIXED_ROWS if mixed_graphs else 0,
            exact=exact,
            fp8_cache=fp8_cache,
            latent=latent,
            libraries=attention_libraries(settings, geometry, device, context_length, architecture.shortest_window),
        )
    except ValueError as error:
        raise StartError(f"the model's attention is not supported: {error}") from error


def _check_fp8(weights: Weights, pool_dtype: torch.dtype) -> None:
    try:
        if weights.fp8 or pool_dtype == FP8:
            require_fp8(weights.device, weights.dtype)
    except ValueError as error:
        raise StartError(f"cannot use {'FP8 weights' if weights.fp8 else '--kv-cache-dtype fp8'}: {error}") from error


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOMEM, errno.ENOSPC)
    # torch's CPU allocator, CUDA and cuBLAS all raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
