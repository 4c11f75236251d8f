"""The JSON of the routes that describe the cluster."""

import json
from collections.abc import Iterable

from baton import __version__
from baton.client.model_calls import MEMORY_TAGS
from baton.cluster.membership import role_name
from baton.gateway.reply import Json
from baton.proto import cluster_pb2
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import Holdings, Member, ModelState, Pause
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE


def model_view(model: pb.ListModelsResponse.Model) -> Json:
    return {
        "id": model.id,
        "object": "model",
        "created": model.created,
        "owned_by": "baton",
        "max_model_len": model.context_length or None,
        "vocab_size": model.vocab_size or None,
        "parent": model.parent or None,
    }


def cluster_view(cluster: pb.GetClusterResponse) -> Json:
    return {
        "nodes": [_node_view(node) for node in cluster.nodes],
        "routers": [{"id": router.id, "host": router.host, "pid": router.pid} for router in cluster.routers],
        **model_state_view(cluster),
    }


def model_state_view(cluster: pb.GetClusterResponse) -> Json:
    """With no router's word, it is the latest that a member has heard of. Paths are no caller's business."""
    heard = [member.wanted for member in (*cluster.nodes, *cluster.routers)]
    state = cluster.model_state
    if not cluster.HasField("model_state"):
        state = max(heard, key=lambda each: (each.generation, each.author), default=state)
    return {
        **_served_view(state),
        "paused": state.HasField("pause"),
        "pause_mode": Pause.Mode.Name(state.pause.mode).removeprefix("MODE_").lower()
        if state.HasField("pause")
        else None,
    }


def model_info_view(info: pb.ModelInfo) -> Json:
    """The paths are the served name, since a folder on the server is no caller's business."""
    return {
        **dict.fromkeys(("model_path", "tokenizer_path", "served_model_name"), info.served_model_name),
        "model_type": info.model_type,
        "architectures": list(info.architectures),
        "is_generation": info.is_generation,
        "has_image_understanding": MEDIA_KIND_IMAGE in info.media_kinds,
        "has_audio_understanding": MEDIA_KIND_AUDIO in info.media_kinds,
        "context_length": info.context_length or None,
        "vocab_size": info.vocab_size or None,
        "hidden_size": info.hidden_size or None,
        "preferred_sampling_params": json.loads(info.preferred_sampling_params_json or "{}") or None,
        "tool_call_parser": info.tool_call_parser or None,
        "reasoning_parser": info.reasoning_parser or None,
        "logit_processors": list(info.logit_processors),
        "weight_version": info.weight_version or None,
    }


def load_view(cluster: pb.GetClusterResponse) -> list[Json]:
    return [
        {
            "dp_rank": node.capacity.data_parallel_rank,
            "id": node.id,
            "role": role_name(node.role),
            "num_reqs": node.load.running + node.load.waiting,
            "num_waiting_reqs": node.load.waiting,
            "num_tokens": node.load.kv_pages.in_use * node.capacity.fingerprint.page_size + node.load.queued_tokens,
        }
        for node in cluster.nodes
    ]


def server_info_view(cluster: pb.GetClusterResponse) -> Json:
    nodes = [
        {
            **_identity(node),
            "device": node.capacity.device,
            "dtype": node.capacity.fingerprint.dtype,
            "context_length": node.capacity.context_length,
            "kv_tokens": node.capacity.kv_tokens,
            "page_size": node.capacity.fingerprint.page_size,
            "max_running_requests": node.capacity.max_running_requests,
            "weight_bytes": node.capacity.weight_bytes,
            "kv_bytes_per_token": node.capacity.kv_bytes_per_token,
            "speculative_algorithm": node.capacity.speculative_algorithm or "none",
            "spec_accept_rate": node.load.draft_tokens_accepted / node.load.draft_tokens
            if node.load.draft_tokens
            else None,
        }
        for node in cluster.nodes
        if node.HasField("capacity")
    ]
    return {"version": __version__, "nodes": nodes}


def targets_view(members: Iterable[Member], is_https: bool = False) -> list[Json]:
    """In the format of Prometheus's HTTP service discovery. Only gateways serve their metrics over HTTPS."""

    def labels(member: Member) -> Json:
        scheme = {"__scheme__": "https"} if is_https and member.role == cluster_pb2.ROLE_GATEWAY else {}
        return {"role": role_name(member.role), "member": member.id} | scheme

    return [
        {"targets": [member.metrics_address], "labels": labels(member)}
        for member in sorted(members, key=lambda member: member.id)
        if member.metrics_address
    ]


def _node_view(node: Member) -> Json:
    load, pages = node.load, node.load.kv_pages
    return {
        **_identity(node),
        "state": cluster_pb2.State.Name(node.state).removeprefix("STATE_").lower(),
        "running": load.running,
        "waiting": load.waiting,
        "kv_pages": {"total": pages.total, "free": pages.free, "cached": pages.cached, "in_use": pages.in_use},
        "prompt_tokens_computed": load.prompt_tokens_computed,
        "kv_tokens_received": load.kv_tokens_received,
        "retractions": load.retractions,
        "draft_tokens": load.draft_tokens,
        "draft_tokens_accepted": load.draft_tokens_accepted,
        "ranks": node.capacity.ranks or 1,
        **_served_view(node.holdings),
        "progress": node.progress,
        "trouble": node.holdings.trouble or None,
    }


def _served_view(served: ModelState | Holdings) -> Json:
    return {
        "weight_version": served.weights.version or None,
        "adapters": [adapter.name for adapter in served.adapters],
        "released": [tag for tag in MEMORY_TAGS if getattr(served.released, tag)],
    }


def _identity(node: Member) -> Json:
    return {"id": node.id, "role": role_name(node.role), "host": node.host, "pid": node.pid}
