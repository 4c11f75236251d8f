"""CUDA IPC and copies through the driver itself."""

import ctypes

import torch

from baton.kernels.cuda_driver import DRIVER, Handle, MappedAllocation, bind_context, call, check
from baton.proto.bootstrap_pb2 import CudaMemory


def export_memory(tensor: torch.Tensor) -> CudaMemory:
    bind_context(tensor.device)
    base, handle = ctypes.c_uint64(), Handle()
    call("cuMemGetAddressRange_v2", ctypes.byref(base), None, ctypes.c_uint64(tensor.data_ptr()))
    call("cuIpcGetMemHandle", ctypes.byref(handle), base)
    return CudaMemory(ipc_handle=bytes(handle), offset=tensor.data_ptr() - base.value)


class CudaCopies:
    """Copies between pinned host memory and a device, on a stream of their own. For one thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bound = False
        self._stream = ctypes.c_void_p(torch.cuda.Stream(device, priority=-1).cuda_stream)
        # PyDLL keeps the interpreter's lock, which takes longer to regain than a copy takes to queue.
        self._queue_copy = ctypes.PyDLL(DRIVER).cuMemcpyAsync
        self._queue_copy.argtypes = (ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, ctypes.c_void_p)
        self._wait = ctypes.CDLL(DRIVER).cuStreamSynchronize

    def copy(self, moves: list[tuple[int, int, int]]) -> None:
        """Each move is a target address, a source address and a size. Even after an error, none is still running."""
        if not self._bound:
            bind_context(self._device)
            self._bound = True
        try:
            for move in moves:
                check("cuMemcpyAsync", self._queue_copy(*move, self._stream))
        finally:
            check("cuStreamSynchronize", self._wait(self._stream))


class CudaMapping:
    """Another process's device memory. It stays allocated, even after that process dies, until `close`."""

    def __init__(self, memory: CudaMemory, size_bytes: int, device: torch.device) -> None:
        self._allocation = MappedAllocation(memory.ipc_handle, device)
        self.bytes = self._allocation.view(memory.offset, size_bytes)

    def close(self) -> None:
        self._allocation.close()
