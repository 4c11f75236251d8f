from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_UNSPECIFIED: _ClassVar[Role]
    ROLE_PREFILL: _ClassVar[Role]
    ROLE_DECODE: _ClassVar[Role]
    ROLE_ROUTER: _ClassVar[Role]
    ROLE_GATEWAY: _ClassVar[Role]

class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATE_UNSPECIFIED: _ClassVar[State]
    STATE_STARTING: _ClassVar[State]
    STATE_READY: _ClassVar[State]
    STATE_PAUSED: _ClassVar[State]
    STATE_DRAINING: _ClassVar[State]

class Running(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RUNNING_UNSPECIFIED: _ClassVar[Running]
    RUNNING_FINISH: _ClassVar[Running]
    RUNNING_ABORT: _ClassVar[Running]
    RUNNING_CONTINUE: _ClassVar[Running]
ROLE_UNSPECIFIED: Role
ROLE_PREFILL: Role
ROLE_DECODE: Role
ROLE_ROUTER: Role
ROLE_GATEWAY: Role
STATE_UNSPECIFIED: State
STATE_STARTING: State
STATE_READY: State
STATE_PAUSED: State
STATE_DRAINING: State
RUNNING_UNSPECIFIED: Running
RUNNING_FINISH: Running
RUNNING_ABORT: Running
RUNNING_CONTINUE: Running

class Member(_message.Message):
    __slots__ = ("id", "role", "state", "host", "pid", "address", "metrics_address", "capacity", "load", "progress", "routers", "started_ms", "planning", "wanted", "holdings")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    METRICS_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    ROUTERS_FIELD_NUMBER: _ClassVar[int]
    STARTED_MS_FIELD_NUMBER: _ClassVar[int]
    PLANNING_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: Role
    state: State
    host: str
    pid: int
    address: str
    metrics_address: str
    capacity: Capacity
    load: Load
    progress: str
    routers: _containers.RepeatedScalarFieldContainer[str]
    started_ms: int
    planning: Planning
    wanted: ModelState
    holdings: Holdings
    def __init__(self, id: _Optional[str] = ..., role: _Optional[_Union[Role, str]] = ..., state: _Optional[_Union[State, str]] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., address: _Optional[str] = ..., metrics_address: _Optional[str] = ..., capacity: _Optional[_Union[Capacity, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., progress: _Optional[str] = ..., routers: _Optional[_Iterable[str]] = ..., started_ms: _Optional[int] = ..., planning: _Optional[_Union[Planning, _Mapping]] = ..., wanted: _Optional[_Union[ModelState, _Mapping]] = ..., holdings: _Optional[_Union[Holdings, _Mapping]] = ...) -> None: ...

class ModelState(_message.Message):
    __slots__ = ("generation", "author", "weights", "adapters", "pause", "released")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    AUTHOR_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    generation: int
    author: str
    weights: WeightVersion
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    pause: Pause
    released: Memory
    def __init__(self, generation: _Optional[int] = ..., author: _Optional[str] = ..., weights: _Optional[_Union[WeightVersion, _Mapping]] = ..., adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ..., pause: _Optional[_Union[Pause, _Mapping]] = ..., released: _Optional[_Union[Memory, _Mapping]] = ...) -> None: ...

class WeightVersion(_message.Message):
    __slots__ = ("id", "version", "digest", "path", "running", "number")
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    id: str
    version: str
    digest: str
    path: str
    running: Running
    number: int
    def __init__(self, id: _Optional[str] = ..., version: _Optional[str] = ..., digest: _Optional[str] = ..., path: _Optional[str] = ..., running: _Optional[_Union[Running, str]] = ..., number: _Optional[int] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("name", "digest", "path", "pinned")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    path: str
    pinned: bool
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., path: _Optional[str] = ..., pinned: _Optional[bool] = ...) -> None: ...

class Pause(_message.Message):
    __slots__ = ("mode", "since")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MODE_ABORT: _ClassVar[Pause.Mode]
        MODE_IN_PLACE: _ClassVar[Pause.Mode]
        MODE_RETRACT: _ClassVar[Pause.Mode]
    MODE_ABORT: Pause.Mode
    MODE_IN_PLACE: Pause.Mode
    MODE_RETRACT: Pause.Mode
    MODE_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    mode: Pause.Mode
    since: int
    def __init__(self, mode: _Optional[_Union[Pause.Mode, str]] = ..., since: _Optional[int] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("kv_cache", "weights")
    KV_CACHE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    kv_cache: bool
    weights: bool
    def __init__(self, kv_cache: _Optional[bool] = ..., weights: _Optional[bool] = ...) -> None: ...

class Holdings(_message.Message):
    __slots__ = ("generation", "weights", "adapters", "released", "trouble")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    generation: int
    weights: WeightVersion
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    released: Memory
    trouble: str
    def __init__(self, generation: _Optional[int] = ..., weights: _Optional[_Union[WeightVersion, _Mapping]] = ..., adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ..., released: _Optional[_Union[Memory, _Mapping]] = ..., trouble: _Optional[str] = ...) -> None: ...

class Planning(_message.Message):
    __slots__ = ("wanted_prefill", "wanted_decode")
    WANTED_PREFILL_FIELD_NUMBER: _ClassVar[int]
    WANTED_DECODE_FIELD_NUMBER: _ClassVar[int]
    wanted_prefill: int
    wanted_decode: int
    def __init__(self, wanted_prefill: _Optional[int] = ..., wanted_decode: _Optional[int] = ...) -> None: ...

class Proof(_message.Message):
    __slots__ = ("nonce", "mac")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    MAC_FIELD_NUMBER: _ClassVar[int]
    nonce: bytes
    mac: bytes
    def __init__(self, nonce: _Optional[bytes] = ..., mac: _Optional[bytes] = ...) -> None: ...

class Capacity(_message.Message):
    __slots__ = ("fingerprint", "bootstrap_address", "vocab_size", "context_length", "kv_tokens", "max_running_requests", "ranks", "computes_prompts", "device", "weight_bytes", "kv_bytes_per_token", "hidden_size", "logit_processors", "computes_when_faster", "chunk_tokens", "itl_target_s", "kv_host_tokens", "shares_prefixes", "max_adapters", "adapter_slots", "data_parallel_rank", "speculative_algorithm")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BOOTSTRAP_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    COMPUTES_PROMPTS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    LOGIT_PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    COMPUTES_WHEN_FASTER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ITL_TARGET_S_FIELD_NUMBER: _ClassVar[int]
    KV_HOST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SHARES_PREFIXES_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOTS_FIELD_NUMBER: _ClassVar[int]
    DATA_PARALLEL_RANK_FIELD_NUMBER: _ClassVar[int]
    SPECULATIVE_ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    fingerprint: Fingerprint
    bootstrap_address: str
    vocab_size: int
    context_length: int
    kv_tokens: int
    max_running_requests: int
    ranks: int
    computes_prompts: bool
    device: str
    weight_bytes: int
    kv_bytes_per_token: int
    hidden_size: int
    logit_processors: _containers.RepeatedScalarFieldContainer[str]
    computes_when_faster: bool
    chunk_tokens: int
    itl_target_s: float
    kv_host_tokens: int
    shares_prefixes: bool
    max_adapters: int
    adapter_slots: int
    data_parallel_rank: int
    speculative_algorithm: str
    def __init__(self, fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., bootstrap_address: _Optional[str] = ..., vocab_size: _Optional[int] = ..., context_length: _Optional[int] = ..., kv_tokens: _Optional[int] = ..., max_running_requests: _Optional[int] = ..., ranks: _Optional[int] = ..., computes_prompts: _Optional[bool] = ..., device: _Optional[str] = ..., weight_bytes: _Optional[int] = ..., kv_bytes_per_token: _Optional[int] = ..., hidden_size: _Optional[int] = ..., logit_processors: _Optional[_Iterable[str]] = ..., computes_when_faster: _Optional[bool] = ..., chunk_tokens: _Optional[int] = ..., itl_target_s: _Optional[float] = ..., kv_host_tokens: _Optional[int] = ..., shares_prefixes: _Optional[bool] = ..., max_adapters: _Optional[int] = ..., adapter_slots: _Optional[int] = ..., data_parallel_rank: _Optional[int] = ..., speculative_algorithm: _Optional[str] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("model", "overrides", "weights", "dtype", "page_size", "kv_layout", "deterministic", "drafter")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OVERRIDES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    KV_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    model: str
    overrides: str
    weights: str
    dtype: str
    page_size: int
    kv_layout: str
    deterministic: str
    drafter: str
    def __init__(self, model: _Optional[str] = ..., overrides: _Optional[str] = ..., weights: _Optional[str] = ..., dtype: _Optional[str] = ..., page_size: _Optional[int] = ..., kv_layout: _Optional[str] = ..., deterministic: _Optional[str] = ..., drafter: _Optional[str] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("running", "waiting", "queued_tokens", "kv_pages", "prompt_tokens_computed", "kv_tokens_received", "retractions", "draft_tokens_accepted", "tokens_generated", "streams", "stream_tokens", "costs", "busy_s", "tiers", "prompts_computed", "adapters_paged_in", "draft_tokens")
    class TiersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TierLoad
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TierLoad, _Mapping]] = ...) -> None: ...
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_PAGES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_COMPUTED_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    RETRACTIONS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_GENERATED_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    STREAM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    BUSY_S_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_COMPUTED_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_PAGED_IN_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    running: int
    waiting: int
    queued_tokens: int
    kv_pages: PageCounts
    prompt_tokens_computed: int
    kv_tokens_received: int
    retractions: int
    draft_tokens_accepted: int
    tokens_generated: int
    streams: int
    stream_tokens: int
    costs: Costs
    busy_s: float
    tiers: _containers.MessageMap[str, TierLoad]
    prompts_computed: int
    adapters_paged_in: int
    draft_tokens: int
    def __init__(self, running: _Optional[int] = ..., waiting: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., kv_pages: _Optional[_Union[PageCounts, _Mapping]] = ..., prompt_tokens_computed: _Optional[int] = ..., kv_tokens_received: _Optional[int] = ..., retractions: _Optional[int] = ..., draft_tokens_accepted: _Optional[int] = ..., tokens_generated: _Optional[int] = ..., streams: _Optional[int] = ..., stream_tokens: _Optional[int] = ..., costs: _Optional[_Union[Costs, _Mapping]] = ..., busy_s: _Optional[float] = ..., tiers: _Optional[_Mapping[str, TierLoad]] = ..., prompts_computed: _Optional[int] = ..., adapters_paged_in: _Optional[int] = ..., draft_tokens: _Optional[int] = ...) -> None: ...

class Costs(_message.Message):
    __slots__ = ("decode_step_s", "mixed_step_s", "row_s", "dense_row_s", "stream_key_s", "chunk_pair_s", "chunk_key_s", "received_token_s")
    DECODE_STEP_S_FIELD_NUMBER: _ClassVar[int]
    MIXED_STEP_S_FIELD_NUMBER: _ClassVar[int]
    ROW_S_FIELD_NUMBER: _ClassVar[int]
    DENSE_ROW_S_FIELD_NUMBER: _ClassVar[int]
    STREAM_KEY_S_FIELD_NUMBER: _ClassVar[int]
    CHUNK_PAIR_S_FIELD_NUMBER: _ClassVar[int]
    CHUNK_KEY_S_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    decode_step_s: float
    mixed_step_s: float
    row_s: float
    dense_row_s: float
    stream_key_s: float
    chunk_pair_s: float
    chunk_key_s: float
    received_token_s: float
    def __init__(self, decode_step_s: _Optional[float] = ..., mixed_step_s: _Optional[float] = ..., row_s: _Optional[float] = ..., dense_row_s: _Optional[float] = ..., stream_key_s: _Optional[float] = ..., chunk_pair_s: _Optional[float] = ..., chunk_key_s: _Optional[float] = ..., received_token_s: _Optional[float] = ...) -> None: ...

class TierLoad(_message.Message):
    __slots__ = ("hit_tokens", "written_tokens", "misses", "held_tokens", "token_s")
    class MissesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    HELD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    hit_tokens: int
    written_tokens: int
    misses: _containers.ScalarMap[str, int]
    held_tokens: int
    token_s: float
    def __init__(self, hit_tokens: _Optional[int] = ..., written_tokens: _Optional[int] = ..., misses: _Optional[_Mapping[str, int]] = ..., held_tokens: _Optional[int] = ..., token_s: _Optional[float] = ...) -> None: ...

class PageCounts(_message.Message):
    __slots__ = ("total", "free", "cached", "in_use")
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    total: int
    free: int
    cached: int
    in_use: int
    def __init__(self, total: _Optional[int] = ..., free: _Optional[int] = ..., cached: _Optional[int] = ..., in_use: _Optional[int] = ...) -> None: ...
