from baton.proto import cluster_pb2 as _cluster_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ChangeModelRequest(_message.Message):
    __slots__ = ("data", "update_weights", "load_adapter", "unload_adapter", "pause_generation", "continue_generation", "release_memory", "resume_memory", "join_group", "leave_group")
    DATA_FIELD_NUMBER: _ClassVar[int]
    UPDATE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LOAD_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    UNLOAD_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    PAUSE_GENERATION_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_GENERATION_FIELD_NUMBER: _ClassVar[int]
    RELEASE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    RESUME_MEMORY_FIELD_NUMBER: _ClassVar[int]
    JOIN_GROUP_FIELD_NUMBER: _ClassVar[int]
    LEAVE_GROUP_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    update_weights: UpdateWeights
    load_adapter: LoadAdapter
    unload_adapter: UnloadAdapter
    pause_generation: PauseGeneration
    continue_generation: ContinueGeneration
    release_memory: _cluster_pb2.Memory
    resume_memory: _cluster_pb2.Memory
    join_group: JoinGroup
    leave_group: LeaveGroup
    def __init__(self, data: _Optional[bytes] = ..., update_weights: _Optional[_Union[UpdateWeights, _Mapping]] = ..., load_adapter: _Optional[_Union[LoadAdapter, _Mapping]] = ..., unload_adapter: _Optional[_Union[UnloadAdapter, _Mapping]] = ..., pause_generation: _Optional[_Union[PauseGeneration, _Mapping]] = ..., continue_generation: _Optional[_Union[ContinueGeneration, _Mapping]] = ..., release_memory: _Optional[_Union[_cluster_pb2.Memory, _Mapping]] = ..., resume_memory: _Optional[_Union[_cluster_pb2.Memory, _Mapping]] = ..., join_group: _Optional[_Union[JoinGroup, _Mapping]] = ..., leave_group: _Optional[_Union[LeaveGroup, _Mapping]] = ...) -> None: ...

class ChangeModelResponse(_message.Message):
    __slots__ = ("state", "nodes")
    STATE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    state: _cluster_pb2.ModelState
    nodes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, state: _Optional[_Union[_cluster_pb2.ModelState, _Mapping]] = ..., nodes: _Optional[_Iterable[str]] = ...) -> None: ...

class UpdateWeights(_message.Message):
    __slots__ = ("model_path", "safetensors", "cuda_ipc", "broadcast", "weight_version", "running")
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    SAFETENSORS_FIELD_NUMBER: _ClassVar[int]
    CUDA_IPC_FIELD_NUMBER: _ClassVar[int]
    BROADCAST_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    model_path: str
    safetensors: Upload
    cuda_ipc: CudaTensors
    broadcast: Broadcast
    weight_version: str
    running: _cluster_pb2.Running
    def __init__(self, model_path: _Optional[str] = ..., safetensors: _Optional[_Union[Upload, _Mapping]] = ..., cuda_ipc: _Optional[_Union[CudaTensors, _Mapping]] = ..., broadcast: _Optional[_Union[Broadcast, _Mapping]] = ..., weight_version: _Optional[str] = ..., running: _Optional[_Union[_cluster_pb2.Running, str]] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class CudaTensors(_message.Message):
    __slots__ = ("tensors", "gpu")
    class Tensor(_message.Message):
        __slots__ = ("spec", "memory")
        SPEC_FIELD_NUMBER: _ClassVar[int]
        MEMORY_FIELD_NUMBER: _ClassVar[int]
        spec: TensorSpec
        memory: CudaMemoryHandle
        def __init__(self, spec: _Optional[_Union[TensorSpec, _Mapping]] = ..., memory: _Optional[_Union[CudaMemoryHandle, _Mapping]] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[CudaTensors.Tensor]
    gpu: str
    def __init__(self, tensors: _Optional[_Iterable[_Union[CudaTensors.Tensor, _Mapping]]] = ..., gpu: _Optional[str] = ...) -> None: ...

class CudaMemoryHandle(_message.Message):
    __slots__ = ("ipc_handle", "offset")
    IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ipc_handle: bytes
    offset: int
    def __init__(self, ipc_handle: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class Broadcast(_message.Message):
    __slots__ = ("group_name", "tensors")
    GROUP_NAME_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    group_name: str
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    def __init__(self, group_name: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ...) -> None: ...

class JoinGroup(_message.Message):
    __slots__ = ("group_name", "master_address", "master_port", "rank_offset", "world_size", "backend")
    GROUP_NAME_FIELD_NUMBER: _ClassVar[int]
    MASTER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    MASTER_PORT_FIELD_NUMBER: _ClassVar[int]
    RANK_OFFSET_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    group_name: str
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str
    def __init__(self, group_name: _Optional[str] = ..., master_address: _Optional[str] = ..., master_port: _Optional[int] = ..., rank_offset: _Optional[int] = ..., world_size: _Optional[int] = ..., backend: _Optional[str] = ...) -> None: ...

class LeaveGroup(_message.Message):
    __slots__ = ("group_name",)
    GROUP_NAME_FIELD_NUMBER: _ClassVar[int]
    group_name: str
    def __init__(self, group_name: _Optional[str] = ...) -> None: ...

class LoadAdapter(_message.Message):
    __slots__ = ("name", "path", "pinned")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    pinned: bool
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., pinned: _Optional[bool] = ...) -> None: ...

class UnloadAdapter(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class PauseGeneration(_message.Message):
    __slots__ = ("mode",)
    MODE_FIELD_NUMBER: _ClassVar[int]
    mode: _cluster_pb2.Pause.Mode
    def __init__(self, mode: _Optional[_Union[_cluster_pb2.Pause.Mode, str]] = ...) -> None: ...

class ContinueGeneration(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetWeightsRequest(_message.Message):
    __slots__ = ("name", "truncate_size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    truncate_size: int
    def __init__(self, name: _Optional[str] = ..., truncate_size: _Optional[int] = ...) -> None: ...

class GetWeightsResponse(_message.Message):
    __slots__ = ("shape", "data", "weight_version")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    weight_version: str
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., weight_version: _Optional[str] = ...) -> None: ...
