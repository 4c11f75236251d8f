"""The device that a node computes on."""

import importlib.util
import re

import torch

from baton.cluster.errors import StartError


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", name):
        raise StartError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
        raise StartError(f"cannot use --device {name}: {cause}")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise StartError(f"cannot use --device {name}: the last visible GPU is cuda:{count - 1}")
    if importlib.util.find_spec("triton") is None:
        raise StartError("a GPU needs the package triton, which is not installed; install it or pass --device cpu")
    return torch.device("cuda", index)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]
