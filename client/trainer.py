"""A trainer's side of a weight update: its tensors as safetensors bytes, as CUDA handles, or in a broadcast.

This is the only part of the client that needs torch.
"""

import ctypes
import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from baton.proto.model_pb2 import CudaMemoryHandle, CudaTensors, TensorSpec

# A `state_dict()`, or `named_parameters()`.
NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

PIECE_BYTES = 2**20
_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
}


def safetensors_pieces(tensors: NamedTensors) -> Iterator[bytes]:
    """A safetensors file, made as it is read. Unlike the library's `save`, it takes tensors that share memory."""
    named, entries, end = dict(tensors), {}, 0
    for name, tensor in named.items():
        if tensor.dtype not in _CODES:
            raise ValueError(f"tensor {name!r} is {tensor.dtype}, which no model takes")
        offsets = [end, end := end + tensor.nbytes]
        entries[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for tensor in named.values():
        data = _bytes_of(tensor).cpu().numpy()
        for offset in range(0, len(data), PIECE_BYTES):
            yield data[offset : offset + PIECE_BYTES].tobytes()


def safetensors_bytes(tensors: NamedTensors) -> bytes:
    return b"".join(safetensors_pieces(tensors))


def tensor_specs(tensors: NamedTensors) -> list[TensorSpec]:
    return [
        TensorSpec(name=name, dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape)
        for name, tensor in dict(tensors).items()
    ]


def cuda_tensors(tensors: NamedTensors) -> CudaTensors:
    """Handles through which nodes on the same GPU read the tensors. Keep those unchanged until the update returns."""
    named = dict(tensors)
    devices = {tensor.device for tensor in named.values()}
    if len(devices) != 1 or (device := devices.pop()).type != "cuda":
        raise ValueError("CUDA IPC needs tensors that are all on one GPU")
    shared = CudaTensors(gpu=str(torch.cuda.get_device_properties(device).uuid))
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # the nodes know nothing of this process's streams
        for spec, tensor in zip(tensor_specs(named), named.values(), strict=True):
            shared.tensors.add(spec=spec, memory=_handle(spec.name, tensor))
    return shared


class TrainerGroup:
    """Rank 0 of a group with the nodes, apart from the trainer's own groups. It listens on `master_port`.

    Under gloo the constructor waits for the nodes, so ask them to join from another thread.
    """

    def __init__(
        self,
        master_address: str,
        master_port: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str = "gloo",
        timeout_s: float = 120.0,
    ) -> None:
        if backend not in ("gloo", "nccl"):
            raise ValueError(f"backend must be gloo or nccl, not {backend!r}")
        self._device = "cuda" if backend == "nccl" else "cpu"
        timeout = timedelta(seconds=timeout_s)
        server = dist.TCPStore(master_address, master_port, world_size, True, timeout, wait_for_workers=False)
        # Where torch keeps the keys of a named group.
        store = dist.PrefixStore(f"{group_name}/{group_name}//{self._device}/", server)
        # torch's stubs lack a part of these classes.
        make: Any = dist.ProcessGroupNCCL if backend == "nccl" else dist.ProcessGroupGloo
        self._backend = make(store, 0, world_size, timeout)

    def broadcast(self, tensors: NamedTensors) -> None:
        """Sends them in order, while another thread makes the call that announces their `tensor_specs`."""
        if self._backend is None:
            raise ValueError("the group is closed")
        for tensor in dict(tensors).values():
            self._backend.broadcast(_bytes_of(tensor).to(self._device), 0).wait()

    def close(self) -> None:
        """Frees the port."""
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.shutdown()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _handle(name: str, tensor: torch.Tensor) -> CudaMemoryHandle:
    if not tensor.is_contiguous():
        raise ValueError(f"tensor {name!r} is not contiguous")
    driver, base, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64(), ctypes.create_string_buffer(64)
    status = driver.cuMemGetAddressRange_v2(ctypes.byref(base), None, ctypes.c_uint64(tensor.data_ptr()))
    if status := status or driver.cuIpcGetMemHandle(handle, base):
        raise ValueError(f"CUDA cannot share tensor {name!r} (error {status}); allocate it without expandable_segments")
    return CudaMemoryHandle(ipc_handle=handle.raw, offset=tensor.data_ptr() - base.value)
