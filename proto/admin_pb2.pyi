from baton.proto import cluster_pb2 as _cluster_pb2
from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AdminRequest(_message.Message):
    __slots__ = ("ids", "set_role")
    IDS_FIELD_NUMBER: _ClassVar[int]
    SET_ROLE_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    set_role: SetRole
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., set_role: _Optional[_Union[SetRole, _Mapping]] = ...) -> None: ...

class SetRole(_message.Message):
    __slots__ = ("role",)
    ROLE_FIELD_NUMBER: _ClassVar[int]
    role: _cluster_pb2.Role
    def __init__(self, role: _Optional[_Union[_cluster_pb2.Role, str]] = ...) -> None: ...

class AdminResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[AdminResult]
    def __init__(self, results: _Optional[_Iterable[_Union[AdminResult, _Mapping]]] = ...) -> None: ...

class AdminResult(_message.Message):
    __slots__ = ("id", "error", "result", "cause")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CAUSE_UNSPECIFIED: _ClassVar[AdminResult.Cause]
        CAUSE_REFUSED: _ClassVar[AdminResult.Cause]
        CAUSE_UNKNOWN_ID: _ClassVar[AdminResult.Cause]
        CAUSE_UNANSWERED: _ClassVar[AdminResult.Cause]
    CAUSE_UNSPECIFIED: AdminResult.Cause
    CAUSE_REFUSED: AdminResult.Cause
    CAUSE_UNKNOWN_ID: AdminResult.Cause
    CAUSE_UNANSWERED: AdminResult.Cause
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    id: str
    error: str
    result: _struct_pb2.Struct
    cause: AdminResult.Cause
    def __init__(self, id: _Optional[str] = ..., error: _Optional[str] = ..., result: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., cause: _Optional[_Union[AdminResult.Cause, str]] = ...) -> None: ...
