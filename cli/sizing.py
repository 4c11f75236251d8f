"""How the nodes of `baton up` share one machine: its GPUs, cores and memory."""

import importlib.metadata
import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from baton.cluster.errors import StartError
from baton.cluster.machine import gpu_count, host_memory_bytes, usable_cores
from baton.cluster.model_files import read_json_object
from baton.cluster.settings import Settings
from baton.engine.lora_flags import lora_enabled, target_modules
from baton.engine.memory import gibibytes

GPU_FRACTION = 0.85
# Each further process on a GPU needs room for its own context, graphs and activations.
EXTRA_NODE_GPU_FRACTION = 0.04
CPU_FRACTION = 0.25
# A node beside a GPU only schedules and launches.
MAX_GPU_NODE_THREADS = 4
UNKNOWN_SHAPE = (KeyError, TypeError, ValueError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Machine:
    cores: int
    memory_bytes: int
    gpus: int


def this_machine(device: str) -> Machine:
    wants_gpu = device == "cuda" or (device == "auto" and not importlib.metadata.version("torch").endswith("+cpu"))
    return Machine(usable_cores(), host_memory_bytes(), gpu_count() if wants_gpu else 0)


def size_nodes(settings: Settings, machine: Machine) -> list[Settings]:
    """Each node's settings, prefill nodes first. What the user set stays as it is."""
    count = settings.prefill + settings.decode
    if settings.device in ("auto", "cuda") and machine.gpus:
        devices = [f"cuda:{index % machine.gpus}" for index in range(count)]
    else:
        devices = ["cpu" if settings.device == "auto" else settings.device] * count
    if settings.kv_host_tokens and count > 1:
        _check_host_tiers(settings, count, devices[0] == "cpu", machine.memory_bytes)
    threads = max(1, machine.cores // count)
    nodes = []
    for device in devices:
        node = replace(settings, device=device)
        if settings.threads is None:
            node = replace(node, threads=threads if device == "cpu" else min(threads, MAX_GPU_NODE_THREADS))
        # A node that has its device to itself sizes its own pool.
        if (sharing := devices.count(device)) > 1 and settings.kv_tokens is settings.mem_fraction_static is None:
            share = _cpu_share(settings, sharing, machine.memory_bytes) if device == "cpu" else _gpu_share(sharing)
            node = replace(node, mem_fraction_static=share and max(0.001, round(share, 4)))
        nodes.append(node)
    return nodes


def describe_sizing(nodes: list[Settings], machine: Machine) -> list[str]:
    lines = []
    for node, count in Counter(nodes).items():
        flags = f"--threads {node.threads}"
        if node.mem_fraction_static is not None and node.kv_tokens is None:
            flags += f" --mem-fraction-static {node.mem_fraction_static:g}"
        place = f"the CPU ({machine.cores} cores)" if node.device == "cpu" else node.device
        line = f"1 node has {place}, with {flags}" if count == 1 else f"{count} nodes share {place}, each with {flags}"
        if count > 1 and node.device != "cpu":
            line += "; they take turns on it, so --prefill 0 --decode 1 with an --itl-target is faster"
        lines.append(line)
    return lines


def _check_host_tiers(settings: Settings, nodes: int, on_cpu: bool, memory_bytes: int) -> None:
    """Each node checks its own, but cannot know of the others."""
    wide = settings.dtype == "float32" or (settings.dtype == "auto" and on_cpu)
    try:
        _, token_bytes = _footprint(replace(settings, context_length=1, dtype="float32" if wide else "bfloat16"))
    except UNKNOWN_SHAPE:
        return
    token_bytes //= 1 if settings.kv_cache_dtype == "auto" else 4 if wide else 2
    if (size_bytes := nodes * settings.kv_host_tokens * token_bytes) > memory_bytes:
        raise StartError(
            f"--kv-host-tokens {settings.kv_host_tokens} for each of {nodes} nodes needs {gibibytes(size_bytes)}, "
            f"but this machine has {gibibytes(memory_bytes)}"
        )


def _gpu_share(nodes: int) -> float:
    return max(GPU_FRACTION - EXTRA_NODE_GPU_FRACTION * (nodes - 1), 0.01) / nodes


def _cpu_share(settings: Settings, nodes: int, memory_bytes: int) -> float | None:
    """An equal part of the default, raised where the weights would leave no room for one full context."""
    try:
        weight_bytes, context_bytes = _footprint(settings)
    except UNKNOWN_SHAPE:
        return None  # the node names what is wrong with the config, or knows a shape that we do not
    spare_bytes = memory_bytes / nodes - weight_bytes
    if spare_bytes <= 0:
        return None  # the node, which knows the true size, says whether the model fits
    return max(CPU_FRACTION / nodes, (weight_bytes + min(context_bytes, spare_bytes / 2)) / memory_bytes)


def _footprint(settings: Settings) -> tuple[float, int]:
    """A slight overestimate of the bytes of a dense model's weights and adapter slots, and of one context's KV."""
    config = read_json_object(Path(settings.model, "config.json")) | json.loads(settings.json_model_override_args)
    hidden, layers, heads = (int(config[key]) for key in ("hidden_size", "num_hidden_layers", "num_attention_heads"))
    head_dim = int(config.get("head_dim") or hidden // heads)
    kv_heads = int(config.get("num_key_value_heads") or heads)
    layer = hidden * (2 * (heads + kv_heads) * head_dim + 3 * int(config["intermediate_size"]))
    # Tied embeddings count twice too, since a CPU keeps a packed copy for the output layer.
    parameters = layers * layer + 2 * hidden * int(config["vocab_size"])
    if lora_enabled(settings):
        q, kv, inner = heads * head_dim, kv_heads * head_dim, int(config["intermediate_size"])
        widths = {"q_proj": q, "k_proj": kv, "v_proj": kv, "o_proj": q}
        per_rank = sum(hidden + widths.get(name, inner) for name in target_modules(settings))
        parameters += settings.max_loras_per_batch * settings.max_lora_rank * layers * per_rank
    value_bytes = 4 if settings.dtype in ("auto", "float32") else 2
    context_tokens = settings.context_length or int(config["max_position_embeddings"])
    return 1.02 * parameters * value_bytes, context_tokens * layers * 2 * kv_heads * head_dim * value_bytes
