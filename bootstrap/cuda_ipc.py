"""CUDA IPC and copies through the driver itself.

torch's own sharing keeps counters in files that outlive a killed process.
"""

import ctypes
from types import SimpleNamespace

import torch

from baton.proto.bootstrap_pb2 import CudaMemory

_DRIVER = "libcuda.so.1"
_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def _call(function: str, *arguments: object) -> None:
    _check(function, getattr(ctypes.CDLL(_DRIVER), function)(*arguments))


def _check(function: str, status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        ctypes.CDLL(_DRIVER).cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function} failed with {(name.value or b'an unknown error').decode()}")


def _bind_context(device: torch.device) -> None:
    """Driver calls need a current context, which a thread gets from its first runtime call."""
    torch.cuda.set_device(device)
    torch.cuda.current_stream().query()


def export_memory(tensor: torch.Tensor) -> CudaMemory:
    _bind_context(tensor.device)
    base, handle = ctypes.c_uint64(), _Handle()
    _call("cuMemGetAddressRange_v2", ctypes.byref(base), None, ctypes.c_uint64(tensor.data_ptr()))
    _call("cuIpcGetMemHandle", ctypes.byref(handle), base)
    return CudaMemory(ipc_handle=bytes(handle), offset=tensor.data_ptr() - base.value)


class CudaCopies:
    """Copies between pinned host memory and a device, on a stream of their own. For one thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bound = False
        self._stream = ctypes.c_void_p(torch.cuda.Stream(device, priority=-1).cuda_stream)
        # PyDLL keeps the interpreter's lock, which takes longer to regain than a copy takes to queue.
        self._queue_copy = ctypes.PyDLL(_DRIVER).cuMemcpyAsync
        self._queue_copy.argtypes = (ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, ctypes.c_void_p)
        self._wait = ctypes.CDLL(_DRIVER).cuStreamSynchronize

    def copy(self, moves: list[tuple[int, int, int]]) -> None:
        """Each move is a target address, a source address and a size. Even after an error, none is still running."""
        if not self._bound:
            _bind_context(self._device)
            self._bound = True
        try:
            for move in moves:
                _check("cuMemcpyAsync", self._queue_copy(*move, self._stream))
        finally:
            _check("cuStreamSynchronize", self._wait(self._stream))


class CudaMapping:
    """Another process's device memory. It stays allocated, even after that process dies, until `close`."""

    def __init__(self, memory: CudaMemory, size_bytes: int, device: torch.device) -> None:
        self._device = device
        self._base = ctypes.c_uint64()
        _bind_context(device)
        handle = _Handle.from_buffer_copy(memory.ipc_handle)
        _call("cuIpcOpenMemHandle_v2", ctypes.byref(self._base), handle, _LAZY_ENABLE_PEER_ACCESS)
        address = self._base.value + memory.offset
        interface = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
        assert self.bytes.data_ptr() == address, "torch made a copy, which would go stale"

    def close(self) -> None:
        _bind_context(self._device)
        _call("cuIpcCloseMemHandle", self._base)
