"""Each head's own small product on the CPU, summed in an order that no batch changes."""

from baton.kernels.vectors_cpu import Array, kernel, multiply_add


@kernel("void(f4[:, :, :], f4[:, :, ::1], f4[:, :, ::1])")
def add_products(x: Array, weights: Array, out: Array) -> None:
    """x is [rows, heads, in], weights [heads, in, out], and out [rows, heads, out]."""
    heads, inputs, outputs = weights.shape
    for head in range(heads):
        for row in range(len(x)):
            sums = out[row, head]
            for i in range(inputs):
                value, line = x[row, head, i], weights[head, i]
                for j in range(outputs):
                    sums[j] = multiply_add(value, line[j], sums[j])
