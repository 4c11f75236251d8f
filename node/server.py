"""A node's top process. It holds no model, so its leases and heartbeats never wait for a step."""

import asyncio
import logging
from contextlib import closing
from functools import partial

from prometheus_client import CollectorRegistry

from baton.cluster.addresses import advertised_host, join_address, listen
from baton.cluster.channels import new_server
from baton.cluster.introspection import Health
from baton.cluster.membership import Membership, new_member, open_membership
from baton.cluster.metrics import serve_metrics
from baton.cluster.process import run_service
from baton.cluster.settings import Settings
from baton.node.engine_process import EngineLost, EngineProcess
from baton.node.metrics import LoadCollector
from baton.node.service import NodeService
from baton.proto import node_pb2, node_pb2_grpc
from baton.proto.cluster_pb2 import STATE_DRAINING, STATE_READY, STATE_STARTING, Member, Role

FLUSH_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


def serve(settings: Settings, role: Role) -> None:
    try:
        run_service(partial(_serve, settings, role))
    except EngineLost as error:
        log.error("%s, so the node ends", error)
        raise SystemExit(1) from None


async def _serve(settings: Settings, role: Role, stop: asyncio.Event) -> None:
    server, port = new_server(settings.host, settings.node_port)
    listener = listen(settings.host, settings.bootstrap_port)
    registry, collector = CollectorRegistry(), LoadCollector()
    registry.register(collector)
    metrics_port = serve_metrics(settings.host, settings.metrics_port, registry)
    host = advertised_host(settings)
    member = new_member(role, host, join_address(host, port), join_address(host, metrics_port))

    with closing(EngineProcess(settings, member.id, listener, join_address(host, listener.getsockname()[1]))) as engine:
        async with open_membership(settings) as membership:
            health = Health(server, node_pb2.DESCRIPTOR.services_by_name["Node"])
            node = _Node(member, engine, membership, collector)
            node_pb2_grpc.add_NodeServicer_to_server(node.service, server)
            await health.set_serving(False)
            await server.start()
            node.announce()
            work = (engine.read_reports(node.on_report), engine.watch(), node.live(stop, health))
            tasks = [asyncio.create_task(coroutine) for coroutine in work]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                for task in tasks:
                    task.cancel()
                node.service.close()
                await server.stop(FLUSH_TIMEOUT_S)


class _Node:
    """Keeps the node's record in step with its engine, from starting to drained."""

    def __init__(self, member: Member, engine: EngineProcess, membership: Membership, collector: LoadCollector) -> None:
        self.service = NodeService(member, engine.send)
        self._member = member
        self._engine = engine
        self._membership = membership
        self._collector = collector
        self._ready = asyncio.Event()
        self._drained = asyncio.Event()

    async def live(self, stop: asyncio.Event, health: Health) -> None:
        waits = [asyncio.create_task(event.wait()) for event in (stop, self._ready)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if not self._ready.is_set():
            return
        await health.set_serving(True)
        await stop.wait()
        log.info("draining")
        await health.set_serving(False)
        self._member.state = STATE_DRAINING
        self.announce()
        self._engine.send(node_pb2.EngineCommand(drain=True))
        await self._drained.wait()

    def on_report(self, report: node_pb2.EngineReport) -> None:
        member = self._member
        self.service.relay(report)
        changed = member.state == STATE_STARTING
        if changed:
            member.progress = report.progress
        if report.HasField("capacity"):
            member.capacity.CopyFrom(report.capacity)
            member.state = STATE_READY
            self._ready.set()
            log.info(
                "%s is ready on %s, with KV for %d tokens", member.id, member.capacity.device, member.capacity.kv_tokens
            )
        if report.HasField("load") and report.load != member.load:
            member.load.CopyFrom(report.load)
            self._collector.load = report.load
            changed = True
        if changed:
            self.announce()
        if report.drained:
            self._drained.set()

    def announce(self) -> None:
        self._membership.announce(self._member)
        self.service.broadcast_member()
