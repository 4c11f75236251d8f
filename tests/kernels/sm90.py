"""Compiles Triton kernels for an H100 on a machine that has no GPU.

The test process runs Triton's interpreter, which cannot be turned off once Triton is imported. So a child process calls
the real launchers on CPU tensors, and each launch compiles what it would on the device, and runs nothing:

    def launch_all():  # at the top level of a test file
        for dtype in (torch.float32, torch.bfloat16):
            activation_triton.silu_and_mul(torch.empty(3, 256, dtype=dtype))

    def test_compiles():
        assert len(compile_for_sm90(launch_all)) == 2

The child takes a few seconds to start, so put many launches in one call.
"""

import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
MAX_SHARED_BYTES = 227 * 1024


class Compiled(NamedTuple):
    name: str
    shared_bytes: int
    registers: int
    # Above 0 if registers spill.
    stack_bytes: int
    ptx: str


def compile_for_sm90(launch, *arguments):
    """Returns one `Compiled` for each distinct variant that `launch(*arguments)` launches. Arguments travel as JSON."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with tempfile.NamedTemporaryFile("r") as report:
        request = json.dumps([launch.__code__.co_filename, launch.__name__, arguments, report.name])
        command = [sys.executable, "-m", "tests.kernels.sm90", request]
        child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert child.returncode == 0, child.stderr
        kernels = [Compiled(*fields) for fields in json.load(report)]
    for kernel in kernels:
        assert kernel.shared_bytes <= MAX_SHARED_BYTES, f"{kernel.name} needs {kernel.shared_bytes} shared bytes"
    return kernels


def _compile_in_child(path, function, arguments, report):
    import triton
    from triton.backends.compiler import GPUTarget

    h100 = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(h100)
    kernels = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    runpy.run_path(path)[function](*arguments)
    Path(report).write_text(json.dumps([_describe(k, triton.knobs.nvidia.cuobjdump.path) for k in kernels.values()]))


def _describe(kernel, cuobjdump):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", cubin.name], text=True)
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, kernel.metadata.shared, registers, stack_bytes, kernel.asm["ptx"])


if __name__ == "__main__":
    _compile_in_child(*json.loads(sys.argv[1]))
