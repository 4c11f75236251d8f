from baton.proto import admin_pb2 as _admin_pb2
from baton.proto import cluster_pb2 as _cluster_pb2
from baton.proto import inference_pb2 as _inference_pb2
from baton.proto import media_pb2 as _media_pb2
from baton.proto import model_pb2 as _model_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Pooling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    POOLING_UNSPECIFIED: _ClassVar[Pooling]
    POOLING_LAST: _ClassVar[Pooling]
    POOLING_MEAN: _ClassVar[Pooling]
    POOLING_FIRST: _ClassVar[Pooling]
    POOLING_CLASSIFIER: _ClassVar[Pooling]
POOLING_UNSPECIFIED: Pooling
POOLING_LAST: Pooling
POOLING_MEAN: Pooling
POOLING_FIRST: Pooling
POOLING_CLASSIFIER: Pooling

class RouterFrame(_message.Message):
    __slots__ = ("router_id", "node_id", "jobs", "cancels", "released", "proof", "closed_sessions", "flushes", "wants_cache", "calls", "needs")
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    CLOSED_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    FLUSHES_FIELD_NUMBER: _ClassVar[int]
    WANTS_CACHE_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FIELD_NUMBER: _ClassVar[int]
    router_id: str
    node_id: str
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    released: bool
    proof: _cluster_pb2.Proof
    closed_sessions: _containers.RepeatedScalarFieldContainer[str]
    flushes: _containers.RepeatedScalarFieldContainer[int]
    wants_cache: bool
    calls: _containers.RepeatedCompositeFieldContainer[NodeCall]
    needs: Needs
    def __init__(self, router_id: _Optional[str] = ..., node_id: _Optional[str] = ..., jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ..., cancels: _Optional[_Iterable[int]] = ..., released: _Optional[bool] = ..., proof: _Optional[_Union[_cluster_pb2.Proof, _Mapping]] = ..., closed_sessions: _Optional[_Iterable[str]] = ..., flushes: _Optional[_Iterable[int]] = ..., wants_cache: _Optional[bool] = ..., calls: _Optional[_Iterable[_Union[NodeCall, _Mapping]]] = ..., needs: _Optional[_Union[Needs, _Mapping]] = ...) -> None: ...

class Needs(_message.Message):
    __slots__ = ("wanted", "earlier_weights", "adapters", "holders")
    WANTED_FIELD_NUMBER: _ClassVar[int]
    EARLIER_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    wanted: _cluster_pb2.ModelState
    earlier_weights: bool
    adapters: _containers.RepeatedCompositeFieldContainer[_cluster_pb2.Adapter]
    holders: _containers.RepeatedCompositeFieldContainer[Peer]
    def __init__(self, wanted: _Optional[_Union[_cluster_pb2.ModelState, _Mapping]] = ..., earlier_weights: _Optional[bool] = ..., adapters: _Optional[_Iterable[_Union[_cluster_pb2.Adapter, _Mapping]]] = ..., holders: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ...) -> None: ...

class NodeCall(_message.Message):
    __slots__ = ("id", "request", "model_call")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    MODEL_CALL_FIELD_NUMBER: _ClassVar[int]
    id: int
    request: _admin_pb2.AdminRequest
    model_call: ModelCall
    def __init__(self, id: _Optional[int] = ..., request: _Optional[_Union[_admin_pb2.AdminRequest, _Mapping]] = ..., model_call: _Optional[_Union[ModelCall, _Mapping]] = ...) -> None: ...

class ModelCall(_message.Message):
    __slots__ = ("change_id", "claim", "stage_weights", "data", "end_of_data", "stage_from", "stage_adapter", "discard", "join_group", "leave_group", "get_weights", "end_loan")
    CHANGE_ID_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    STAGE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    END_OF_DATA_FIELD_NUMBER: _ClassVar[int]
    STAGE_FROM_FIELD_NUMBER: _ClassVar[int]
    STAGE_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    JOIN_GROUP_FIELD_NUMBER: _ClassVar[int]
    LEAVE_GROUP_FIELD_NUMBER: _ClassVar[int]
    GET_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    END_LOAN_FIELD_NUMBER: _ClassVar[int]
    change_id: str
    claim: bool
    stage_weights: _model_pb2.UpdateWeights
    data: bytes
    end_of_data: bool
    stage_from: Peer
    stage_adapter: _model_pb2.LoadAdapter
    discard: bool
    join_group: _model_pb2.JoinGroup
    leave_group: _model_pb2.LeaveGroup
    get_weights: _model_pb2.GetWeightsRequest
    end_loan: bool
    def __init__(self, change_id: _Optional[str] = ..., claim: _Optional[bool] = ..., stage_weights: _Optional[_Union[_model_pb2.UpdateWeights, _Mapping]] = ..., data: _Optional[bytes] = ..., end_of_data: _Optional[bool] = ..., stage_from: _Optional[_Union[Peer, _Mapping]] = ..., stage_adapter: _Optional[_Union[_model_pb2.LoadAdapter, _Mapping]] = ..., discard: _Optional[bool] = ..., join_group: _Optional[_Union[_model_pb2.JoinGroup, _Mapping]] = ..., leave_group: _Optional[_Union[_model_pb2.LeaveGroup, _Mapping]] = ..., get_weights: _Optional[_Union[_model_pb2.GetWeightsRequest, _Mapping]] = ..., end_loan: _Optional[bool] = ...) -> None: ...

class NodeAnswer(_message.Message):
    __slots__ = ("id", "result", "digest", "weights", "out_of_reach")
    ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_REACH_FIELD_NUMBER: _ClassVar[int]
    id: int
    result: _admin_pb2.AdminResult
    digest: str
    weights: _model_pb2.GetWeightsResponse
    out_of_reach: bool
    def __init__(self, id: _Optional[int] = ..., result: _Optional[_Union[_admin_pb2.AdminResult, _Mapping]] = ..., digest: _Optional[str] = ..., weights: _Optional[_Union[_model_pb2.GetWeightsResponse, _Mapping]] = ..., out_of_reach: _Optional[bool] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("attempt", "router_id", "tokens", "prompt_length", "max_length", "stop_token_ids", "sampling", "cache_namespace", "priority", "age_s", "timeout_s", "prefill", "readout", "input_embeds", "session", "second_segment", "holder", "held_tokens", "rid", "traceparent", "weights", "adapter", "media")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ROUTER_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CACHE_NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    READOUT_FIELD_NUMBER: _ClassVar[int]
    INPUT_EMBEDS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SECOND_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    HELD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    router_id: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    max_length: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling: Sampling
    cache_namespace: str
    priority: int
    age_s: float
    timeout_s: float
    prefill: Peer
    readout: Readout
    input_embeds: bytes
    session: str
    second_segment: int
    holder: Peer
    held_tokens: int
    rid: str
    traceparent: str
    weights: str
    adapter: str
    media: _containers.RepeatedCompositeFieldContainer[_media_pb2.Media]
    def __init__(self, attempt: _Optional[int] = ..., router_id: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., max_length: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., cache_namespace: _Optional[str] = ..., priority: _Optional[int] = ..., age_s: _Optional[float] = ..., timeout_s: _Optional[float] = ..., prefill: _Optional[_Union[Peer, _Mapping]] = ..., readout: _Optional[_Union[Readout, _Mapping]] = ..., input_embeds: _Optional[bytes] = ..., session: _Optional[str] = ..., second_segment: _Optional[int] = ..., holder: _Optional[_Union[Peer, _Mapping]] = ..., held_tokens: _Optional[int] = ..., rid: _Optional[str] = ..., traceparent: _Optional[str] = ..., weights: _Optional[str] = ..., adapter: _Optional[str] = ..., media: _Optional[_Iterable[_Union[_media_pb2.Media, _Mapping]]] = ...) -> None: ...

class Readout(_message.Message):
    __slots__ = ("logprobs_from", "hidden_states", "pooling")
    LOGPROBS_FROM_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    logprobs_from: int
    hidden_states: bool
    pooling: Pooling
    def __init__(self, logprobs_from: _Optional[int] = ..., hidden_states: _Optional[bool] = ..., pooling: _Optional[_Union[Pooling, str]] = ...) -> None: ...

class PromptOutput(_message.Message):
    __slots__ = ("logprobs", "top_tokens", "top_logprobs", "listed", "hidden_states", "pooled")
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LISTED_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    listed: _containers.RepeatedScalarFieldContainer[float]
    hidden_states: bytes
    pooled: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, logprobs: _Optional[_Iterable[float]] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., listed: _Optional[_Iterable[float]] = ..., hidden_states: _Optional[bytes] = ..., pooled: _Optional[_Iterable[float]] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("id", "bootstrap_address")
    ID_FIELD_NUMBER: _ClassVar[int]
    BOOTSTRAP_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    id: str
    bootstrap_address: str
    def __init__(self, id: _Optional[str] = ..., bootstrap_address: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty", "logprobs", "top_logprobs", "listed_tokens", "entropy", "hidden_states", "bias_tokens", "biases", "min_new_tokens", "grammar", "processor", "processor_params_json", "logprob_temperature")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LISTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    BIAS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_PARAMS_JSON_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logprobs: bool
    top_logprobs: int
    listed_tokens: _containers.RepeatedScalarFieldContainer[int]
    entropy: bool
    hidden_states: bool
    bias_tokens: _containers.RepeatedScalarFieldContainer[int]
    biases: _containers.RepeatedScalarFieldContainer[float]
    min_new_tokens: int
    grammar: Grammar
    processor: str
    processor_params_json: str
    logprob_temperature: float
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logprobs: _Optional[bool] = ..., top_logprobs: _Optional[int] = ..., listed_tokens: _Optional[_Iterable[int]] = ..., entropy: _Optional[bool] = ..., hidden_states: _Optional[bool] = ..., bias_tokens: _Optional[_Iterable[int]] = ..., biases: _Optional[_Iterable[float]] = ..., min_new_tokens: _Optional[int] = ..., grammar: _Optional[_Union[Grammar, _Mapping]] = ..., processor: _Optional[str] = ..., processor_params_json: _Optional[str] = ..., logprob_temperature: _Optional[float] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("source", "end_tokens")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    source: str
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, source: _Optional[str] = ..., end_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class NodeFrame(_message.Message):
    __slots__ = ("outputs", "failures", "member", "proof", "flushed", "cache", "answers", "load")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    member: _cluster_pb2.Member
    proof: _cluster_pb2.Proof
    flushed: _containers.RepeatedCompositeFieldContainer[Flushed]
    cache: _containers.RepeatedCompositeFieldContainer[CacheEvents]
    answers: _containers.RepeatedCompositeFieldContainer[NodeAnswer]
    load: _cluster_pb2.Load
    def __init__(self, outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., member: _Optional[_Union[_cluster_pb2.Member, _Mapping]] = ..., proof: _Optional[_Union[_cluster_pb2.Proof, _Mapping]] = ..., flushed: _Optional[_Iterable[_Union[Flushed, _Mapping]]] = ..., cache: _Optional[_Iterable[_Union[CacheEvents, _Mapping]]] = ..., answers: _Optional[_Iterable[_Union[NodeAnswer, _Mapping]]] = ..., load: _Optional[_Union[_cluster_pb2.Load, _Mapping]] = ...) -> None: ...

class CacheEvents(_message.Message):
    __slots__ = ("number", "reset", "on_device", "on_host", "gone")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    ON_DEVICE_FIELD_NUMBER: _ClassVar[int]
    ON_HOST_FIELD_NUMBER: _ClassVar[int]
    GONE_FIELD_NUMBER: _ClassVar[int]
    number: int
    reset: bool
    on_device: _containers.RepeatedScalarFieldContainer[int]
    on_host: _containers.RepeatedScalarFieldContainer[int]
    gone: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, number: _Optional[int] = ..., reset: _Optional[bool] = ..., on_device: _Optional[_Iterable[int]] = ..., on_host: _Optional[_Iterable[int]] = ..., gone: _Optional[_Iterable[int]] = ...) -> None: ...

class Flushed(_message.Message):
    __slots__ = ("id", "pages", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    pages: int
    error: str
    def __init__(self, id: _Optional[int] = ..., pages: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("attempt", "position", "token", "logprob", "top_tokens", "top_logprobs", "finish", "cached_tokens", "listed_logprobs", "entropy", "hidden_state", "prompt", "no_token", "retractions", "draft_tokens", "draft_tokens_accepted")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LISTED_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    NO_TOKEN_FIELD_NUMBER: _ClassVar[int]
    RETRACTIONS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    position: int
    token: int
    logprob: float
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    finish: _inference_pb2.FinishReason
    cached_tokens: int
    listed_logprobs: _containers.RepeatedScalarFieldContainer[float]
    entropy: float
    hidden_state: bytes
    prompt: PromptOutput
    no_token: bool
    retractions: int
    draft_tokens: int
    draft_tokens_accepted: int
    def __init__(self, attempt: _Optional[int] = ..., position: _Optional[int] = ..., token: _Optional[int] = ..., logprob: _Optional[float] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., finish: _Optional[_Union[_inference_pb2.FinishReason, str]] = ..., cached_tokens: _Optional[int] = ..., listed_logprobs: _Optional[_Iterable[float]] = ..., entropy: _Optional[float] = ..., hidden_state: _Optional[bytes] = ..., prompt: _Optional[_Union[PromptOutput, _Mapping]] = ..., no_token: _Optional[bool] = ..., retractions: _Optional[int] = ..., draft_tokens: _Optional[int] = ..., draft_tokens_accepted: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("attempt", "cause", "message")
    class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CAUSE_UNSPECIFIED: _ClassVar[Failure.Cause]
        CAUSE_RETURNED: _ClassVar[Failure.Cause]
        CAUSE_HANDOFF: _ClassVar[Failure.Cause]
        CAUSE_REFUSED: _ClassVar[Failure.Cause]
        CAUSE_EXPIRED: _ClassVar[Failure.Cause]
        CAUSE_INVALID: _ClassVar[Failure.Cause]
    CAUSE_UNSPECIFIED: Failure.Cause
    CAUSE_RETURNED: Failure.Cause
    CAUSE_HANDOFF: Failure.Cause
    CAUSE_REFUSED: Failure.Cause
    CAUSE_EXPIRED: Failure.Cause
    CAUSE_INVALID: Failure.Cause
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    cause: Failure.Cause
    message: str
    def __init__(self, attempt: _Optional[int] = ..., cause: _Optional[_Union[Failure.Cause, str]] = ..., message: _Optional[str] = ...) -> None: ...

class EngineCommand(_message.Message):
    __slots__ = ("frame", "detach", "drain", "leaving")
    FRAME_FIELD_NUMBER: _ClassVar[int]
    DETACH_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    frame: RouterFrame
    detach: str
    drain: bool
    leaving: bool
    def __init__(self, frame: _Optional[_Union[RouterFrame, _Mapping]] = ..., detach: _Optional[str] = ..., drain: _Optional[bool] = ..., leaving: _Optional[bool] = ...) -> None: ...

class EngineReport(_message.Message):
    __slots__ = ("frames", "load", "progress", "capacity", "start_error", "drained", "records", "wanted", "holdings")
    class FramesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: NodeFrame
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[NodeFrame, _Mapping]] = ...) -> None: ...
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    START_ERROR_FIELD_NUMBER: _ClassVar[int]
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.MessageMap[str, NodeFrame]
    load: _cluster_pb2.Load
    progress: str
    capacity: _cluster_pb2.Capacity
    start_error: str
    drained: bool
    records: _containers.RepeatedCompositeFieldContainer[JobRecord]
    wanted: _cluster_pb2.ModelState
    holdings: _cluster_pb2.Holdings
    def __init__(self, frames: _Optional[_Mapping[str, NodeFrame]] = ..., load: _Optional[_Union[_cluster_pb2.Load, _Mapping]] = ..., progress: _Optional[str] = ..., capacity: _Optional[_Union[_cluster_pb2.Capacity, _Mapping]] = ..., start_error: _Optional[str] = ..., drained: _Optional[bool] = ..., records: _Optional[_Iterable[_Union[JobRecord, _Mapping]]] = ..., wanted: _Optional[_Union[_cluster_pb2.ModelState, _Mapping]] = ..., holdings: _Optional[_Union[_cluster_pb2.Holdings, _Mapping]] = ...) -> None: ...

class JobRecord(_message.Message):
    __slots__ = ("rid", "traceparent", "remote", "for_peer", "arrived", "admitted", "started", "first_token", "ended", "transfer_s", "finished", "given_tokens", "cached_tokens", "new_tokens", "retractions")
    RID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    FOR_PEER_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_FIELD_NUMBER: _ClassVar[int]
    ADMITTED_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_S_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    GIVEN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RETRACTIONS_FIELD_NUMBER: _ClassVar[int]
    rid: str
    traceparent: str
    remote: bool
    for_peer: bool
    arrived: float
    admitted: float
    started: float
    first_token: float
    ended: float
    transfer_s: float
    finished: bool
    given_tokens: int
    cached_tokens: int
    new_tokens: int
    retractions: int
    def __init__(self, rid: _Optional[str] = ..., traceparent: _Optional[str] = ..., remote: _Optional[bool] = ..., for_peer: _Optional[bool] = ..., arrived: _Optional[float] = ..., admitted: _Optional[float] = ..., started: _Optional[float] = ..., first_token: _Optional[float] = ..., ended: _Optional[float] = ..., transfer_s: _Optional[float] = ..., finished: _Optional[bool] = ..., given_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., new_tokens: _Optional[int] = ..., retractions: _Optional[int] = ...) -> None: ...
