"""Which kernels a node's attention runs on."""

import importlib.util

import torch

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.kernels.attention_work import Geometry
from baton.kernels.batch import Library

PHASES = ("prefill", "decode")


def chosen_backends(settings: Settings) -> dict[str, str]:
    """By phase."""
    own = (settings.prefill_attention_backend, settings.decode_attention_backend)
    return {
        phase: settings.attention_backend if name == "auto" else name for phase, name in zip(PHASES, own, strict=True)
    }


def attention_libraries(
    settings: Settings, geometry: Geometry, device: torch.device, context_length: int, window: int | None
) -> list[Library]:
    """Our kernels take the work that these leave. `window` is the model's shortest sliding window."""
    backends = chosen_backends(settings)
    windowed = window is not None and window < context_length
    libraries: list[Library] = []
    for phase, name in backends.items():
        if name == "auto":
            continue
        flag = "--attention-backend" if name == settings.attention_backend else f"--{phase}-attention-backend"
        if obstacle := _obstacle(name, device, geometry, windowed):
            raise StartError(f"cannot use {flag} {name}: {obstacle}")
        if name == "flashinfer":
            from baton.kernels.attention_flashinfer import FlashInfer

            pages = settings.max_running_requests * -(-context_length // geometry.page_size)
            libraries.append(FlashInfer(geometry, device, phase == "prefill", pages))
    if backends["prefill"] == "auto" and device.type == "cuda" and not windowed and not geometry.latent:
        from baton.kernels import attention_cudnn

        if attention_cudnn.suits(geometry, device):
            libraries.append(attention_cudnn.CudnnChunks(device))
    return libraries


def _obstacle(name: str, device: torch.device, geometry: Geometry, windowed: bool) -> str | None:
    if device.type != "cuda":
        return "it needs a GPU, and this node computes on the CPU"
    if name == "triton":
        return None
    if geometry.latent:
        return "only the Triton kernels serve latent attention"
    if geometry.exact:
        return "only the Triton kernels keep --deterministic"
    if windowed:
        return "only the Triton kernels serve a sliding window that is shorter than --context-length"
    if importlib.util.find_spec("flashinfer") is None:
        return "FlashInfer is not installed; install baton-serve[flashinfer]"
    return None
