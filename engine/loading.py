"""From a node's settings to a runner that is ready for its first request."""

import errno
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from baton.cluster.errors import StartError
from baton.cluster.machine import host_memory_bytes, usable_cores
from baton.cluster.model_files import read_overrides
from baton.cluster.settings import Settings
from baton.engine.adapters import Adapters, adapter_layout, refuse_adapters, slot_bytes
from baton.engine.attention_choice import attention_libraries, chosen_backends
from baton.engine.core.plan import Runner
from baton.engine.device import pick_device, pick_dtype
from baton.engine.embedding import EMBEDDINGS, PoolingOnly, trained_length
from baton.engine.encoder import EncoderRunner, check_encoder_flags
from baton.engine.graphs import MIXED_ROW_MULTIPLE, MOST_MIXED_ROWS
from baton.engine.lending import GpuLoan
from baton.engine.memory import Memory, PoolSizer, gibibytes
from baton.engine.runner import CpuRunner, GpuRunner, Stepper
from baton.engine.sampler import Sampler
from baton.engine.updates.live import LiveWeights
from baton.kernels.attention_work import Geometry
from baton.kernels.batch import BatchBuilder
from baton.kernels.fp8 import FP8, require_fp8
from baton.kernels.linear import prepare_exact
from baton.models.bert import Bert, BertConfig
from baton.models.config import Config, ModelError
from baton.models.registry import Architecture, is_encoder, read_architecture, read_encoder
from baton.models.weights import Weights, open_weights
from baton.proto.node_pb2 import POOLING_CLASSIFIER

AllocatePool = Callable[[tuple[int, ...], torch.dtype, torch.device], torch.Tensor]
Progress = Callable[[str], None]

CHUNK_TOKENS = {"cpu": 512, "cuda": 8192}
# Graphs, cuBLAS's workspaces and the code of kernels.
GPU_OVERHEAD_BYTES = 2**30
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
    # The dtypes of the products and the pool, which two nodes must share.
    number_format: str
    # An encoder has none.
    stepper: Stepper | None
    hidden_size: int
    weights: LiveWeights
    causal: bool = True
    # Runs a function on the thread that computes the steps, and waits for it.
    on_step_thread: Callable[[Callable[[], None]], None] = lambda work: work()
    # On a GPU only.
    loan: GpuLoan | None = None
    # With --enable-lora. It starts empty.
    adapters: Adapters | None = None


class Forecast(NamedTuple):
    """What a node would take of its device."""

    # With the adapters' slots.
    weight_bytes: int
    pool_bytes: int
    kv_tokens: int
    context_length: int


def load_runner(settings: Settings, allocate_pool: AllocatePool, progress: Callable[[str], None]) -> LoadedModel:
    """Raises StartError if the model cannot be served. On a GPU, call the runner from the thread that loaded it."""
    try:
        _check_pages(settings.page_size, settings.kv_tokens)
        return (_load_encoder if is_encoder(_config(settings)) else _load)(settings, allocate_pool, progress)
    except ModelError as error:
        raise StartError(str(error)) from error
    except (RuntimeError, MemoryError, OSError) as error:
        if not _is_out_of_memory(error):
            raise
        raise StartError(
            f"out of memory while starting on --device {settings.device}; lower --mem-fraction-static, --kv-tokens, "
            "--chunked-prefill-size or --max-running-requests, or free the device"
        ) from error


def check_architecture(settings: Settings) -> None:
    """Raises StartError if config.json alone shows that the model cannot be served."""
    try:
        config = _config(settings)
        if is_encoder(config):
            read_encoder(config)
        else:
            read_architecture(config, settings.is_embedding)
    except ModelError as error:
        raise StartError(str(error)) from error


def architecture_of(settings: Settings) -> Architecture:
    try:
        return read_architecture(_config(settings), settings.is_embedding)
    except ModelError as error:
        raise StartError(str(error)) from error


def check_checkpoint(settings: Settings) -> int:
    """The bytes that the weights would take. Raises StartError if the config or the files' headers are at fault."""
    device = pick_device(settings.device)
    try:
        config, dtype = _config(settings), pick_dtype(settings.dtype, device)
        if not is_encoder(config):
            return _decoder_weights(settings, architecture_of(settings), dtype, device, lambda _: None).size_bytes
        return _encoder_weights(settings, read_encoder(config), dtype, device, lambda _: None).size_bytes
    except ModelError as error:
        raise StartError(str(error)) from error


def forecast(settings: Settings, weight_bytes: int) -> Forecast:
    """Sizes the pool as a start would, and loads nothing. Raises StartError where that start would."""
    _check_pages(settings.page_size, settings.kv_tokens)
    device = pick_device(settings.device)
    _check_weights_fit(weight_bytes, dtype := pick_dtype(settings.dtype, device), device)
    if is_encoder(_config(settings)):
        refuse_adapters(settings, "an encoder")
        return Forecast(weight_bytes, 0, 0, 0)
    architecture = architecture_of(settings)
    weight_bytes += _slots_that_fit(settings, architecture, weight_bytes, dtype, device)
    context_length = _context_length(settings, architecture.max_positions, settings.is_embedding)
    memory = _memory(device, weight_bytes, _step_bytes(settings, architecture, context_length, dtype, device))
    if memory.on_gpu:  # where the weights are not yet
        memory = replace(memory, free_bytes=memory.free_bytes - weight_bytes)
    sizer = _pool_sizer(settings, architecture, context_length, dtype)
    pages = sizer.pages(memory, settings.kv_tokens, settings.mem_fraction_static)
    return Forecast(weight_bytes, pages * sizer.page_bytes, pages * settings.page_size, context_length)


def _load(settings: Settings, allocate_pool: AllocatePool, progress: Callable[[str], None]) -> LoadedModel:
    architecture = architecture_of(settings)
    context_length = _context_length(settings, architecture.max_positions, settings.is_embedding)
    device, dtype, threads = _prepare_device(settings)
    chunk_tokens, max_tokens = _step_tokens(settings, context_length, device)
    max_rows = settings.max_running_requests
    builder = _batch_builder(settings, architecture, context_length, dtype, device)

    weights = _decoder_weights(settings, architecture, dtype, device, progress)
    pool_dtype = _pool_dtype(settings, dtype)
    _check_fp8(weights, pool_dtype)
    _check_weights_fit(weights.size_bytes, dtype, device)
    static_bytes = weights.size_bytes + _slots_that_fit(settings, architecture, weights.size_bytes, dtype, device)
    model = architecture.build(weights, context_length, settings.deterministic)
    layout, graph_rows = adapter_layout(settings, architecture, dtype, device), max(max_rows, builder.graph_tokens)
    adapters = Adapters(layout, architecture.tensor_name, settings.max_loras_per_batch, graph_rows) if layout else None

    memory = _memory(device, static_bytes, _step_bytes(settings, architecture, context_length, dtype, device))
    sizer = _pool_sizer(settings, architecture, context_length, dtype)
    pages = sizer.pages(memory, settings.kv_tokens, settings.mem_fraction_static)
    progress(f"allocating a KV pool of {pages * settings.page_size:,} tokens ({gibibytes(pages * sizer.page_bytes)})")
    pool = allocate_pool((architecture.layers, pages, *architecture.page_shape(settings.page_size)), pool_dtype, device)

    stepper = Stepper(model, pool, builder, Sampler(architecture.vocab_size, device), max_rows, adapters)
    progress("compiling kernels and capturing CUDA graphs" if pool.is_cuda else "warming up")
    runner = GpuRunner(stepper, context_length, max_tokens) if pool.is_cuda else CpuRunner(stepper, threads)
    return LoadedModel(
        PoolingOnly(runner, EMBEDDINGS) if settings.is_embedding else runner,
        pool,
        architecture.vocab_size,
        context_length,
        chunk_tokens,
        weights.digest(),
        model.weight_bytes,
        row_multiple=MIXED_ROW_MULTIPLE if builder.graph_tokens else 1,
        number_format=_number_format(weights, pool_dtype),
        stepper=stepper,
        hidden_size=architecture.hidden_size,
        weights=_live_weights(settings, weights, architecture),
        adapters=adapters,
        loan=GpuLoan(pool, (model, weights.places, adapters), runner) if isinstance(runner, GpuRunner) else None,
        on_step_thread=runner.on_step_thread,
    )


def _load_encoder(settings: Settings, allocate_pool: AllocatePool, progress: Callable[[str], None]) -> LoadedModel:
    config = read_encoder(_config(settings))
    refuse_adapters(settings, "an encoder")
    context_length = _context_length(settings, config.max_positions, is_embedding=True)
    device, dtype, threads = _prepare_device(settings)
    check_encoder_flags(settings, device, context_length)
    if settings.debug_tensor_dump_folder:
        raise StartError("cannot use --debug-tensor-dump-folder with an encoder: only a decoder's layers are dumped")
    weights = _encoder_weights(settings, config, dtype, device, progress)
    _check_weights_fit(weights.size_bytes, dtype, device)
    model = Bert(config, weights, settings.deterministic)

    # There is no KV. Nothing reads this pool, whose pages only count the tokens that the node has admitted.
    page_shape = (2, 1, settings.page_size, ENCODER_POOL_WIDTH)
    page_bytes = math.prod(page_shape) * dtype.itemsize
    sizer = PoolSizer(settings.page_size, page_bytes, context_length, settings.max_running_requests)
    pages = sizer.pages(_memory(device, weights.size_bytes, 0), settings.kv_tokens, settings.mem_fraction_static)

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
        weights=_live_weights(settings, weights, config),
        causal=False,
        loan=GpuLoan(pool, (model, weights.places), None) if pool.is_cuda else None,
        on_step_thread=runner.on_step_thread,
    )


def _live_weights(settings: Settings, weights: Weights, architecture: Architecture | BertConfig) -> LiveWeights:
    return LiveWeights(weights, architecture, read_overrides(settings.json_model_override_args), settings.is_embedding)


def _decoder_weights(
    settings: Settings, architecture: Architecture, dtype: torch.dtype, device: torch.device, progress: Progress
) -> Weights:
    shapes, tied = architecture.tensor_shapes(), architecture.tied_tensors()
    fp8 = settings.quantization == "fp8" or architecture.fp8
    return open_weights(_source(settings), shapes, tied, dtype, device, progress, fp8, architecture.tensor_name)


def _encoder_weights(
    settings: Settings, config: BertConfig, dtype: torch.dtype, device: torch.device, progress: Progress
) -> Weights:
    return open_weights(
        _source(settings), config.tensor_shapes(), {}, dtype, device, progress, rename=config.tensor_name
    )


def _source(settings: Settings) -> Path | None:
    return None if settings.load_format == "dummy" else Path(settings.model)


def _step_tokens(settings: Settings, context_length: int, device: torch.device) -> tuple[int, int]:
    """The most prompt tokens in a step, and the most of any kind."""
    chunk_tokens, max_rows = settings.chunked_prefill_size or CHUNK_TOKENS[device.type], settings.max_running_requests
    return chunk_tokens, min(chunk_tokens + max_rows, max_rows * context_length)


def _step_bytes(
    settings: Settings, architecture: Architecture, context_length: int, dtype: torch.dtype, device: torch.device
) -> int:
    _, max_tokens = _step_tokens(settings, context_length, device)
    live_tokens = max_tokens + (min(max_tokens, MOST_MIXED_ROWS) if device.type == "cuda" else 0)  # graphs keep theirs
    logits = 3 * settings.max_running_requests * architecture.vocab_size
    # Twice what a step keeps alive, since the allocator's blocks never fit exactly.
    return 2 * (live_tokens * architecture.activations_per_token() + logits) * dtype.itemsize


def _pool_dtype(settings: Settings, dtype: torch.dtype) -> torch.dtype:
    return dtype if settings.kv_cache_dtype == "auto" else FP8


def _pool_sizer(settings: Settings, architecture: Architecture, context_length: int, dtype: torch.dtype) -> PoolSizer:
    page_numbers = architecture.layers * math.prod(architecture.page_shape(settings.page_size))
    page_bytes = page_numbers * _pool_dtype(settings, dtype).itemsize
    return PoolSizer(settings.page_size, page_bytes, context_length, settings.max_running_requests)


def _config(settings: Settings) -> Config:
    return Config.read(Path(settings.model), read_overrides(settings.json_model_override_args))


def _check_pages(page_size: int, kv_tokens: int | None) -> None:
    if page_size.bit_count() != 1:
        raise StartError(f"--page-size must be a power of two, not {page_size}")
    if kv_tokens is not None and kv_tokens < page_size:
        raise StartError(f"--kv-tokens {kv_tokens} is less than one page of {page_size} tokens")


def _context_length(settings: Settings, max_positions: int, is_embedding: bool) -> int:
    asked = settings.context_length
    if asked is not None and asked > max_positions:
        raise StartError(
            f"--context-length {asked} is beyond the model's {max_positions} positions; to go further, set "
            "rope_scaling or max_position_embeddings with --json-model-override-args"
        )
    return asked or (trained_length(Path(settings.model), max_positions) if is_embedding else max_positions)


def _prepare_device(settings: Settings) -> tuple[torch.device, torch.dtype, int]:
    device = pick_device(settings.device)
    dtype = pick_dtype(settings.dtype, device)
    threads = settings.threads or usable_cores()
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
    settings: Settings, architecture: Architecture, context_length: int, dtype: torch.dtype, device: torch.device
) -> BatchBuilder:
    heads, kv_heads, head_dim = architecture.heads, architecture.kv_heads, architecture.head_dim
    exact, fp8_cache, on_gpu = settings.deterministic, settings.kv_cache_dtype != "auto", device.type == "cuda"
    # FlashInfer's graphs have a fixed number of sequences, which a mixed step has not.
    mixed_graphs = on_gpu and "flashinfer" not in chosen_backends(settings).values()
    try:
        geometry = Geometry(heads, kv_heads, head_dim, settings.page_size, dtype, exact, fp8_cache)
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


def _number_format(weights: Weights, pool_dtype: torch.dtype) -> str:
    parts = [str(weights.dtype).removeprefix("torch."), weights.fp8 and "fp8 products", pool_dtype == FP8 and "fp8 KV"]
    return ", ".join(part for part in parts if isinstance(part, str))


def _check_weights_fit(size_bytes: int, dtype: torch.dtype, device: torch.device) -> None:
    """A host would grant the memory and then kill the process as it filled, with no message."""
    room_bytes = _memory(device, 0, 0).free_bytes
    if size_bytes > room_bytes:
        raise StartError(
            f"out of memory: the weights need {gibibytes(size_bytes)} in {dtype}, but "
            f"{device} has {gibibytes(room_bytes)} free"
        )


def _slots_that_fit(
    settings: Settings, architecture: Architecture, weight_bytes: int, dtype: torch.dtype, device: torch.device
) -> int:
    """The bytes of the adapters' slots. Call it before the weights are on the device."""
    size_bytes = slot_bytes(adapter_layout(settings, architecture, dtype, device), settings.max_loras_per_batch)
    if size_bytes and size_bytes > (room_bytes := _memory(device, 0, 0).free_bytes - weight_bytes):
        raise StartError(
            f"out of memory: the adapters' slots need {gibibytes(size_bytes)}, but the weights leave "
            f"{gibibytes(room_bytes)}; lower --max-loras-per-batch or --max-lora-rank, or name --lora-target-modules"
        )
    return size_bytes


def _memory(device: torch.device, weight_bytes: int, step_bytes: int) -> Memory:
    if device.type == "cpu":
        total_bytes = host_memory_bytes()
        return Memory(False, total_bytes, total_bytes - weight_bytes, weight_bytes, step_bytes)
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return Memory(True, total_bytes, free_bytes, weight_bytes, step_bytes + GPU_OVERHEAD_BYTES)


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOMEM, errno.ENOSPC)
    # torch's CPU allocator, CUDA and cuBLAS all raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
