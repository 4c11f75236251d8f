"""The doctor's checks of the device, the model and the memory. They use a node's own code, and load no weights."""

import contextlib
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from baton.cli.findings import Finding
from baton.cli.hub import WEIGHTS_FILE, WEIGHTS_INDEX, resolve_model, with_draft_folder
from baton.cli.sizing import devices_of, nodes_of, place_nodes, size_nodes, this_machine, tp_sizes
from baton.cluster.errors import StartError
from baton.cluster.machine import gpu_count, host_memory_bytes, usable_cores
from baton.cluster.model_files import has_tokenizer
from baton.cluster.ranks import ranks_of
from baton.cluster.settings import Settings
from baton.engine.device import pick_device, pick_dtype
from baton.engine.memory import gibibytes
from baton.engine.planning import Forecast, check_architecture, check_checkpoint, forecast

SAVE_MEMORY = (
    "Lower --kv-tokens, --kv-host-tokens or --mem-fraction-static, start fewer nodes (--prefill 0), use --dtype "
    "bfloat16 or a smaller model, or free the device."
)


def check_machine(settings: Settings) -> Iterator[Finding]:
    yield (device := _check_device(settings))
    if device.status == "fault":
        settings = replace(settings, device="cpu")  # the model can still be checked
    found = yield from _check_model(settings)
    if found is None or device.status == "fault":
        free = f"the host has {gibibytes(_free_bytes(torch.device('cpu')))} free of {gibibytes(host_memory_bytes())}"
        yield Finding("memory", "skipped", free, "Whether that is enough depends on a usable MODEL and device.")
    else:
        yield from _check_memory(*found)
    if settings.kv_store and not settings.url:
        yield _check_store(Path(settings.kv_store).expanduser().absolute())


def _check_device(settings: Settings) -> Finding:
    try:
        device = pick_device(settings.device)
        ones = torch.ones(16, 16, dtype=pick_dtype(settings.dtype, device), device=device)
        if (total := (ones @ ones)[0, 0].item()) != 16:
            raise StartError(f"{device} adds 16 ones up to {total}")
        if device.type == "cuda":
            place_nodes(nodes_of(settings), torch.cuda.device_count())
    except (StartError, RuntimeError) as error:
        fix = "Pass --device cpu, or check nvidia-smi, CUDA_VISIBLE_DEVICES and that torch is a CUDA build."
        return Finding("device", "fault", str(error).splitlines()[0], fix)
    if device.type == "cuda":
        return Finding(
            "device", "ok", f"{device} is an {torch.cuda.get_device_name(device)}; torch {torch.__version__}"
        )
    kind = torch.backends.cpu.get_cpu_capability()
    detail = f"the CPU, with {usable_cores()} cores ({kind}); torch {torch.__version__}"
    if settings.device == "auto" and gpu_count():
        return Finding("device", "warning", f"{detail} cannot use this machine's GPU", "Install a CUDA build of torch.")
    return Finding("device", "ok", detail)


def _check_model(settings: Settings) -> Generator[Finding, None, tuple[Settings, dict[int, int]] | None]:
    """Returns the settings with the model's folder, and for each --tp-size the bytes of a rank's weights."""
    name, draft = settings.model, settings.speculative_draft_model_path
    if not name:
        yield Finding("model", "skipped", "no MODEL was given", "Run `baton doctor MODEL`.")
        return None
    try:
        with contextlib.redirect_stdout(sys.stderr):  # which tells of a download
            folder = resolve_model(name, settings.revision, with_weights=False, is_embedding=settings.is_embedding)
            settings = with_draft_folder(settings, with_weights=False)
        is_here, settings = _is_here(name, folder), replace(settings, model=str(folder))
        for size in tp_sizes(settings):
            check_architecture(replace(settings, tp_size=size))
        checked = settings if is_here else replace(settings, load_format="dummy")
        weight_bytes = {size: check_checkpoint(replace(checked, tp_size=size)) for size in tp_sizes(settings)}
    except StartError as error:
        fix = (
            "Name a folder or a Hugging Face model with config.json and whole safetensors files of a supported family."
        )
        yield Finding("model", "fault", str(error), fix)
        return None
    state = "random" if settings.load_format == "dummy" else "whole" if is_here else "yet to be downloaded"
    detail = f"{name} is supported; its weights are {state}, and take {gibibytes(max(weight_bytes.values()))}"
    if max(map(ranks_of, nodes_of(settings))) > 1:
        detail += " on the fullest rank"
    if has_tokenizer(folder):
        yield Finding("model", "ok", detail)
    else:
        yield Finding(
            "model", "warning", f"{detail}; with no tokenizer it serves token ids only", "Add tokenizer.json."
        )
    if not (is_here and (draft is None or _is_here(draft, Path(str(settings.speculative_draft_model_path))))):
        settings = replace(settings, load_format="dummy")  # so that a drafter is sized without its files
    return settings, weight_bytes


def _is_here(name: str, folder: Path) -> bool:
    """Whether no weights are left to download."""
    return Path(name).expanduser().is_dir() or any((folder / file).exists() for file in (WEIGHTS_FILE, WEIGHTS_INDEX))


def _check_memory(settings: Settings, weight_bytes: dict[int, int]) -> Iterator[Finding]:
    if settings.url:
        yield Finding("memory", "skipped", "a running cluster holds its memory already", "Leave --url out.")
        return
    ranks_on: defaultdict[str, Counter[Forecast]] = defaultdict(Counter)
    try:
        nodes = size_nodes(settings, this_machine(settings.device))
        for node, count in Counter(replace(node, dp_rank=0) for node in nodes).items():
            each = forecast(node, weight_bytes[node.tp_size])
            _check_tiers(settings, each)
            for name in devices_of(node):
                ranks_on[name][each] += count
        findings = [_check_room(name, ranks) for name, ranks in ranks_on.items()]
    except StartError as error:
        findings = [Finding("memory", "fault", str(error), SAVE_MEMORY)]
    yield from findings


def _check_room(name: str, ranks: Counter[Forecast]) -> Finding:
    device = pick_device(name)
    free_bytes, weight_bytes = _free_bytes(device), sum(each.weight_bytes for each in ranks.elements())
    needs = ", and ".join(f"{count} x {_describe(each)}" for each, count in ranks.items())
    detail = f"{name} has {gibibytes(free_bytes)} free, for {needs}"
    if weight_bytes + sum(each.pool_bytes for each in ranks.elements()) > free_bytes:
        # A CPU's pool takes memory only as it fills, so such a node starts, and is killed under load.
        is_fatal = device.type == "cuda" or weight_bytes > free_bytes
        return Finding("memory", "fault" if is_fatal else "warning", f"{detail}, which is too little", SAVE_MEMORY)
    if (least := min(ranks, key=lambda each: each.kv_tokens)).kv_tokens < least.context_length:
        fix = "Raise --kv-tokens or --mem-fraction-static, or lower --context-length."
        return Finding("memory", "warning", f"{detail}, less than one context of {least.context_length:,}", fix)
    return Finding("memory", "ok", detail)


def _describe(rank: Forecast) -> str:
    pool = f" and {gibibytes(rank.pool_bytes)} of KV ({rank.kv_tokens:,} tokens)" if rank.kv_tokens else ""
    return f"{gibibytes(rank.weight_bytes)} of weights{pool}"


def _check_tiers(settings: Settings, node: Forecast) -> None:
    if not node.kv_tokens and (settings.kv_host_tokens or settings.kv_store):
        raise StartError("an encoder keeps no KV, so it has no use for --kv-host-tokens or --kv-store")
    if settings.kv_host_tokens * node.pool_bytes > node.kv_tokens * host_memory_bytes():
        raise StartError(f"--kv-host-tokens {settings.kv_host_tokens} needs more memory than this machine has")


def _check_store(folder: Path) -> Finding:
    """It makes no folder, since the nodes must own it, and they may run as another user."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding("store", "fault", f"{nearest} is not a folder that can be written", "Choose another --kv-store.")
    return Finding("store", "ok", f"{folder} has {gibibytes(psutil.disk_usage(str(nearest)).free)} free")


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min(host_memory_bytes(), psutil.virtual_memory().available)
