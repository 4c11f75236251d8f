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
    __slots__ = ("ids", "set_role", "start_profile", "stop_profile", "get_internal_state", "set_internal_state", "slow_down", "configure_logging", "measure_bandwidth", "start_expert_distribution_record", "stop_expert_distribution_record", "dump_expert_distribution_record", "this_router_only")
    IDS_FIELD_NUMBER: _ClassVar[int]
    SET_ROLE_FIELD_NUMBER: _ClassVar[int]
    START_PROFILE_FIELD_NUMBER: _ClassVar[int]
    STOP_PROFILE_FIELD_NUMBER: _ClassVar[int]
    GET_INTERNAL_STATE_FIELD_NUMBER: _ClassVar[int]
    SET_INTERNAL_STATE_FIELD_NUMBER: _ClassVar[int]
    SLOW_DOWN_FIELD_NUMBER: _ClassVar[int]
    CONFIGURE_LOGGING_FIELD_NUMBER: _ClassVar[int]
    MEASURE_BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    START_EXPERT_DISTRIBUTION_RECORD_FIELD_NUMBER: _ClassVar[int]
    STOP_EXPERT_DISTRIBUTION_RECORD_FIELD_NUMBER: _ClassVar[int]
    DUMP_EXPERT_DISTRIBUTION_RECORD_FIELD_NUMBER: _ClassVar[int]
    THIS_ROUTER_ONLY_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    set_role: SetRole
    start_profile: StartProfile
    stop_profile: StopProfile
    get_internal_state: GetInternalState
    set_internal_state: SetInternalState
    slow_down: SlowDown
    configure_logging: ConfigureLogging
    measure_bandwidth: MeasureBandwidth
    start_expert_distribution_record: ExpertDistribution
    stop_expert_distribution_record: ExpertDistribution
    dump_expert_distribution_record: ExpertDistribution
    this_router_only: bool
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., set_role: _Optional[_Union[SetRole, _Mapping]] = ..., start_profile: _Optional[_Union[StartProfile, _Mapping]] = ..., stop_profile: _Optional[_Union[StopProfile, _Mapping]] = ..., get_internal_state: _Optional[_Union[GetInternalState, _Mapping]] = ..., set_internal_state: _Optional[_Union[SetInternalState, _Mapping]] = ..., slow_down: _Optional[_Union[SlowDown, _Mapping]] = ..., configure_logging: _Optional[_Union[ConfigureLogging, _Mapping]] = ..., measure_bandwidth: _Optional[_Union[MeasureBandwidth, _Mapping]] = ..., start_expert_distribution_record: _Optional[_Union[ExpertDistribution, _Mapping]] = ..., stop_expert_distribution_record: _Optional[_Union[ExpertDistribution, _Mapping]] = ..., dump_expert_distribution_record: _Optional[_Union[ExpertDistribution, _Mapping]] = ..., this_router_only: _Optional[bool] = ...) -> None: ...

class SetRole(_message.Message):
    __slots__ = ("role",)
    ROLE_FIELD_NUMBER: _ClassVar[int]
    role: _cluster_pb2.Role
    def __init__(self, role: _Optional[_Union[_cluster_pb2.Role, str]] = ...) -> None: ...

class StartProfile(_message.Message):
    __slots__ = ("output_dir", "profile_prefix", "start_step", "num_steps", "activities", "with_stack", "record_shapes")
    OUTPUT_DIR_FIELD_NUMBER: _ClassVar[int]
    PROFILE_PREFIX_FIELD_NUMBER: _ClassVar[int]
    START_STEP_FIELD_NUMBER: _ClassVar[int]
    NUM_STEPS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITIES_FIELD_NUMBER: _ClassVar[int]
    WITH_STACK_FIELD_NUMBER: _ClassVar[int]
    RECORD_SHAPES_FIELD_NUMBER: _ClassVar[int]
    output_dir: str
    profile_prefix: str
    start_step: int
    num_steps: int
    activities: _containers.RepeatedScalarFieldContainer[str]
    with_stack: bool
    record_shapes: bool
    def __init__(self, output_dir: _Optional[str] = ..., profile_prefix: _Optional[str] = ..., start_step: _Optional[int] = ..., num_steps: _Optional[int] = ..., activities: _Optional[_Iterable[str]] = ..., with_stack: _Optional[bool] = ..., record_shapes: _Optional[bool] = ...) -> None: ...

class StopProfile(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetInternalState(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SetInternalState(_message.Message):
    __slots__ = ("max_running_requests", "chunked_prefill_size", "itl_target")
    MAX_RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    CHUNKED_PREFILL_SIZE_FIELD_NUMBER: _ClassVar[int]
    ITL_TARGET_FIELD_NUMBER: _ClassVar[int]
    max_running_requests: int
    chunked_prefill_size: int
    itl_target: float
    def __init__(self, max_running_requests: _Optional[int] = ..., chunked_prefill_size: _Optional[int] = ..., itl_target: _Optional[float] = ...) -> None: ...

class SlowDown(_message.Message):
    __slots__ = ("forward_sleep_time",)
    FORWARD_SLEEP_TIME_FIELD_NUMBER: _ClassVar[int]
    forward_sleep_time: float
    def __init__(self, forward_sleep_time: _Optional[float] = ...) -> None: ...

class ConfigureLogging(_message.Message):
    __slots__ = ("log_level", "log_requests", "log_requests_level")
    LOG_LEVEL_FIELD_NUMBER: _ClassVar[int]
    LOG_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    LOG_REQUESTS_LEVEL_FIELD_NUMBER: _ClassVar[int]
    log_level: str
    log_requests: bool
    log_requests_level: int
    def __init__(self, log_level: _Optional[str] = ..., log_requests: _Optional[bool] = ..., log_requests_level: _Optional[int] = ...) -> None: ...

class MeasureBandwidth(_message.Message):
    __slots__ = ("source", "source_address")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    source: str
    source_address: str
    def __init__(self, source: _Optional[str] = ..., source_address: _Optional[str] = ...) -> None: ...

class ExpertDistribution(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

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
