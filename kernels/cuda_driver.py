"""Calls of the CUDA driver itself, for sharing memory between processes.

torch's own sharing keeps counters in files that outlive a killed process.
"""

import ctypes
from types import SimpleNamespace

import torch

DRIVER = "libcuda.so.1"
HANDLE_BYTES = 64
_LAZY_ENABLE_PEER_ACCESS = 1


class Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


def call(function: str, *arguments: object) -> None:
    check(function, getattr(ctypes.CDLL(DRIVER), function)(*arguments))


def check(function: str, status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        ctypes.CDLL(DRIVER).cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function} failed with {(name.value or b'an unknown error').decode()}")


def bind_context(device: torch.device) -> None:
    """Driver calls need a current context, which a thread gets from its first runtime call."""
    torch.cuda.set_device(device)
    torch.cuda.current_stream().query()


class MappedAllocation:
    """A whole allocation of another process. It stays allocated, even after that process dies, until `close`."""

    def __init__(self, ipc_handle: bytes, device: torch.device) -> None:
        self._device = device
        self._base, size = ctypes.c_uint64(), ctypes.c_size_t()
        bind_context(device)
        handle = Handle.from_buffer_copy(ipc_handle)
        call("cuIpcOpenMemHandle_v2", ctypes.byref(self._base), handle, _LAZY_ENABLE_PEER_ACCESS)
        call("cuMemGetAddressRange_v2", None, ctypes.byref(size), self._base)
        self.size_bytes = size.value

    def view(self, offset: int, size_bytes: int) -> torch.Tensor:
        address = self._base.value + offset
        interface = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        mapped = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
        assert mapped.data_ptr() == address, "torch made a copy, which would go stale"
        return mapped

    def close(self) -> None:
        bind_context(self._device)
        call("cuIpcCloseMemHandle", self._base)
