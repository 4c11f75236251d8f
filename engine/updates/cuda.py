"""Stages tensors that lie in a trainer's memory on this GPU, with no copy."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from baton.engine.updates.layout import Spec, read_spec
from baton.engine.updates.staging import Staged, Staging
from baton.kernels.cuda_driver import HANDLE_BYTES, MappedAllocation
from baton.models.config import ModelError
from baton.proto.model_pb2 import CudaTensors


class OutOfReach(ModelError):
    """This node cannot get at the source of an update, though another may."""


def stage_mapped(sent: CudaTensors, device: torch.device, begin: Callable[[list[Spec]], Staging]) -> Staged:
    specs = [read_spec(tensor.spec.name, tensor.spec.dtype, tensor.spec.shape) for tensor in sent.tensors]
    staging = begin(specs)
    if device.type != "cuda":
        raise OutOfReach("CUDA IPC needs a node on the trainer's GPU, and this one runs on a CPU")
    if (uuid := str(torch.cuda.get_device_properties(device).uuid)) != sent.gpu.removeprefix("GPU-"):
        raise OutOfReach(f"the tensors are on GPU {sent.gpu[:60]!r}, and this node runs on {uuid!r}")
    with ExitStack() as lent:
        allocations: dict[bytes, MappedAllocation] = {}
        for spec, tensor in zip(specs, sent.tensors, strict=True):
            if not staging.wants(spec):
                continue
            handle, offset = tensor.memory.ipc_handle, tensor.memory.offset
            if handle not in allocations:
                allocations[handle] = _open(spec, handle, device)
                lent.callback(allocations[handle].close)
            if offset % spec.dtype.itemsize or offset + spec.size_bytes > allocations[handle].size_bytes:
                raise ModelError(f"tensor {spec.name!r} does not lie at offset {offset} of the memory that it names")
            staging.add(spec, allocations[handle].view(offset, spec.size_bytes))
        staged = staging.finish()
        staged.lent = lent.pop_all()
    return staged


def _open(spec: Spec, handle: bytes, device: torch.device) -> MappedAllocation:
    if len(handle) != HANDLE_BYTES:
        raise ModelError(f"the ipc_handle of tensor {spec.name!r} has {len(handle)} bytes, not {HANDLE_BYTES}")
    try:
        return MappedAllocation(handle, device)
    except OSError as error:
        raise OutOfReach(
            f"cannot open tensor {spec.name!r}, whose trainer must be alive and share this node's IPC namespace: "
            f"{error}"
        ) from error
