from baton.proto import cluster_pb2 as _cluster_pb2
from baton.proto import node_pb2 as _node_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Hello(_message.Message):
    __slots__ = ("node_id", "peer_id", "fingerprint", "link_id", "transport", "proof")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LINK_ID_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    peer_id: str
    fingerprint: _cluster_pb2.Fingerprint
    link_id: int
    transport: str
    proof: _cluster_pb2.Proof
    def __init__(self, node_id: _Optional[str] = ..., peer_id: _Optional[str] = ..., fingerprint: _Optional[_Union[_cluster_pb2.Fingerprint, _Mapping]] = ..., link_id: _Optional[int] = ..., transport: _Optional[str] = ..., proof: _Optional[_Union[_cluster_pb2.Proof, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("refusal", "transports", "pool", "proof")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    TRANSPORTS_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    transports: _containers.RepeatedScalarFieldContainer[str]
    pool: SharedPool
    proof: _cluster_pb2.Proof
    def __init__(self, refusal: _Optional[str] = ..., transports: _Optional[_Iterable[str]] = ..., pool: _Optional[_Union[SharedPool, _Mapping]] = ..., proof: _Optional[_Union[_cluster_pb2.Proof, _Mapping]] = ...) -> None: ...

class SharedPool(_message.Message):
    __slots__ = ("host", "leases_path", "pages", "path", "cuda")
    HOST_FIELD_NUMBER: _ClassVar[int]
    LEASES_PATH_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    CUDA_FIELD_NUMBER: _ClassVar[int]
    host: str
    leases_path: str
    pages: int
    path: str
    cuda: CudaMemory
    def __init__(self, host: _Optional[str] = ..., leases_path: _Optional[str] = ..., pages: _Optional[int] = ..., path: _Optional[str] = ..., cuda: _Optional[_Union[CudaMemory, _Mapping]] = ...) -> None: ...

class CudaMemory(_message.Message):
    __slots__ = ("ipc_handle", "offset")
    IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ipc_handle: bytes
    offset: int
    def __init__(self, ipc_handle: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class RoomFrame(_message.Message):
    __slots__ = ("attempt", "join", "pages", "commit", "close", "queued", "fetch", "weights")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    join: Join
    pages: Pages
    commit: Commit
    close: Close
    queued: bool
    fetch: Fetch
    weights: str
    def __init__(self, attempt: _Optional[int] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., pages: _Optional[_Union[Pages, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., close: _Optional[_Union[Close, _Mapping]] = ..., queued: _Optional[bool] = ..., fetch: _Optional[_Union[Fetch, _Mapping]] = ..., weights: _Optional[str] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("first_page", "keys")
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    first_page: int
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, first_page: _Optional[int] = ..., keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("job", "first_page", "by_layer")
    JOB_FIELD_NUMBER: _ClassVar[int]
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    BY_LAYER_FIELD_NUMBER: _ClassVar[int]
    job: _node_pb2.Job
    first_page: int
    by_layer: bool
    def __init__(self, job: _Optional[_Union[_node_pb2.Job, _Mapping]] = ..., first_page: _Optional[int] = ..., by_layer: _Optional[bool] = ...) -> None: ...

class Pages(_message.Message):
    __slots__ = ("first_page", "source_pages", "lease", "payload_bytes", "payload_checksum", "first_layer", "layer_count")
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_PAGES_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    LAYER_COUNT_FIELD_NUMBER: _ClassVar[int]
    first_page: int
    source_pages: _containers.RepeatedScalarFieldContainer[int]
    lease: int
    payload_bytes: int
    payload_checksum: int
    first_layer: int
    layer_count: int
    def __init__(self, first_page: _Optional[int] = ..., source_pages: _Optional[_Iterable[int]] = ..., lease: _Optional[int] = ..., payload_bytes: _Optional[int] = ..., payload_checksum: _Optional[int] = ..., first_layer: _Optional[int] = ..., layer_count: _Optional[int] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("tokens_digest", "first", "fetched_pages", "elapsed_s")
    TOKENS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    FETCHED_PAGES_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_S_FIELD_NUMBER: _ClassVar[int]
    tokens_digest: bytes
    first: _node_pb2.Output
    fetched_pages: int
    elapsed_s: float
    def __init__(self, tokens_digest: _Optional[bytes] = ..., first: _Optional[_Union[_node_pb2.Output, _Mapping]] = ..., fetched_pages: _Optional[int] = ..., elapsed_s: _Optional[float] = ...) -> None: ...

class Close(_message.Message):
    __slots__ = ("cause", "message")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    cause: _node_pb2.Failure.Cause
    message: str
    def __init__(self, cause: _Optional[_Union[_node_pb2.Failure.Cause, str]] = ..., message: _Optional[str] = ...) -> None: ...

class ModelRequest(_message.Message):
    __slots__ = ("weights", "adapter", "base")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    weights: str
    adapter: str
    base: str
    def __init__(self, weights: _Optional[str] = ..., adapter: _Optional[str] = ..., base: _Optional[str] = ...) -> None: ...

class ModelPiece(_message.Message):
    __slots__ = ("data", "is_last", "error")
    DATA_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    is_last: bool
    error: str
    def __init__(self, data: _Optional[bytes] = ..., is_last: _Optional[bool] = ..., error: _Optional[str] = ...) -> None: ...

class NixlBuffer(_message.Message):
    __slots__ = ("agent", "address", "half_bytes", "gpu")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    HALF_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    agent: bytes
    address: int
    half_bytes: int
    gpu: int
    def __init__(self, agent: _Optional[bytes] = ..., address: _Optional[int] = ..., half_bytes: _Optional[int] = ..., gpu: _Optional[int] = ...) -> None: ...
