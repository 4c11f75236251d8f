"""How the nodes of `baton up` share one machine: its GPUs, cores and memory."""

import importlib.metadata
import re
from collections import Counter
from dataclasses import dataclass, replace

from baton.cli.footprint import UNKNOWN_SHAPE, context_tokens, rank_parameters, rank_token_numbers
from baton.cluster.errors import StartError
from baton.cluster.machine import gpu_count, host_memory_bytes, usable_cores
from baton.cluster.ranks import ranks_of, ranks_on_host
from baton.cluster.settings import Settings
from baton.engine.memory import gibibytes

GPU_FRACTION = 0.85
# Each further process on a GPU needs room for its own context, graphs and activations.
EXTRA_NODE_GPU_FRACTION = 0.04
CPU_FRACTION = 0.25
# A node beside a GPU only schedules and launches.
MAX_GPU_NODE_THREADS = 4


@dataclass(frozen=True)
class Machine:
    cores: int
    memory_bytes: int
    gpus: int


def this_machine(device: str) -> Machine:
    has_cuda = not importlib.metadata.version("torch").endswith("+cpu")
    wants_gpu = device.startswith("cuda") or (device == "auto" and has_cuda)
    return Machine(usable_cores(), host_memory_bytes(), gpu_count() if wants_gpu else 0)


def nodes_of(settings: Settings) -> list[Settings]:
    """Each node with its replica and its number of ranks, prefill nodes first."""
    roles = (settings.prefill, settings.prefill_tp_size), (settings.decode, settings.decode_tp_size)
    return [
        replace(settings, tp_size=tp_size or settings.tp_size, dp_rank=replica)
        for count, tp_size in roles
        for replica in range(settings.dp_size)
        for _ in range(count)
    ]


def tp_sizes(settings: Settings) -> list[int]:
    """Each that some node has."""
    return sorted({node.tp_size for node in nodes_of(settings)})


def size_nodes(settings: Settings, machine: Machine) -> list[Settings]:
    """`nodes_of`, with a first device, and threads and memory for each rank. What the user set stays as it is."""
    placed = place_nodes(nodes_of(settings), machine.gpus)
    sharers = Counter(device for node in placed for device in devices_of(node))
    if settings.kv_host_tokens and len(placed) > 1:
        _check_host_tiers(settings, len(placed), "cpu" in sharers, machine.memory_bytes)
    threads = max(1, machine.cores // sharers.total())
    nodes = []
    for node in placed:
        on_cpu, sharing = node.device == "cpu", max(sharers[device] for device in devices_of(node))
        if settings.threads is None:
            node = replace(node, threads=threads if on_cpu else min(threads, MAX_GPU_NODE_THREADS))
        # A node that has its devices to itself sizes its own pool.
        if sharing > 1 and settings.kv_tokens is settings.mem_fraction_static is None:
            share = _cpu_share(node, sharing, machine.memory_bytes) if on_cpu else _gpu_share(sharing)
            node = replace(node, mem_fraction_static=share and max(0.001, round(share, 4)))
        nodes.append(node)
    return nodes


def devices_of(node: Settings) -> list[str]:
    """One for each of a sized node's ranks on this host."""
    if (first := _gpu_index(node.device)) is None:
        return [node.device] * ranks_on_host(node)
    return [f"cuda:{first + rank}" for rank in range(ranks_on_host(node))]


def describe_sizing(nodes: list[Settings], machine: Machine) -> list[str]:
    lines = []
    for node, count in Counter(replace(node, dp_rank=0) for node in nodes).items():
        flags = f"--threads {node.threads}"
        if node.mem_fraction_static is not None and node.kv_tokens is None:
            flags += f" --mem-fraction-static {node.mem_fraction_static:g}"
        if (ranks := ranks_of(node)) > 1:
            flags += f" for each of its {ranks} ranks"
        place = f"the CPU ({machine.cores} cores)" if node.device == "cpu" else ", ".join(devices_of(node))
        line = f"1 node has {place}, with {flags}" if count == 1 else f"{count} nodes share {place}, each with {flags}"
        if count > 1 and node.device != "cpu":
            line += "; they take turns on it, so --prefill 0 --decode 1 with an --itl-target is faster"
        lines.append(line)
    return lines


def place_nodes(nodes: list[Settings], gpus: int) -> list[Settings]:
    """Nodes take the GPUs in turn, and start again from the first where too few are left."""
    placed, next_gpu = [], 0
    for node in nodes:
        device, ranks = node.device, ranks_on_host(node)
        if device in ("auto", "cuda") and gpus:
            first = next_gpu if next_gpu + ranks <= gpus else 0
            device, next_gpu = f"cuda:{first}", first + ranks
        if ranks > 1 and gpus and (index := _gpu_index(device)) is not None and index + ranks > gpus:
            raise StartError(
                f"a node with --tp-size {node.tp_size} and --pp-size {node.pp_size} needs {ranks} GPUs from {device} "
                f"on, one for each rank, but this machine shows {gpus}; use fewer ranks, or --device cpu"
            )
        placed.append(replace(node, device="cpu" if device == "auto" else device))
    return placed


def _gpu_index(device: str) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"cuda:([0-9]{1,4})", device)) else None


def _check_host_tiers(settings: Settings, nodes: int, on_cpu: bool, memory_bytes: int) -> None:
    """Each node checks its own, but cannot know of the others. A host tier holds whole pages."""
    wide = settings.dtype == "float32" or (settings.dtype == "auto" and on_cpu)
    try:
        token_numbers = rank_token_numbers(replace(settings, tp_size=1, pp_size=1))
    except UNKNOWN_SHAPE:
        return
    token_bytes = token_numbers * (1 if settings.kv_cache_dtype != "auto" else 4 if wide else 2)
    if (size_bytes := nodes * settings.kv_host_tokens * token_bytes) > memory_bytes:
        raise StartError(
            f"--kv-host-tokens {settings.kv_host_tokens} for each of {nodes} nodes needs {gibibytes(size_bytes)}, "
            f"but this machine has {gibibytes(memory_bytes)}"
        )


def _gpu_share(nodes: int) -> float:
    return max(GPU_FRACTION - EXTRA_NODE_GPU_FRACTION * (nodes - 1), 0.01) / nodes


def _cpu_share(node: Settings, ranks: int, memory_bytes: int) -> float | None:
    """An equal part of the default, raised where the weights would leave no room for one full context."""
    value_bytes = 4 if node.dtype in ("auto", "float32") else 2
    try:
        weight_bytes = rank_parameters(node) * value_bytes
        context_bytes = context_tokens(node) * rank_token_numbers(node) * value_bytes
    except UNKNOWN_SHAPE:
        return None  # the node names what is wrong with the config, or knows a shape that we do not
    spare_bytes = memory_bytes / ranks - weight_bytes
    if spare_bytes <= 0:
        return None  # the node, which knows the true size, says whether the model fits
    return max(CPU_FRACTION / ranks, (weight_bytes + min(context_bytes, spare_bytes / 2)) / memory_bytes)
