from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class MediaKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MEDIA_KIND_UNSPECIFIED: _ClassVar[MediaKind]
    MEDIA_KIND_IMAGE: _ClassVar[MediaKind]
    MEDIA_KIND_AUDIO: _ClassVar[MediaKind]
MEDIA_KIND_UNSPECIFIED: MediaKind
MEDIA_KIND_IMAGE: MediaKind
MEDIA_KIND_AUDIO: MediaKind

class MediaInput(_message.Message):
    __slots__ = ("kind", "data", "url", "low_detail")
    KIND_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    LOW_DETAIL_FIELD_NUMBER: _ClassVar[int]
    kind: MediaKind
    data: bytes
    url: str
    low_detail: bool
    def __init__(self, kind: _Optional[_Union[MediaKind, str]] = ..., data: _Optional[bytes] = ..., url: _Optional[str] = ..., low_detail: _Optional[bool] = ...) -> None: ...

class Media(_message.Message):
    __slots__ = ("kind", "digest", "runs", "grid", "tensors")
    class Run(_message.Message):
        __slots__ = ("start", "length")
        START_FIELD_NUMBER: _ClassVar[int]
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        start: int
        length: int
        def __init__(self, start: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...
    KIND_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    GRID_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    kind: MediaKind
    digest: bytes
    runs: _containers.RepeatedCompositeFieldContainer[Media.Run]
    grid: _containers.RepeatedScalarFieldContainer[int]
    tensors: bytes
    def __init__(self, kind: _Optional[_Union[MediaKind, str]] = ..., digest: _Optional[bytes] = ..., runs: _Optional[_Iterable[_Union[Media.Run, _Mapping]]] = ..., grid: _Optional[_Iterable[int]] = ..., tensors: _Optional[bytes] = ...) -> None: ...
