"""Where a node's jobs spend their time."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Histogram

from baton.cluster.metrics import LATENCY_BUCKETS_S
from baton.proto.node_pb2 import JobRecord

STAGES = ("queue", "reservation", "fetch", "prefill", "transfer")
STAGE_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, *LATENCY_BUCKETS_S)


class StageMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        family = Histogram(
            "baton_node_stage_seconds",
            "A job's time in each stage.",
            ["stage"],
            buckets=STAGE_BUCKETS_S,
            registry=registry,
        )
        self._stages = {stage: family.labels(stage) for stage in STAGES}

    def observe(self, records: Iterable[JobRecord]) -> None:
        for record in records:
            for stage, seconds in stages_of(record):
                self._stages[stage].observe(max(0.0, seconds))


def stages_of(record: JobRecord) -> Iterator[tuple[str, float]]:
    """Those that the job got through. The two nodes of a hand-off have no stage in common but the fetch."""
    if record.admitted:
        yield "reservation" if record.remote else "queue", record.admitted - record.arrived
    if record.started > record.admitted:
        yield "fetch", record.started - record.admitted
    if record.first_token and record.remote:
        yield "transfer", record.transfer_s
    elif record.first_token and record.started:
        yield "prefill", record.first_token - record.started
