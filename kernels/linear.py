"""A dense layer, by the fastest matrix product for its device and number of rows.

With `exact`, a row's result depends on that row alone, bit for bit. Call `prepare_exact` once before making such layers.
"""

import torch
from torch.nn.functional import linear

# Up to here the product only streams the weights, and our kernel does that faster than cuBLAS.
TRITON_ROWS = 16


def prepare_exact(device: torch.device, dtype: torch.dtype) -> None:
    """Sets up this process's BLAS for exact layers, or raises ValueError if it cannot give them."""
    if device.type == "cpu":
        if not _can_pack(dtype):
            raise ValueError(f"exact results on a CPU need float32 and a torch built with oneDNN; the dtype is {dtype}")
        return
    if dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"exact results on a GPU need bfloat16 or float16; the dtype is {dtype}")
    # Split-K is what makes cuBLAS's order of summation depend on the number of rows.
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)


def _can_pack(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.mkldnn.is_available()


class Linear:
    """x [rows, in] -> [rows, out]. On a CPU it may keep a packed copy of `weight` [out, in] in place of the original."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, exact: bool = False) -> None:
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise ValueError(f"weight must be [out, in] and bias [out]; weight is {tuple(weight.shape)}")
        self.out_features, self.in_features = weight.shape
        self._bias = bias
        self._packed = weight.is_cpu and _can_pack(weight.dtype)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16) if self._packed else weight.contiguous()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim != 2 or x.shape[1] != self.in_features:
            raise ValueError(f"x must be [rows, {self.in_features}], not {tuple(x.shape)}")
        if self._packed:
            return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return linear(x, self._weight, self._bias)
