"""The gated activation of a Llama-style MLP."""

from torch import Tensor


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """silu(gate) * up, where each row of [tokens, 2 * width] holds its gate and then its up."""
    if gate_up.ndim != 2 or gate_up.shape[1] % 2:
        raise ValueError(f"gate_up must be [tokens, 2 * width], not {list(gate_up.shape)}")
    if gate_up.is_cuda:
        from baton.kernels import activation_triton

        return activation_triton.silu_and_mul(gate_up)
    gate, up = gate_up.chunk(2, dim=1)
    wide = gate.float()
    # torch's silu rounds differently in its vector body and its scalar tail, so a row would depend on its batch.
    # Its exp takes one path for every element.
    return (wide / wide.neg().exp_().add_(1)).to(gate_up.dtype).mul_(up)
