"""Times attention and the dense layers beside libraries' kernels and the hardware's limits.

A GPU runs the Llama-3.1-8B shape in bfloat16, and a CPU the SmolLM2-135M shape in float32. Each timing goes round
several layers, so that it measures memory and not a cache.
"""

import importlib.util
import random
import statistics
import time
from array import array
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from baton.bench.limits import copy_bandwidth, matmul_rate
from baton.kernels import fp8
from baton.kernels.attention import attention
from baton.kernels.attention_work import Geometry
from baton.kernels.batch import BatchBuilder, Library
from baton.kernels.linear import Linear, prepare_exact

PAGE_SIZE = 16
MOST_LAYERS = 32
RAGGED_DRAWS = 5
WORKING_SET_BYTES = {"cpu": 1 << 26, "cuda": 1 << 29}


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocab: int
    dtype: torch.dtype
    device: torch.device


class Span(NamedTuple):
    start: int
    end: int
    pages: "array[int]"


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median of several runs; on a GPU, of replays of a graph, which leaves Python out."""
    work()
    if device.type == "cpu":
        samples = []
        for _ in range(3):
            start = time.perf_counter()
            work()
            samples.append(time.perf_counter() - start)
        return statistics.median(samples)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events)) / 1e3


def layers_for(layer_bytes: int, device: torch.device) -> int:
    return max(2, min(MOST_LAYERS, WORKING_SET_BYTES[device.type] // layer_bytes))


def libraries_for(shape: Shape, mode: str, chunks: bool) -> list[Library]:
    if mode == "flashinfer":
        from baton.kernels.attention_flashinfer import FlashInfer

        geometry = Geometry(shape.heads, shape.kv_heads, shape.head_dim, PAGE_SIZE, shape.dtype, exact=False)
        return [FlashInfer(geometry, shape.device, chunks, most_graph_pages=1 << 16)]
    if mode == "with cudnn":
        from baton.kernels.attention_cudnn import CudnnChunks

        return [CudnnChunks(shape.device)]
    return []


def new_step(shape: Shape, contexts: list[int], tokens: int, mode: str) -> tuple[BatchBuilder, list[Span]]:
    """The last `tokens` of each context, in pages scattered over the pool."""
    counts = [-(-context // PAGE_SIZE) for context in contexts]
    tables = torch.randperm(sum(counts)).split(counts)
    spans = [Span(end - tokens, end, array("i", table.tolist())) for end, table in zip(contexts, tables, strict=True)]
    builder = BatchBuilder(
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        page_size=PAGE_SIZE,
        dtype=shape.dtype,
        device=shape.device,
        context_length=131072,
        graph_rows=len(spans),
        exact=mode == "exact",
        fp8_cache=mode == "fp8 KV",
        libraries=libraries_for(shape, mode, tokens > 1),
    )
    return builder, spans


def time_attention(shape: Shape, contexts: list[int], tokens: int, mode: str) -> float:
    builder, spans = new_step(shape, contexts, tokens, mode)
    pages = sum(len(span.pages) for span in spans)
    batch = builder.build(spans, pad_to=len(spans) if tokens == 1 else 0)
    cache = torch.empty(pages, 2, shape.kv_heads, PAGE_SIZE, shape.head_dim, dtype=shape.dtype, device="meta")
    pool = torch.randn(layers_for(cache.nbytes, shape.device), *cache.shape, dtype=shape.dtype, device=shape.device)
    pool = pool.to(batch.geometry.cache_dtype)
    q = torch.randn(len(spans) * tokens, shape.heads, shape.head_dim, dtype=shape.dtype, device=shape.device)
    return seconds(lambda: [attention(q, layer, batch) for layer in pool], shape.device) / len(pool)


def time_torch_attention(shape: Shape, contexts: list[int], tokens: int) -> float:
    """torch's own, on keys that lie in no pages and are padded to the longest context."""
    rows, longest = len(contexts), max(contexts)
    cache = torch.empty(2, rows, shape.kv_heads, longest, shape.head_dim, dtype=shape.dtype, device="meta")
    pool = torch.randn(layers_for(cache.nbytes, shape.device), *cache.shape, dtype=shape.dtype, device=shape.device)
    q = torch.randn(rows, shape.heads, tokens, shape.head_dim, dtype=shape.dtype, device=shape.device)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=tokens == longest, enable_gqa=True)
    return seconds(lambda: [attend(q, *layer) for layer in pool], shape.device) / len(pool)


def time_fp8_linear(shape: Shape, outputs: int, inputs: int, rows: int, by_torch: bool) -> float:
    weights = torch.randn(layers_for(outputs * inputs, shape.device), outputs, inputs, device=shape.device)
    x = fp8.quantise(torch.randn(rows, inputs, device=shape.device))
    layers = [fp8.Fp8Linear(fp8.quantise(weight), None, shape.dtype, exact=by_torch) for weight in weights]
    return seconds(lambda: [layer(x) for layer in layers], shape.device) / len(layers)


def time_linear(shape: Shape, outputs: int, inputs: int, rows: int, exact: bool | None) -> float:
    """Seconds for one product; by torch's own `linear` if `exact` is None."""
    count = layers_for(outputs * inputs * shape.dtype.itemsize, shape.device)
    weights = torch.randn(count, outputs, inputs, dtype=shape.dtype, device=shape.device)
    x = torch.randn(rows, inputs, dtype=shape.dtype, device=shape.device)
    if exact is None:
        return seconds(lambda: [torch.nn.functional.linear(x, weight) for weight in weights], shape.device) / count
    layers = [Linear(weight, exact=exact) for weight in weights]
    return seconds(lambda: [layer(x) for layer in layers], shape.device) / count


def report(name: str, times_s: dict[str, float], floor_s: float) -> None:
    cells = (f"{label} {time_s * 1e6:9.1f} us {floor_s / time_s:5.0%}" for label, time_s in times_s.items())
    print(f"{name:32}", *cells, sep="   ", flush=True)


def report_attention(shape: Shape, bandwidth: float, rate: float) -> None:
    large = shape.device.type == "cuda"
    rng = random.Random(0)
    cases: dict[str, tuple[list[int], int]] = {}
    for rows in (1, 8, 32, 128) if large else (1, 16):
        cases |= {f"decode {rows} x {context}": ([context] * rows, 1) for context in (128, 1024, 4096)}
        for draw in range(1, RAGGED_DRAWS + 1) if rows > 8 else ():
            cases[f"decode {rows} x ragged, draw {draw}"] = [int(2 ** rng.uniform(6, 13)) for _ in range(rows)], 1
    for tokens, context in ((512, 512), (512, 8192), (2048, 2048), (8192, 8192), (8192, 32768))[: 5 if large else 2]:
        cases[f"prefill {tokens} of {context}"] = [context], tokens
    for name, (contexts, tokens) in cases.items():
        read_bytes = sum(contexts) * 2 * shape.kv_heads * shape.head_dim * shape.dtype.itemsize
        operations = sum(4 * shape.heads * shape.head_dim * tokens * (end - (tokens - 1) / 2) for end in contexts)
        modes = ["ours", "exact"]
        if large:
            modes += ["with cudnn" if tokens > 1 else "fp8 KV"]
            modes += ["flashinfer"] if importlib.util.find_spec("flashinfer") else []
        times_s = {mode: time_attention(shape, contexts, tokens, mode) for mode in modes}
        if tokens == contexts[0] or (tokens == 1 and not large):
            times_s["torch"] = time_torch_attention(shape, contexts, tokens)
        report(name, times_s, max(read_bytes / bandwidth, operations / rate))


def report_metadata(shape: Shape) -> None:
    builder, spans = new_step(shape, [4096] * 128, 1, "ours")
    host_s = seconds(lambda: [builder.build(spans, pad_to=128) for _ in range(100)], torch.device("cpu")) / 100
    print(f"Building the batch for 128 x 4096 takes the host {host_s * 1e6:.0f} us.")


def report_linear(shape: Shape, bandwidth: float, rate: float) -> None:
    hidden = shape.heads * shape.head_dim
    layers = {
        "qkv": (hidden + 2 * shape.kv_heads * shape.head_dim, hidden),
        "output": (hidden, hidden),
        "gate and up": (2 * shape.intermediate, hidden),
        "down": (hidden, shape.intermediate),
        "logits": (shape.vocab, hidden),
    }
    cases = [(name, *size, rows) for rows in (1, 16, 32, 64, 128) for name, size in layers.items()]
    modes = [
        {"torch": time_linear(shape, *case[1:], None), "ours": time_linear(shape, *case[1:], False)} for case in cases
    ]
    prepare_exact(shape.device, shape.dtype)  # for the rest of the process, so these come last
    for (name, outputs, inputs, rows), times_s in zip(cases, modes, strict=True):
        times_s["exact"] = time_linear(shape, outputs, inputs, rows, True)
        floor_s = outputs * inputs * max(shape.dtype.itemsize / bandwidth, 2 * rows / rate)
        report(f"linear {name} x {rows}", times_s, floor_s)
    for name, outputs, inputs, rows in cases:
        if shape.device.type == "cuda" and name != "logits" and rows <= fp8.TRITON_ROWS:
            times_s = {
                mode: time_fp8_linear(shape, outputs, inputs, rows, mode == "torch") for mode in ("torch", "ours")
            }
            report(f"linear {name} x {rows}, fp8", times_s, outputs * inputs / bandwidth)


def main() -> None:
    if torch.cuda.is_available():
        shape, name = (
            Shape(32, 8, 128, 14336, 128256, torch.bfloat16, torch.device("cuda")),
            torch.cuda.get_device_name(),
        )
    else:
        shape, name = Shape(9, 3, 64, 1536, 49152, torch.float32, torch.device("cpu")), "CPU"
    bandwidth, rate = copy_bandwidth(shape.device), matmul_rate(shape.device, shape.dtype)
    print(f"{name}: copy {bandwidth / 1e9:.0f} GB/s, matrix product {rate / 1e12:.2f} TFLOP/s")
    print("Each time is for one layer, beside the share that it reaches of the tighter limit.")
    report_metadata(shape)
    report_attention(shape, bandwidth, rate)
    report_linear(shape, bandwidth, rate)


if __name__ == "__main__":
    main()
