"""Tells the keeper what becomes of a router's requests."""

import hmac
import time
import traceback
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from importlib.metadata import version

from google.protobuf import json_format
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from baton.cluster.dump_format import FORMAT, VERSION, Answer, Header, finish_name
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import STATE_STARTING
from baton.proto.node_pb2 import Job
from baton.router.choice import Choice
from baton.router.dumps import notes
from baton.router.dumps.flags import limit_bytes, public_settings
from baton.router.dumps.link import KeeperLink
from baton.router.dumps.notes import Count
from baton.router.node_view import NodeView
from baton.router.observers import Observer
from baton.router.open_request import OpenRequest
from baton.router.placement import Fleet

RESTART_PERIOD_S = 5.0
MAX_REASON_CHARACTERS = 2000


@dataclass(slots=True)
class _Open:
    number: int
    answers: list[Answer] = field(default_factory=list)
    versions: dict[str, None] = field(default_factory=dict)


class Recorder(Observer, Collector):
    def __init__(self, link: KeeperLink, fleet: Fleet) -> None:
        self._link = link
        self._fleet = fleet
        self._open: dict[OpenRequest, _Open] = {}
        self._last_number = 0
        self._told_nodes: set[str] = set()
        self._crashed: dict[str, None] = {}
        self._next_restart = 0.0

    def on_open(self, request: OpenRequest, message: pb.GenerateRequest) -> None:
        if not self._link.has_room:
            self._link.counts[Count.NOT_SENT] += 1
            return
        self._last_number += 1
        self._open[request] = _Open(self._last_number)
        self._link.send(notes.Opened(self._last_number, time.time(), message.SerializeToString()))

    def on_run(self, request: OpenRequest, message: pb.GenerateRequest) -> None:
        if entry := self._open.get(request):
            self._link.send(notes.Accepted(entry.number, request.accepted.seed, request.accepted.max_new_tokens))
            for choice in request.choices:
                choice.reply.keep_text()

    def on_attempt(self, request: OpenRequest, choice: Choice, job: Job) -> None:
        if (entry := self._open.get(request)) and choice.journal.version:
            entry.versions[choice.journal.version] = None

    def on_finish(self, request: OpenRequest, choice: Choice) -> None:
        if entry := self._open.get(request):
            entry.answers.append(_answer(choice))

    def on_end(self, request: OpenRequest) -> None:
        if entry := self._open.pop(request, None):
            answers = sorted([*entry.answers, *map(_answer, request.choices)], key=lambda answer: answer.index)
            error = request.error.message if request.error else ""
            first_s = request.first_token_at and round(request.first_token_at - request.arrived, 6)
            duration_s = round(time.monotonic() - request.arrived, 6)
            model = list(entry.versions), request.accepted.adapter_digest
            self._link.send(notes.Ended(entry.number, request.outcome, error, first_s, duration_s, answers, *model))

    def on_node_lost(self, node: NodeView, reason: str) -> None:
        if node.released or node.member.state == STATE_STARTING or node.id in self._crashed:
            return
        # A node whose link comes and goes gets one dump. Only the latest ids can come back.
        self._crashed = dict.fromkeys([*self._crashed, node.id][-1024:])
        if not self._link.has_room:
            self._link.counts[Count.CRASHES_NOT_SENT] += 1
            return
        self._tell_nodes()
        rids = [request.rid for request in self._open if any(_is_on(choice, node) for choice in request.choices)]
        self._link.send(notes.NodeCrashed(f"{node.id} was lost: {reason[:MAX_REASON_CHARACTERS]}", rids))

    def on_tick(self, now: float) -> None:
        if now >= self._next_restart and self._link.has_ended():
            self._next_restart = now + RESTART_PERIOD_S
            self._link.counts[Count.NOT_SENT] += len(self._open)
            self._open.clear()
            self._told_nodes.clear()
            self._link.restart()
        self._tell_nodes()

    def collect(self) -> Iterator[Metric]:
        counts = self._link.counts
        dropped = Count.NOT_SENT, Count.NOT_QUEUED, Count.NOT_WRITTEN
        failed = Count.CRASHES_NOT_SENT, Count.CRASHES_NOT_QUEUED, Count.CRASHES_NOT_WRITTEN

        def counter(name: str, help: str, **outcomes: Sequence[Count]) -> Metric:
            family = CounterMetricFamily(f"baton_router_{name}", help, labels=["outcome"])
            for outcome, parts in outcomes.items():
                family.add_metric([outcome], sum(counts[part] for part in parts))
            return family

        yield counter("dump_records", "Requests that were to be dumped.", written=[Count.WRITTEN], dropped=dropped)
        yield counter("crash_dumps", "Crashes that were to be dumped.", written=[Count.CRASHES_WRITTEN], failed=failed)

    def _tell_nodes(self) -> None:
        nodes = {node.id: node.member for node in self._fleet.nodes.values() if node.member.HasField("capacity")}
        if nodes.keys() != self._told_nodes and self._link.has_room:
            self._told_nodes = set(nodes)
            described = [
                {"id": node_id, **json_format.MessageToDict(member.capacity, preserving_proto_field_name=True)}
                for node_id, member in nodes.items()
            ]
            self._link.send(notes.Nodes(described))


@asynccontextmanager
async def recording(settings: Settings, router_id: str, secret: str, fleet: Fleet) -> AsyncIterator[Recorder | None]:
    """None without the flags. An exception that passes through is the router's crash."""
    if not (settings.dump_requests_folder or settings.crash_dump_folder):
        yield None
        return
    header = Header(FORMAT, VERSION, version("baton-serve"), router_id, settings=public_settings(settings))
    # The same on every router, so that equal salts stay equal across their dumps.
    mask_key = hmac.digest(secret.encode(), b"dump mask", "sha256")
    folders = settings.dump_requests_folder, settings.crash_dump_folder
    begin = notes.Begin(header, folders[0], limit_bytes(settings), folders[1], mask_key)
    link = KeeperLink(begin, settings.log_level, settings.log_format)
    crash = ""
    try:
        yield Recorder(link, fleet)
    except StartError:
        raise
    except Exception as error:
        crash = f"the router raised {traceback.format_exception_only(error)[-1].strip()[:MAX_REASON_CHARACTERS]}"
        raise
    finally:
        link.close(crash.encode(errors="replace").decode())


def _answer(choice: Choice) -> Answer:
    job, finish = choice.journal.job, choice.finish
    end = job.prompt_length + choice.completion_tokens if finish else None
    reason = finish_name(finish) if finish else None
    return Answer(choice.index, reason, choice.reply.kept_text(), job.tokens[job.prompt_length : end], [*choice.result])


def _is_on(choice: Choice, node: NodeView) -> bool:
    return choice.journal.attempt is not None and choice.journal.attempt.id in node.attempts
