from baton.proto import cluster_pb2 as _cluster_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RankHello(_message.Message):
    __slots__ = ("proof", "number", "lane", "terms")
    class TermsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROOF_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    proof: _cluster_pb2.Proof
    number: int
    lane: str
    terms: _containers.ScalarMap[str, str]
    def __init__(self, proof: _Optional[_Union[_cluster_pb2.Proof, _Mapping]] = ..., number: _Optional[int] = ..., lane: _Optional[str] = ..., terms: _Optional[_Mapping[str, str]] = ...) -> None: ...

class RankWelcome(_message.Message):
    __slots__ = ("proof", "refusal", "port", "node_id")
    PROOF_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    proof: _cluster_pb2.Proof
    refusal: str
    port: int
    node_id: str
    def __init__(self, proof: _Optional[_Union[_cluster_pb2.Proof, _Mapping]] = ..., refusal: _Optional[str] = ..., port: _Optional[int] = ..., node_id: _Optional[str] = ...) -> None: ...

class HostBeat(_message.Message):
    __slots__ = ("failure", "stop")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    failure: str
    stop: bool
    def __init__(self, failure: _Optional[str] = ..., stop: _Optional[bool] = ...) -> None: ...

class RankOrder(_message.Message):
    __slots__ = ("step", "adapters", "release", "resume")
    STEP_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    step: RankStep
    adapters: bytes
    release: _cluster_pb2.Memory
    resume: _cluster_pb2.Memory
    def __init__(self, step: _Optional[_Union[RankStep, _Mapping]] = ..., adapters: _Optional[bytes] = ..., release: _Optional[_Union[_cluster_pb2.Memory, _Mapping]] = ..., resume: _Optional[_Union[_cluster_pb2.Memory, _Mapping]] = ...) -> None: ...

class RankStep(_message.Message):
    __slots__ = ("spans", "pages", "token_ids", "jobs", "reads_prompts", "is_embedded", "given")
    class JobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    SPANS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    READS_PROMPTS_FIELD_NUMBER: _ClassVar[int]
    IS_EMBEDDED_FIELD_NUMBER: _ClassVar[int]
    GIVEN_FIELD_NUMBER: _ClassVar[int]
    spans: bytes
    pages: bytes
    token_ids: bytes
    jobs: _containers.ScalarMap[int, bytes]
    reads_prompts: bool
    is_embedded: bool
    given: bytes
    def __init__(self, spans: _Optional[bytes] = ..., pages: _Optional[bytes] = ..., token_ids: _Optional[bytes] = ..., jobs: _Optional[_Mapping[int, bytes]] = ..., reads_prompts: _Optional[bool] = ..., is_embedded: _Optional[bool] = ..., given: _Optional[bytes] = ...) -> None: ...
