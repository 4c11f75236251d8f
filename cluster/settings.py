"""Every flag, once. The command line, `BATON_*` variables and `--config` files are all derived from this table."""

from dataclasses import dataclass, field
from typing import Any, Literal

UP = frozenset({"up"})
GATEWAY = UP | {"gateway"}
ROUTER = UP | {"router"}
NODE = UP | {"prefill", "decode"}
EVERY_PART = GATEWAY | ROUTER | NODE
CHAT = frozenset({"chat"})
BENCH = frozenset({"bench"})
CLIENT = CHAT | BENCH | {"status"}


def flag(default: Any, commands: frozenset[str], help: str, **rules: Any) -> Any:
    """A field that `commands` take as a flag. `rules` may hold `min`, `max`, `secret` and a choice's `aliases`."""
    return field(default=default, repr=not rules.get("secret"), metadata={"commands": commands, "help": help, **rules})


@dataclass(frozen=True)
class Settings:
    # MODEL. The command line resolves a Hugging Face name, so a router or node always sees a local folder.
    model: str = ""

    prefill: int = flag(1, UP, "Prefill nodes to start; 0 gives a single-node server.", min=0)
    decode: int = flag(1, ROUTER, "Decode nodes to start; with 0, a router expects none and generates nothing.", min=0)
    routers: int = flag(1, UP, "Routers to start.", min=1)
    no_restart: bool = flag(False, UP, "Leave a dead process dead.")

    host: str = flag("127.0.0.1", EVERY_PART | CLIENT, "Address to listen on; for a client, the gateway's.")
    advertise_host: str | None = flag(None, EVERY_PART, "Address at which peers reach this process, if not --host.")
    port: int = flag(8000, GATEWAY | CLIENT, "HTTP port; with 0, a server picks a free one.", min=0, max=65535)
    grpc_port: int = flag(50051, ROUTER, "The router's gRPC port; 0 picks a free one.", min=0, max=65535)
    node_port: int = flag(0, NODE - UP, "The node's gRPC port; 0 picks a free one.", min=0, max=65535)
    bootstrap_port: int = flag(0, NODE - UP, "The node's KV port; 0 picks a free one.", min=0, max=65535)
    metrics_port: int = flag(0, (ROUTER | NODE) - UP, "Port of /metrics and the probes; 0 picks one.", min=0, max=65535)
    cluster: str | None = flag(None, EVERY_PART, "Parts that share this name find each other; 'default' if unset.")
    etcd: str | None = flag(None, EVERY_PART, "URL[,URL] of etcd, for membership in place of the run directory.")
    etcd_ca: str | None = flag(None, EVERY_PART, "PEM file of the CA of an https etcd; gRPC's public roots if unset.")
    etcd_cert: str | None = flag(None, EVERY_PART, "PEM file of the client certificate to show to etcd.")
    etcd_key: str | None = flag(None, EVERY_PART, "PEM file of that certificate's key.")
    etcd_user: str | None = flag(None, EVERY_PART, "User to log in to etcd as.")
    etcd_password: str | None = flag(None, EVERY_PART, "That user's password.", secret=True)
    log_level: Literal["debug", "info", "warning", "error"] = flag("info", EVERY_PART, "Least level that is logged.")
    log_format: Literal["text", "json"] = flag("text", EVERY_PART, "One line a record, as text or as a JSON object.")
    otlp_traces_endpoint: str | None = flag(None, EVERY_PART, "Where to send OpenTelemetry traces; none if unset.")
    gateway_workers: int = flag(1, GATEWAY, "HTTP worker processes that share the gateway's port.", min=1, max=256)
    metrics_labels: str | None = flag(None, GATEWAY, "NAME[,NAME]: labels that a request may give its metrics.")
    metrics_label_values: int = flag(32, GATEWAY, "Most values that each of those labels takes.", min=1, max=10_000)
    log_requests: bool = flag(False, ROUTER, "Log each request, at --log-requests-level.")
    log_requests_level: int | None = flag(
        None, ROUTER, "0: metadata; 1: and parameters; 2, if unset: and text, cut short; 3: everything.", min=0, max=3
    )
    dump_requests_folder: str | None = flag(None, ROUTER, "Record each request and its answer here, for baton replay.")
    dump_requests_size: str | None = flag(None, ROUTER, "Most that those records may take; 1GB if unset.")
    crash_dump_folder: str | None = flag(None, ROUTER, "On a crash, write the open and recent requests here.")

    api_key: str | None = flag(
        None,
        GATEWAY | ROUTER | CLIENT,
        "Bearer token that callers must show.",
        secret=True,
    )
    admin_key: str | None = flag(None, GATEWAY | ROUTER, "Bearer token for admin calls; off if unset.", secret=True)
    cluster_secret: str | None = flag(
        None, ROUTER | NODE, "What routers and nodes prove to each other; needed beyond loopback.", secret=True
    )
    ssl_certfile: str | None = flag(None, GATEWAY, "PEM certificate chain with which the gateway serves HTTPS.")
    ssl_keyfile: str | None = flag(None, GATEWAY, "Its private key, if that is in a file of its own.")
    tls_ca: str | None = flag(None, EVERY_PART, "PEM authority for mutual TLS on gRPC and the KV path.")
    tls_cert: str | None = flag(None, EVERY_PART, "This process's PEM certificate for mutual TLS.")
    tls_key: str | None = flag(None, EVERY_PART, "This process's PEM private key for mutual TLS.")
    tls_server_name: str | None = flag(None, EVERY_PART, "Name in peers' certificates, if not their address.")

    revision: str | None = flag(None, ROUTER | NODE, "Branch, tag or commit of a Hugging Face model.")
    served_model_name: str | None = flag(None, ROUTER | CHAT | BENCH, "The name that requests use; MODEL if unset.")
    max_queued_requests: int = flag(1024, ROUTER, "Requests that may wait; more get 503.", min=0)
    node_wait_timeout: float = flag(60.0, ROUTER, "Seconds that a request waits for a node before its 503.", min=0)
    chat_template: str | None = flag(None, ROUTER, "A built-in name, or a .jinja or .json file; the model's if unset.")
    completion_template: str | None = flag(None, ROUTER, "A built-in name or .json file of a fill-in-the-middle form.")
    tool_call_parser: str = flag("auto", ROUTER, "hermes, llama3 or mistral; auto tells by the chat template.")
    reasoning_parser: str = flag("auto", ROUTER, "How the model marks reasoning; auto tells by the chat template.")
    preferred_sampling_params: str = flag("{}", ROUTER, "A JSON object of values for what a request leaves unset.")
    session_timeout: float = flag(600.0, ROUTER, "Idle seconds after which a session ends, unless it asks.", min=0.001)
    routing_policy: Literal["cache_aware", "round_robin", "least_load"] = flag(
        "cache_aware", ROUTER, "cache_aware takes the node with the least expected time, by cached prefix and load."
    )
    auto_roles: bool = flag(False, ROUTER, "Switch nodes' roles to meet --ttft-target and --itl-target.")
    ttft_target: float | None = flag(None, ROUTER, "Milliseconds to a first token that --auto-roles plans for.", min=1)
    is_embedding: bool = flag(False, ROUTER | NODE, "Serve a decoder model's embeddings, and generate nothing.")
    logit_processors: str | None = flag(None, NODE, "NAME=MODULE:ATTRIBUTE[,...]: processors that requests may name.")

    weight_version: str = flag("default", NODE, "What replies call the weights that a node starts with.")
    enable_lora: bool = flag(False, NODE, "Serve LoRA adapters; --lora-paths implies it.")
    lora_paths: str | None = flag(None, NODE, "[NAME=]PATH ...: PEFT adapters to start with.")
    max_lora_rank: int = flag(64, NODE, "Highest rank of an adapter.", min=1, max=512)
    lora_target_modules: str = flag("all", NODE, "NAME ...: the projections that adapters may change, such as q_proj.")
    max_loras_per_batch: int = flag(16, NODE, "Adapters on the device at once; others wait in host memory.", min=1)
    max_loaded_loras: int = flag(256, NODE, "Most adapters that can be loaded.", min=1, max=2048)

    tp_size: int = flag(1, NODE, "Ranks that share each layer of a node.", min=1, max=256)
    prefill_tp_size: int | None = flag(None, UP, "--tp-size for the prefill nodes alone.", min=1, max=256)
    decode_tp_size: int | None = flag(None, UP, "--tp-size for the decode nodes alone.", min=1, max=256)
    pp_size: int = flag(1, NODE, "Stages that a node's layers are cut into, each with --tp-size ranks.", min=1, max=256)
    ep_size: int = flag(1, NODE, "Groups of a stage's ranks that each hold their own experts.", min=1, max=256)
    dp_size: int = flag(1, ROUTER, "Replicas of the prefill and decode nodes to start, or to expect.", min=1, max=256)
    dp_rank: int = flag(0, NODE - UP, "The node's replica, which a request may name.", min=0, max=65535)
    nnodes: int = flag(1, NODE - UP, "Hosts that the node's ranks are spread over.", min=1, max=256)
    node_rank: int = flag(0, NODE - UP, "Which of those hosts this is; the first serves.", min=0, max=255)
    dist_init_addr: str | None = flag(None, NODE - UP, "HOST:PORT on the first of those hosts, where the ranks meet.")

    speculative_algorithm: Literal["none", "ngram", "draft", "eagle", "mtp"] = flag(
        "none",
        NODE,
        "Where draft tokens come from: the history, a small model, or a head on the model's own states.",
        aliases={"standalone": "draft", "eagle3": "eagle", "nextn": "mtp"},  # SGLang's
    )
    speculative_draft_model_path: str | None = flag(
        None, NODE, "The folder or Hugging Face name of that model or head."
    )
    speculative_num_draft_tokens: int = flag(
        4, NODE, "Most draft tokens that a step verifies for a request.", min=1, max=16
    )
    speculative_always: bool = flag(
        False, NODE, "Draft as many tokens as fit, even where they are not expected to pay."
    )

    media_hosts: str | None = flag(
        None, ROUTER, "HOST[:PORT][,...]: where images and audio may be fetched; nowhere if unset."
    )
    max_media_count: int = flag(32, ROUTER, "Most images and clips in a request.", min=0, max=1024)
    max_image_pixels: int = flag(64_000_000, ROUTER, "Most pixels in an image file.", min=1)
    max_audio_seconds: float = flag(30.0, ROUTER, "Longest clip.", min=0.001)
    media_workers: int = flag(2, ROUTER, "Requests whose media a router prepares at once.", min=1, max=256)
    media_timeout: float = flag(
        30.0, ROUTER, "Seconds in which a request's media must be fetched and prepared.", min=0.001
    )

    device: str = flag("auto", NODE, "auto, cpu, cuda or cuda:N.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag(
        "auto", NODE, "auto is float32 on a CPU and bfloat16 on a GPU."
    )
    quantization: Literal["auto", "fp8", "int8", "int4"] = flag(
        "auto",
        NODE,
        "fp8 computes the layers' products in 8 bits, int8 and int4 shrink their weights; auto is as stored.",
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = flag(
        "auto", NODE, "auto keeps KV in --dtype; fp8, also called fp8_e4m3, in one byte a number."
    )
    attention_backend: Literal["auto", "triton", "flashinfer"] = flag(
        "auto", NODE, "A GPU's attention kernels; auto takes Triton, and cuDNN for long chunks."
    )
    prefill_attention_backend: Literal["auto", "triton", "flashinfer"] = flag(
        "auto", NODE, "The same for prompt chunks alone; auto follows --attention-backend."
    )
    decode_attention_backend: Literal["auto", "triton", "flashinfer"] = flag(
        "auto", NODE, "The same for decoding rows alone; auto follows --attention-backend."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = flag(
        "auto", NODE, "dummy makes seeded random weights from config.json alone."
    )
    json_model_override_args: str = flag("{}", ROUTER | NODE, "A JSON object whose values replace config.json's.")
    context_length: int | None = flag(None, NODE, "Most tokens in a prompt and its reply; the model's if unset.", min=2)
    kv_tokens: int | None = flag(None, NODE, "Size of a node's KV pool in tokens; sized from memory if unset.", min=1)
    mem_fraction_static: float | None = flag(
        None, NODE, "Share of the device's memory for a node's weights and KV pool.", min=0.001, max=1
    )
    kv_host_tokens: int = flag(0, NODE, "Tokens of KV that a node keeps in host memory, below its pool.", min=0)
    kv_store: str | None = flag(None, NODE, "A folder that keeps KV below that; nodes may share it.")
    kv_store_size: str | None = flag(None, NODE, "Most that the folder may hold, such as 500GB; 10GB if unset.")
    kv_prefetch: Literal["auto", "always"] = flag(
        "auto", NODE, "auto takes KV from a lower tier or a peer only when that is faster than computing it."
    )
    page_size: int = flag(16, NODE, "Tokens in a KV page; a power of two.", min=1, max=256)
    chunked_prefill_size: int | None = flag(
        None, NODE, "Most prompt tokens in one step; 512 on a CPU and 8192 on a GPU if unset.", min=1
    )
    itl_target: float | None = flag(
        None, ROUTER | NODE, "Milliseconds between tokens that chunks, placement and roles are chosen to keep.", min=1
    )
    max_running_requests: int = flag(256, NODE, "Most requests in a node's batch.", min=1, max=4096)
    threads: int | None = flag(None, NODE, "Compute threads of a node on a CPU; its share of cores if unset.", min=1)
    no_cpu_affinity: bool = flag(False, NODE, "Do not give a node on a GPU cores of its own.")
    transport: Literal["auto", "tcp", "ipc", "nixl"] = flag(
        "auto", NODE, "How pages travel; auto takes ipc on one host, and else tcp."
    )
    local_prefill: Literal["auto", "fallback", "never"] = flag(
        "auto", NODE, "When a decode node computes a prompt: if that is faster, if no prefill node can, or never."
    )
    deterministic: bool = flag(False, NODE, "Bitwise equal results however work is batched, cached or handed off.")
    watchdog_timeout: float = flag(300.0, NODE, "Seconds after which a node whose step is stuck ends itself.", min=1)
    profile_folder: str | None = flag(None, NODE, "Folder for /start_profile's traces; a temporary one if unset.")
    debug_tensor_dump_folder: str | None = flag(
        None, NODE, "Write each layer's output here; slow, and reveals prompts."
    )
    debug_tensor_dump_steps: int = flag(64, NODE, "Steps that a node dumps before it stops.", min=1)

    url: str | None = flag(None, CLIENT, "The server's URL, in place of --host and --port.")
    json: bool = flag(False, CLIENT - CHAT, "Print JSON in place of the table.")
    system: str | None = flag(None, CHAT, "A system message to open the conversation.")
    max_tokens: int | None = flag(None, CHAT, "Most tokens in a reply; no limit if unset.", min=1)
    temperature: float | None = flag(None, CHAT | BENCH, "If unset, the model's for chat and 0 for bench.", min=0)
    seed: int | None = flag(None, CHAT | BENCH, "Seeds chat's sampling or bench's prompts; random if unset.", min=0)
    concurrency: str = flag("1,32,128", BENCH, "N[,N]: how many requests run at once; a row for each.")
    input_len: int = flag(128, BENCH, "Tokens in each prompt.", min=1, max=1_000_000)
    output_len: int = flag(128, BENCH, "Tokens in each reply.", min=1)
    waves: int = flag(1, BENCH, "Waves of requests at each concurrency.", min=1)
    num_requests: int | None = flag(None, BENCH, "Requests in each row; makes --concurrency a closed loop.", min=1)
    duration: float | None = flag(
        None, BENCH, "Seconds of sending in each row, or of a trace; makes --concurrency a closed loop.", min=0.001
    )
    request_rate: str | None = flag(None, BENCH, "R[,R]: Poisson load of R requests a second; a row for each.")
    trace_file: str | None = flag(None, BENCH, "A Mooncake or Azure trace to replay.")
    trace_speed: str = flag("1", BENCH, "X[,X]: replay X times as fast as recorded; a row for each.")
    length_scale: float = flag(1.0, BENCH, "Multiplies the lengths in a trace.", min=0.0001, max=100)
    shared_prefix_len: int = flag(0, BENCH, "Tokens of each prompt that are a shared prefix.", min=0)
    shared_prefixes: int = flag(1, BENCH, "Different shared prefixes, which requests take in turn.", min=1)
    prompt_format: Literal["ids", "text", "chat"] = flag("ids", BENCH, "Send token ids, text, or a chat message.")
    allow_eos: bool = flag(False, BENCH, "Send no ignore_eos, and accept replies of any length.")
    json_schema: str | None = flag(None, BENCH, "A file with a JSON schema that every reply must fit.")
    slo_ttft_ms: float | None = flag(None, BENCH, "Target for the time to the first token.", min=0.001, max=1e9)
    slo_itl_ms: float | None = flag(None, BENCH, "Target for the time between tokens.", min=0.001, max=1e9)
    slo_percentile: float = flag(99.0, BENCH, "The percentile that must meet the targets.", min=1, max=100)
    search: bool = flag(False, BENCH, "Find the highest --request-rate or --trace-speed that meets the targets.")
    json_file: str | None = flag(None, BENCH, "Also write the report to this file, as JSON.")
    plot: str | None = flag(None, BENCH, "Draw latency against load into this .png, .svg or .pdf file.")
