"""The gated activation of a Llama-style MLP."""

import numpy as np
import torch
from torch import Tensor


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where each row of [tokens, 2 * width] holds its gate and then its up."""
    if gate_up.ndim != 2 or gate_up.shape[1] % 2:
        raise ValueError(f"gate_up must be [tokens, 2 * width], not {list(gate_up.shape)}")
    if gate_up.is_cuda:
        from baton.kernels import activation_triton

        return activation_triton.silu_and_mul(gate_up)
    if gate_up.dtype == torch.float32:
        from baton.kernels import rows_cpu

        rows = gate_up.contiguous().numpy()
        out = np.empty((len(rows), rows.shape[1] // 2), np.float32)
        rows_cpu.silu_and_mul(rows, out)
        return torch.from_numpy(out)
    gate, up = gate_up.chunk(2, dim=1)
    wide = gate.float()
    # torch's silu rounds differently in its vector body and its scalar tail, so a row would depend on its batch.
    # Its exp takes one path for every element.
    return (wide / wide.neg().exp_().add_(1)).to(gate_up.dtype).mul_(up)
