"""A node's top process. It holds no model, so its leases and heartbeats never wait for a step."""

import asyncio
import logging
from contextlib import closing, suppress
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry

from baton.cluster.addresses import advertised_host, join_address, listen
from baton.cluster.admin_results import done, refused
from baton.cluster.channels import MAX_JOBS_MESSAGE_BYTES, new_server
from baton.cluster.introspection import Health
from baton.cluster.log_level import set_log_level
from baton.cluster.membership import Membership, new_member, open_membership, role_name
from baton.cluster.metrics import serve_metrics
from baton.cluster.process import run_service
from baton.cluster.secret import cluster_secret
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls
from baton.cluster.tracing import open_tracer
from baton.engine.parallel.layout import Layout
from baton.node.engine_process import EngineLost, EngineProcess
from baton.node.follower import order
from baton.node.hosts import serve_other_host
from baton.node.metrics import NodeMetrics
from baton.node.service import NodeService
from baton.node.spans import JobSpans
from baton.proto import node_pb2, node_pb2_grpc
from baton.proto.admin_pb2 import AdminRequest, AdminResult
from baton.proto.cluster_pb2 import (
    STATE_DRAINING,
    STATE_PAUSED,
    STATE_READY,
    STATE_STARTING,
    Capacity,
    Member,
    ModelState,
    Role,
)

HEALTH_INTERVAL_S = 0.5
DRAIN_POLL_S = 0.05
FLUSH_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


def serve(settings: Settings, role: Role) -> None:
    layout = Layout.of(settings)
    try:
        if settings.node_rank == 0:
            run_service(partial(_serve, settings, role))
        elif failure := serve_other_host(settings, layout):
            raise EngineLost(failure)
    except EngineLost as error:
        log.error("%s, so the node ends", error)
        raise SystemExit(1) from None


async def _serve(settings: Settings, role: Role, stop: asyncio.Event) -> None:
    secret = cluster_secret(settings)
    server, port = new_server(settings.host, settings.node_port, mutual_tls(settings), MAX_JOBS_MESSAGE_BYTES)
    listener = listen(settings.host, settings.bootstrap_port)
    registry = CollectorRegistry()
    metrics = NodeMetrics(registry)
    health = Health(server, node_pb2.DESCRIPTOR.services_by_name["Node"])
    metrics_port = serve_metrics(settings.host, settings.metrics_port, registry, lambda: health.serving)
    host = advertised_host(settings)
    member = new_member(role, host, join_address(host, port), join_address(host, metrics_port))

    with closing(EngineProcess(settings, member.id, listener, join_address(host, listener.getsockname()[1]))) as engine:
        async with (
            open_tracer(settings.otlp_traces_endpoint, role_name(role), member.id) as tracer,
            open_membership(settings, sees_others=False) as membership,
        ):
            node = _Node(member, secret, engine, membership, metrics, JobSpans(tracer))
            node_pb2_grpc.add_NodeServicer_to_server(node.service, server)
            await health.set_serving(False)
            await server.start()
            membership.announce(member)
            work = (engine.read_reports(node.on_report), engine.watch(), node.live(stop, health))
            tasks = [asyncio.create_task(coroutine) for coroutine in work]
            try:
                ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                ended.pop().result()
            finally:
                for task in tasks:
                    task.cancel()
                node.service.close()
                await server.stop(FLUSH_TIMEOUT_S)


class _Node:
    """Keeps the node's record in step with its engine, from starting to drained."""

    def __init__(
        self,
        member: Member,
        secret: str,
        engine: EngineProcess,
        membership: Membership,
        metrics: NodeMetrics,
        spans: JobSpans,
    ) -> None:
        self.service = NodeService(member, secret, engine.send, self._answer, self._hear)
        self._member = member
        self._engine = engine
        self._membership = membership
        self._metrics = metrics
        self._spans = spans
        self._drained = asyncio.Event()
        # As the engine last gave them: with the weights of its start, and why it takes no work.
        self._capacity = Capacity()
        self._obstacle = ""

    async def live(self, stop: asyncio.Event, health: Health) -> None:
        has_caught_up = False
        while not (stop.is_set() or self._engine.wants_drain):
            self._update(routers=self.service.routers)
            if self._member.state != STATE_STARTING:
                self._update(**self._standing())
                # A pause is no fault. But a rolling update must not go on before this node has caught up.
                member = self._member
                has_caught_up |= member.state == STATE_READY or member.holdings.generation == member.wanted.generation
                await health.set_serving(has_caught_up and not self._engine.stalled)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), HEALTH_INTERVAL_S)
        if self._member.state == STATE_STARTING:
            return
        log.info("draining")
        self._update(state=STATE_DRAINING, progress="")
        self._engine.send(node_pb2.EngineCommand(leaving=True))
        await health.set_serving(False)
        while self.service.holders:
            await asyncio.sleep(DRAIN_POLL_S)
        self._engine.send(node_pb2.EngineCommand(drain=True))
        await self._drained.wait()

    def on_report(self, report: node_pb2.EngineReport) -> None:
        self.service.relay(report)
        if report.HasField("load"):
            self._update(load=report.load)
        if report.HasField("capacity") or report.HasField("holdings"):
            self._follow(report)
        elif report.progress and self._member.state == STATE_STARTING:
            self._update(progress=report.progress)
        self._metrics.on_report(report)
        self._spans.report(report.records)
        if report.drained:
            self._drained.set()

    def _follow(self, report: node_pb2.EngineReport) -> None:
        """One record has the new holdings with their fingerprint and state, so that no router sees half a change."""
        member, holdings = self._member, self._member.holdings
        if report.HasField("capacity"):
            self._capacity = report.capacity
        if report.HasField("holdings"):
            holdings, self._obstacle = report.holdings, report.progress
        if member.state == STATE_STARTING and order(report.wanted) < order(member.wanted):
            return  # the engine has yet to read what came while it loaded
        capacity = Capacity()
        capacity.CopyFrom(self._capacity)
        capacity.fingerprint.weights = holdings.weights.id or capacity.fingerprint.weights
        self._update(capacity=capacity, holdings=holdings, **{} if member.state == STATE_DRAINING else self._standing())
        if member.state == STATE_STARTING:
            standing = "has loaded" if self._obstacle else "is ready"
            log.info("%s %s on %s, with KV for %d tokens", member.id, standing, capacity.device, capacity.kv_tokens)

    def _standing(self) -> dict[str, Any]:
        # A step loop that has gone quiet gets no new work, while the watchdog makes up its mind.
        obstacle = "its step loop is silent" if self._engine.stalled else self._obstacle
        return {"state": STATE_PAUSED if obstacle else STATE_READY, "progress": obstacle}

    def _hear(self, wanted: ModelState) -> None:
        if wanted.generation and order(wanted) > order(self._member.wanted):
            self._update(wanted=wanted)

    def _answer(self, request: AdminRequest) -> AdminResult | None:
        if self._member.state == STATE_STARTING:
            return refused(self._member.id, "it is still starting")
        if request.HasField("set_role"):
            return self._set_role(request.set_role.role)
        if request.configure_logging.HasField("log_level"):
            set_log_level(request.configure_logging.log_level)
        return None

    def _set_role(self, role: Role) -> AdminResult:
        """The engine has no role. Routers get the new record, and the jobs that they sent before it go on."""
        member = self._member
        if member.state == STATE_DRAINING:
            return refused(member.id, "it is draining")
        if role != member.role:
            log.info("%s is now a %s node", member.id, role_name(role))
            self._spans.set_role(role_name(role))
        self._update(role=role)
        return done(member.id, role=role_name(role), previous_role=role_name(member.role))

    def _update(self, **changes: Any) -> None:
        if any(getattr(self._member, name) != value for name, value in changes.items()):
            # A new message each time, since one that is written to in place never gives memory back.
            self._member = Member(**{field.name: value for field, value in self._member.ListFields()} | changes)
            self._membership.announce(self._member)
            self.service.broadcast(self._member, only_load_changed=changes.keys() == {"load"})
