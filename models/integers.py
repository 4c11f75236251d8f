"""Rounds a wide matrix to int8 or int4, through torchao."""

import os
from importlib.util import find_spec

import torch
from torch import Tensor

from baton.kernels.narrow import INT4_GROUP, Narrow
from baton.models.config import ModelError

FORMATS = ("int8", "int4")


def require_torchao(quantization: str) -> None:
    if find_spec("torchao") is None:
        raise ModelError(f"--quantization {quantization} needs torchao: install the extra, baton-serve[torchao]")


def round_to_integers(weight: Tensor, quantization: str) -> Narrow:
    """int8 is symmetric, with a scale for each output. int4 has a scale and a zero for each group of inputs."""
    os.environ.setdefault("TORCHAO_FORCE_SKIP_LOADING_SO_FILES", "1")  # its kernels, which warn where they do not load
    from torchao.quantization import IntxUnpackedToInt8Tensor, MappingType

    if quantization == "int8":
        rounded = IntxUnpackedToInt8Tensor.from_hp(weight, (1, weight.shape[1]), torch.int8)
        return Narrow(rounded.qdata, rounded.scale, weight.shape[1])
    rounded = IntxUnpackedToInt8Tensor.from_hp(weight, (1, INT4_GROUP), torch.int4, mapping_type=MappingType.ASYMMETRIC)
    return Narrow(rounded.qdata, rounded.scale, INT4_GROUP, rounded.zero_point)
