"""What the page polls. Counters run from their process's start, and the page takes their differences."""

import math
import time
from collections import Counter

from prometheus_client import CollectorRegistry

from baton import __version__
from baton.gateway.reply import Json
from baton.gateway.views import cluster_view
from baton.proto import inference_pb2 as pb

LATENCIES = {
    "baton_gateway_time_to_first_token_seconds": "first_token",
    "baton_gateway_time_between_tokens_seconds": "between_tokens",
    "baton_gateway_request_duration_seconds": "duration",
}


def snapshot(cluster: pb.GetClusterResponse, info: pb.ModelInfo | None, registry: CollectorRegistry) -> Json:
    """`info` is None while no router answers."""
    view = cluster_view(cluster)
    for shown, node in zip(view["nodes"], cluster.nodes, strict=True):
        shown["device"] = node.capacity.device
        shown["kv_bytes_per_token"] = node.capacity.kv_bytes_per_token
        shown["tokens_generated"] = node.load.tokens_generated
    return view | {
        "version": __version__,
        "now_s": time.monotonic(),
        "model": info and {"name": info.served_model_name, "generates": info.is_generation},
        "ready": cluster.ready,
        "unready_reason": cluster.unready_reason,
        "open_requests": registry.get_sample_value("baton_gateway_open_requests"),
        "latency": _latencies(registry),
    }


def _latencies(registry: CollectorRegistry) -> Json:
    """For each, its buckets' bounds and cumulative counts, over all custom labels. The last bound is infinite."""
    latencies = {}
    for family in registry.collect():
        if family.name in LATENCIES:
            counts: Counter[float] = Counter()
            for sample in family.samples:
                if sample.name.endswith("_bucket"):
                    counts[float(sample.labels["le"])] += int(sample.value)
            bounds_s = [bound for bound in counts if bound < math.inf]
            latencies[LATENCIES[family.name]] = {"bounds_s": bounds_s, "counts": list(counts.values())}
    return latencies
