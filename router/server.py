"""The router's process."""

import asyncio
import gc
import logging
import random
import secrets
import time
from functools import partial

from prometheus_client import CollectorRegistry

from baton.cluster.addresses import advertised_host, join_address
from baton.cluster.channels import new_server
from baton.cluster.errors import RequestError
from baton.cluster.introspection import Health
from baton.cluster.keys import Keys
from baton.cluster.membership import new_member, open_membership
from baton.cluster.metrics import serve_metrics
from baton.cluster.model_files import model_digest
from baton.cluster.process import run_service
from baton.cluster.secret import cluster_secret
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls
from baton.cluster.tracing import open_tracer
from baton.proto import inference_pb2, inference_pb2_grpc
from baton.proto.cluster_pb2 import ROLE_ROUTER, STATE_DRAINING, STATE_READY
from baton.router.admin import Admin
from baton.router.admission import Admission
from baton.router.changes.maker import ChangeMaker
from baton.router.changes.records import Records
from baton.router.changes.wanted import Wanted
from baton.router.dispatcher import Dispatcher
from baton.router.dumps.recorder import recording
from baton.router.intake import Intake
from baton.router.media.preparer import MediaPreparer
from baton.router.metrics import RouterCollector
from baton.router.node_streams import NodeStreams
from baton.router.peers import Peers
from baton.router.placement import Fleet
from baton.router.planner import Planner
from baton.router.pooling import Pooler
from baton.router.request_log import RequestLog
from baton.router.request_metrics import RequestMetrics
from baton.router.role_flags import role_targets_s
from baton.router.roles import RolePolicy
from baton.router.service import InferenceService
from baton.router.spans import RouterSpans
from baton.router.tokenizer import TextOptions

TICK_S = 0.25
# How long callers get to read their last events, once every request has ended.
FLUSH_TIMEOUT_S = 30.0

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    run_service(partial(_serve, settings))


def _new_intake(settings: Settings, wanted: Wanted) -> Intake:
    options = TextOptions(
        settings.chat_template, settings.completion_template, settings.tool_call_parser, settings.reasoning_parser
    )
    pooler = Pooler(settings.model, settings.is_embedding, settings.json_model_override_args)
    media = MediaPreparer(settings)
    if media.processor and media.obstacle:
        log.warning("only text is served: %s", media.obstacle)
    return Intake(settings.model, wanted.model_name, options, settings.preferred_sampling_params, pooler, wanted, media)


def _hand_over(admission: Admission) -> None:
    """A pause may outlast a drain, so the held requests go on at another router."""
    for request in list(admission.open.values()):
        request.may_resume = True
        request.on_error(RequestError("this router is draining", code=inference_pb2.ERROR_CODE_DRAINING))


async def _serve(settings: Settings, stop: asyncio.Event) -> None:
    keys, secret, tls = Keys(settings.api_key, settings.admin_key), cluster_secret(settings), mutual_tls(settings)
    server, port = new_server(settings.host, settings.grpc_port, tls)
    registry = CollectorRegistry()
    health = Health(server, inference_pb2.DESCRIPTOR.services_by_name["Inference"])
    metrics_port = serve_metrics(settings.host, settings.metrics_port, registry, lambda: health.serving)
    host = advertised_host(settings)
    member = new_member(ROLE_ROUTER, host, join_address(host, port), join_address(host, metrics_port))

    model_name = settings.served_model_name or settings.model
    wanted = Wanted(model_name, is_known=False)
    fleet = Fleet(model_digest(settings.model), settings.routing_policy, random.Random(), wanted, settings.dp_size)
    dispatcher = Dispatcher(member.id, fleet, settings.node_wait_timeout, partial(secrets.randbits, 64))
    admission = Admission(
        _new_intake(settings, wanted),
        dispatcher,
        settings.max_queued_requests,
        settings.node_wait_timeout,
        settings.session_timeout,
        expects_decode=settings.decode > 0,
    )
    admission.observers.append(RequestMetrics(registry))
    request_log = RequestLog(admission.intake.tokenizer, settings.log_requests, settings.log_requests_level)
    admission.observers.append(request_log)
    gc.freeze()

    async with (
        open_tracer(settings.otlp_traces_endpoint, "router", member.id) as tracer,
        open_membership(settings) as membership,
        recording(settings, member.id, secret, fleet) as recorder,
    ):
        if tracer:
            admission.observers.insert(0, RouterSpans(tracer))
        Records(member, membership, dispatcher)
        streams = NodeStreams(member.id, membership, dispatcher, secret, tls)
        maker = ChangeMaker(member.id, dispatcher, streams.calls, random.Random())
        registry.register(RouterCollector(admission, dispatcher, membership, maker.counts))
        if recorder:
            admission.observers.append(recorder)
            streams.on_lost.append(recorder.on_node_lost)
            registry.register(recorder)
        peers = Peers(member.id, membership, fleet, tls)
        admin = Admin(member.id, fleet, streams.calls, peers, request_log)
        service = InferenceService(member, model_name, keys, admission, fleet, peers, streams.flushes, admin, maker)
        planner = None
        if targets_s := role_targets_s(settings):
            planner = Planner(member, membership, fleet, admin.switches, RolePolicy(*targets_s))
            registry.register(planner)
        inference_pb2_grpc.add_InferenceServicer_to_server(service, server)
        await health.set_serving(False)
        await server.start()
        member.state = STATE_READY
        membership.announce(member)
        log.info("%s serves %s on %s", member.id, model_name, member.address)

        while not admission.draining or admission.open:
            if stop.is_set() and not admission.draining:
                log.info("draining")
                admission.draining = True
                member.state = STATE_DRAINING
                membership.announce(member)
            if admission.draining and wanted.hold:
                _hand_over(admission)
            dispatcher.tick(time.monotonic())
            admission.sessions.expire(time.monotonic())
            if recorder:
                recorder.on_tick(time.monotonic())
            if planner:
                planner.tick(time.monotonic())
            await health.set_serving(not admission.draining and service.should_get_calls())
            await asyncio.sleep(TICK_S)

        service.close()
        await server.stop(FLUSH_TIMEOUT_S)
        await streams.close()
        admission.intake.media.close()
