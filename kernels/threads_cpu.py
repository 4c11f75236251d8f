"""Runs a numba kernel's tasks on torch's own OpenMP threads.

numba's `prange` brings a second pool, whose threads would take the cores from torch's, and which is slow to wake
unless the system has an OpenMP library of its own.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
import torch
from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once_value, gep_inbounds, make_anonymous_struct, unpack_tuple, voidptr_t
from numba.extending import intrinsic

from baton.kernels.vectors_cpu import Typed, call

# A library's symbols include those of the libraries that it needs, so this finds whichever runtime torch uses.
_OPENMP = ctypes.CDLL(torch._C.__file__)
_LAUNCH = "baton_GOMP_parallel"
llvmlite.binding.add_symbol(_LAUNCH, ctypes.cast(_OPENMP.GOMP_parallel, ctypes.c_void_p).value)


def release_threads() -> None:
    """Ends the calling thread's OpenMP threads. Call it once another thread has taken over the computing.

    While a process has more of them than cores, idle or not, they sleep between kernels and must be woken for each.
    """
    _OPENMP.omp_pause_resource_all(1)  # omp_pause_soft: the next parallel call starts them again


def parallel(function: Callable[..., None]) -> Any:
    """Turns `function(task, *arguments)` into `function(tasks, threads, arguments)`, for kernels to call.

    Each thread takes the next task when it is free, so one that loses its core holds up a single task.
    """
    body = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)

    @intrinsic
    def run(_: Any, tasks: Any, threads: Any, arguments: Any) -> Typed:
        compiled = body.get_compile_result(types.void(types.intp, *arguments))

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            tasks, threads, arguments = values
            fields = [ir.IntType(1)(0), tasks.type(0), tasks, arguments]  # whether a task failed, the next task, ...
            shared = alloca_once_value(builder, make_anonymous_struct(builder, fields))
            worker = _worker(context, builder.module, compiled, shared.type)
            pointers = [builder.bitcast(pointer, voidptr_t) for pointer in (worker, shared)]
            call(builder, _LAUNCH, ir.VoidType(), [*pointers, threads, threads.type(0)])
            with builder.if_then(builder.load(gep_inbounds(builder, shared, 0, 0))):
                context.call_conv.return_user_exc(builder, MemoryError, ("a task of a CPU kernel failed",))

        return types.void(types.intp, types.int32, arguments), emit

    return run


def _worker(context: Any, module: Any, compiled: Any, shared_type: Any) -> Any:
    """The function that every thread runs."""
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [shared_type]), module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    failed, next_task, tasks, arguments = (gep_inbounds(builder, worker.args[0], 0, field) for field in range(4))
    tasks, arguments = builder.load(tasks), unpack_tuple(builder, builder.load(arguments))
    loop = builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    task = builder.atomic_rmw("add", next_task, tasks.type(1), "monotonic")
    with builder.if_then(builder.icmp_signed(">=", task, tasks)):
        builder.ret_void()
    context.add_linking_libs([compiled.library])
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, [task, *arguments])
    with builder.if_then(status.is_error):
        builder.store(ir.IntType(1)(1), failed)
    builder.branch(loop)
    return worker
