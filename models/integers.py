"""Rounds a wide matrix to int8 or int4, through torchao."""

import logging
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


def quieten_torchao() -> None:
    """Call it before the import."""
    os.environ.setdefault("TORCHAO_FORCE_SKIP_LOADING_SO_FILES", "1")  # its kernels, which are not used
    for name in ("torchao", "torch.utils._pytree"):  # their warnings at import are nothing that a user can act on
        logging.getLogger(name).setLevel(logging.ERROR)


def round_to_integers(weight: Tensor, quantization: str) -> Narrow:
    """int8 is symmetric, with a scale for each output. int4 has a scale and a zero for each group of inputs."""
    quieten_torchao()
    from torchao.quantization import IntxUnpackedToInt8Tensor, MappingType

    if quantization == "int8":
        rounded = IntxUnpackedToInt8Tensor.from_hp(weight, (1, weight.shape[1]), torch.int8)
        return Narrow(rounded.qdata, rounded.scale, weight.shape[1])
    int4 = torch.int4  # type: ignore[attr-defined]
    rounded = IntxUnpackedToInt8Tensor.from_hp(weight, (1, INT4_GROUP), int4, mapping_type=MappingType.ASYMMETRIC)
    return Narrow(rounded.qdata, rounded.scale, INT4_GROUP, rounded.zero_point)
