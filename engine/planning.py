"""What a node will load and how much memory that takes, worked out before any weight is read."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from baton.cluster.errors import StartError
from baton.cluster.machine import host_memory_bytes
from baton.cluster.model_files import read_overrides
from baton.cluster.ranks import ranks_on_host
from baton.cluster.settings import Settings
from baton.engine.adapters import adapter_layout, refuse_adapters, slot_bytes
from baton.engine.device import pick_device, pick_dtype
from baton.engine.embedding import trained_length
from baton.engine.graphs import MOST_MIXED_ROWS
from baton.engine.memory import Memory, PoolSizer, gibibytes
from baton.engine.speculation.planning import plan_shadow
from baton.kernels.fp8 import FP8
from baton.models import integers
from baton.models.bert import BertConfig
from baton.models.checkpoint import open_weights
from baton.models.config import Config, ModelError
from baton.models.cuts import Cut, count_experts, cut_tensors
from baton.models.lora import AdapterLayout
from baton.models.media import encoder_activations
from baton.models.quantisation import block_inputs
from baton.models.registry import Architecture, is_encoder, read_architecture, read_encoder
from baton.models.shard import Shard
from baton.models.weights import Weights, is_projection

Progress = Callable[[str], None]

CHUNK_TOKENS = {"cpu": 512, "cuda": 8192}
# Graphs, cuBLAS's workspaces and the code of kernels.
GPU_OVERHEAD_BYTES = 2**30


class Forecast(NamedTuple):
    """What a node's fullest rank would take of its device."""

    # With the adapters' slots.
    weight_bytes: int
    pool_bytes: int
    kv_tokens: int
    context_length: int


def check_architecture(settings: Settings) -> None:
    """Raises StartError if config.json alone shows that the model cannot be served."""
    try:
        config = read_config(settings)
        if is_encoder(config):
            read_encoder(config)
            refuse_ranks(settings, "an encoder")
        else:
            architecture = read_architecture(config, settings.is_embedding)
            for shard in first_ranks(settings):
                cuts_of(architecture, shard, settings.deterministic)
            _check_roles_round_alike(settings, architecture)
    except ModelError as error:
        raise StartError(str(error)) from error


def rounds_by_layout(settings: Settings, architecture: Architecture) -> bool:
    """Whether --deterministic holds only among nodes of one --tp-size and --ep-size."""
    return settings.deterministic and count_experts(architecture.tensor_shapes()) > 0


def _check_roles_round_alike(settings: Settings, architecture: Architecture) -> None:
    sizes = settings.prefill_tp_size, settings.decode_tp_size
    differ = len({size or settings.tp_size for size in sizes}) > 1
    if differ and settings.prefill and settings.decode and rounds_by_layout(settings, architecture):
        raise StartError(
            "cannot keep --deterministic: a model with experts rounds differently at each --tp-size, so "
            "--prefill-tp-size and --decode-tp-size must be equal"
        )


def first_ranks(settings: Settings) -> list[Shard]:
    """Of each stage. They hold at least as much as its others."""
    return [Shard(0, settings.tp_size, stage, settings.pp_size, settings.ep_size) for stage in range(settings.pp_size)]


def refuse_ranks(settings: Settings, model: str) -> None:
    for flag, size in ("--tp-size", settings.tp_size), ("--pp-size", settings.pp_size), ("--ep-size", settings.ep_size):
        if size > 1:
            raise StartError(f"cannot use {flag} {size} with {model}; start more nodes instead")


def cuts_of(architecture: Architecture, shard: Shard, exact: bool = False) -> dict[str, Cut]:
    counts = architecture.layers, architecture.heads, architecture.kv_heads
    return cut_tensors(architecture.tensor_shapes(), shard, *counts, exact)


def pool_shape(
    architecture: Architecture, shard: Shard, pages: int, page_size: int, draft_layers: int = 0
) -> tuple[int, ...]:
    """Rank 0 holds a drafter's layers with all their heads, so each takes the room of several of its own."""
    parts, kv_heads, *page = architecture.page_shape(page_size)
    own_heads = len(shard.kv_heads(kv_heads))
    further_layers = draft_layers * kv_heads // own_heads if shard.leads else 0
    return len(shard.layers(architecture.layers)) + further_layers, pages, parts, own_heads, *page


def architecture_of(settings: Settings) -> Architecture:
    try:
        return read_architecture(read_config(settings), settings.is_embedding)
    except ModelError as error:
        raise StartError(str(error)) from error


def check_checkpoint(settings: Settings) -> int:
    """The bytes of the fullest rank's weights. Raises StartError if the config or the files' headers are at fault."""
    device = pick_device(settings.device)
    try:
        config, dtype = read_config(settings), pick_dtype(settings.dtype, device)
        if not is_encoder(config):
            opened = partial(decoder_weights, settings, architecture_of(settings), dtype, device, lambda _: None)
            return max(opened(shard).size_bytes for shard in first_ranks(settings))
        return encoder_weights(settings, read_encoder(config), dtype, device, lambda _: None).size_bytes
    except ModelError as error:
        raise StartError(str(error)) from error


def forecast(settings: Settings, weight_bytes: int) -> Forecast:
    """Sizes the pool as a start would, and loads nothing. Raises StartError where that start would."""
    check_pages(settings.page_size, settings.kv_tokens)
    device, ranks = pick_device(settings.device), ranks_on_host(settings)
    check_weights_fit(weight_bytes, dtype := pick_dtype(settings.dtype, device), device, ranks)
    if is_encoder(read_config(settings)):
        refuse_adapters(settings, "an encoder")
        return Forecast(weight_bytes, 0, 0, 0)
    architecture, stages = architecture_of(settings), first_ranks(settings)
    layout = adapter_layout(settings, architecture, dtype, device)
    own_layout = layout and layout.part(cuts_of(architecture, stages[0], settings.deterministic))  # has most layers
    weight_bytes += slots_that_fit(settings, own_layout, weight_bytes)
    context_length = context_length_of(settings, architecture.max_positions, settings.is_embedding)
    if drafter := plan_shadow(settings, architecture, dtype):
        weight_bytes += drafter.size_bytes(device, step_tokens(settings, context_length, device)[1])
    working_bytes = step_bytes(settings, architecture, context_length, dtype, device)
    memory = device_memory(device, 0, working_bytes, ranks).after(weight_bytes)
    draft_layers = drafter.pool_layers if drafter else 0
    sizers = (pool_sizer(settings, architecture, context_length, dtype, each, draft_layers) for each in stages)
    sizer = max(sizers, key=lambda each: each.page_bytes)
    pages = sizer.pages(memory, settings.kv_tokens, settings.mem_fraction_static)
    return Forecast(weight_bytes, pages * sizer.page_bytes, pages * settings.page_size, context_length)


def decoder_weights(
    settings: Settings,
    architecture: Architecture,
    dtype: torch.dtype,
    device: torch.device,
    progress: Progress,
    shard: Shard,
) -> Weights:
    shapes, tied = architecture.tensor_shapes(), architecture.tied_tensors()
    fp8 = settings.quantization == "fp8" or architecture.fp8
    rounded = settings.quantization if settings.quantization in integers.FORMATS else ""
    rename, cuts = architecture.tensor_name, cuts_of(architecture, shard, settings.deterministic)
    blocks = block_inputs(read_config(settings)) if architecture.fp8 else 0
    return open_weights(
        _source(settings), shapes, tied, dtype, device, progress, fp8, rename, shard, cuts, rounded, blocks
    )


def encoder_weights(
    settings: Settings, config: BertConfig, dtype: torch.dtype, device: torch.device, progress: Progress
) -> Weights:
    return open_weights(
        _source(settings), config.tensor_shapes(), {}, dtype, device, progress, rename=config.tensor_name
    )


def _source(settings: Settings) -> Path | None:
    return None if settings.load_format == "dummy" else Path(settings.model)


def step_tokens(settings: Settings, context_length: int, device: torch.device) -> tuple[int, int]:
    """The most prompt tokens in a step, and the most of any kind."""
    chunk_tokens, max_rows = settings.chunked_prefill_size or CHUNK_TOKENS[device.type], settings.max_running_requests
    return chunk_tokens, min(chunk_tokens + max_rows, max_rows * context_length)


def step_bytes(
    settings: Settings, architecture: Architecture, context_length: int, dtype: torch.dtype, device: torch.device
) -> int:
    _, max_tokens = step_tokens(settings, context_length, device)
    live_tokens = max_tokens + (min(max_tokens, MOST_MIXED_ROWS) if device.type == "cuda" else 0)  # graphs keep theirs
    logits = 3 * settings.max_running_requests * architecture.vocab_size
    # Twice what a step keeps alive, since the allocator's blocks never fit exactly.
    numbers = live_tokens * architecture.activations_per_token() + logits
    if device.type == "cuda" and (settings.quantization in integers.FORMATS or architecture.fp8):
        # A long step widens one narrow matrix at a time, with gate and up as one.
        shapes = architecture.tensor_shapes()
        numbers += 2 * max(math.prod(shapes[name]) for name in filter(is_projection, shapes))
    return (2 * numbers + encoder_activations(architecture, context_length)) * dtype.itemsize


def pool_dtype_of(settings: Settings, dtype: torch.dtype) -> torch.dtype:
    return dtype if settings.kv_cache_dtype == "auto" else FP8


def pool_sizer(
    settings: Settings,
    architecture: Architecture,
    context_length: int,
    dtype: torch.dtype,
    shard: Shard,
    draft_layers: int = 0,
) -> PoolSizer:
    page_numbers = math.prod(pool_shape(architecture, shard, 1, settings.page_size, draft_layers))
    page_bytes = page_numbers * pool_dtype_of(settings, dtype).itemsize
    return PoolSizer(settings.page_size, page_bytes, context_length, settings.max_running_requests)


def read_config(settings: Settings) -> Config:
    return Config.read(Path(settings.model), read_overrides(settings.json_model_override_args))


def check_pages(page_size: int, kv_tokens: int | None) -> None:
    if page_size.bit_count() != 1:
        raise StartError(f"--page-size must be a power of two, not {page_size}")
    if kv_tokens is not None and kv_tokens < page_size:
        raise StartError(f"--kv-tokens {kv_tokens} is less than one page of {page_size} tokens")


def context_length_of(settings: Settings, max_positions: int, is_embedding: bool) -> int:
    asked = settings.context_length
    if asked is not None and asked > max_positions:
        raise StartError(
            f"--context-length {asked} is beyond the model's {max_positions} positions; to go further, set "
            "rope_scaling or max_position_embeddings with --json-model-override-args"
        )
    return asked or (trained_length(Path(settings.model), max_positions) if is_embedding else max_positions)


def check_weights_fit(size_bytes: int, dtype: torch.dtype, device: torch.device, ranks: int = 1) -> None:
    """A host would grant the memory and then kill the process as it filled, with no message."""
    room_bytes = device_memory(device, 0, 0, ranks).free_bytes
    if size_bytes > room_bytes:
        raise StartError(
            f"out of memory: the weights need {gibibytes(size_bytes)} in {dtype}, but "
            f"{device} has {gibibytes(room_bytes)} free{' for each rank' if ranks > 1 else ''}"
        )


def slots_that_fit(settings: Settings, layout: AdapterLayout | None, weight_bytes: int) -> int:
    """The bytes of the adapters' slots. Call it before the weights are on the device."""
    size_bytes = slot_bytes(layout, settings.max_loras_per_batch)
    room_bytes = device_memory(layout.device, 0, 0, ranks_on_host(settings)).free_bytes - weight_bytes if layout else 0
    if size_bytes > room_bytes:
        raise StartError(
            f"out of memory: the adapters' slots need {gibibytes(size_bytes)}, but the weights leave "
            f"{gibibytes(room_bytes)}; lower --max-loras-per-batch or --max-lora-rank, or name --lora-target-modules"
        )
    return size_bytes


def device_memory(device: torch.device, weight_bytes: int, step_bytes: int, ranks: int = 1) -> Memory:
    """For one of the `ranks` on this host. They share a CPU's memory, and each has a GPU of its own."""
    if device.type == "cpu":
        total_bytes = host_memory_bytes()
        return Memory(False, total_bytes, total_bytes // ranks - weight_bytes, weight_bytes, step_bytes, ranks)
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return Memory(True, total_bytes, free_bytes, weight_bytes, step_bytes + GPU_OVERHEAD_BYTES)
