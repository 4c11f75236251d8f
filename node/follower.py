"""Brings a node to the state that the cluster wants, as soon as no router needs what would go.

All decisions, with no tensor, socket or thread. A loop calls `handle` for each event, then the worker's `step`, then
`advance`, and then `take_report`.
"""

import logging
import math
from collections.abc import Iterable
from typing import NamedTuple

from baton.node.background import Background, Start
from baton.node.catch_up import CatchUp, Lack, Source, describe
from baton.node.held_adapters import HeldAdapters
from baton.node.held_weights import HeldWeights
from baton.node.model_calls import ModelCalls
from baton.node.served_model import ChangeError, ServedModel
from baton.node.worker import Event, Worker
from baton.proto.cluster_pb2 import Adapter, Holdings, Memory, ModelState
from baton.proto.node_pb2 import EngineCommand, EngineReport, Job, Needs, Peer

# While it waits for something that sends no word when it ends.
POLL_S = 0.1
MEMORY_RETRY_S = 3.0

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """What a node started with."""

    # `--weight-version`, the first `Fingerprint.weights`, and the folder that they came from, if any.
    version: str
    digest: str
    path: str = ""
    adapters: Iterable[Adapter] = ()


def order(state: ModelState) -> tuple[int, str]:
    return state.generation, state.author


class Follower:
    def __init__(self, own: Peer, worker: Worker, model: ServedModel, origin: Origin, start: Start) -> None:
        self.wanted = ModelState()
        # Why the node takes no work now, or empty.
        self.obstacle = ""
        # When an `advance` is due even if nothing wakes the loop.
        self.deadline = -math.inf
        self._own = own
        self._worker = worker
        self._model = model
        self._start_path = origin.path
        self._background = background = Background(start)
        self._weights = weights = HeldWeights(model, background, origin.version, origin.digest)
        self._adapters = adapters = HeldAdapters(model, origin.adapters)
        self._calls = ModelCalls(own.id, model, background, weights, adapters, worker.answer)
        self._catch_up = CatchUp(model, background, weights, adapters)
        self.holdings = Holdings(weights=weights.version, adapters=adapters.listed())
        self._needs: dict[str, Needs] = {}
        # Set while jobs are returned so that the node can change.
        self._closed_for = ""
        self._awaits_step = self._is_leaving = False
        self._memory_trouble, self._memory_retry_at = "", -math.inf
        self._has_news = True
        worker.lacks = self._lacks
        worker.pair_on(weights.fingerprint)

    @property
    def fingerprint(self) -> str:
        """As in `Fingerprint.weights`."""
        return self._weights.fingerprint

    def handle(self, event: Event, now: float) -> None:
        self._worker.handle(event, now)
        if not isinstance(event, EngineCommand):
            return
        frame = event.frame
        if frame.HasField("needs"):
            self._hear(frame.router_id, frame.needs)
        elif frame.router_id and frame.router_id not in self._needs:
            self._needs[frame.router_id] = Needs()  # it has heard of no change
        for call in frame.calls:
            if call.HasField("model_call"):
                self._calls.take(frame.router_id, call.id, call.model_call)
        if event.detach:
            self._needs.pop(event.detach, None)
            self._calls.detach(event.detach, now)
            self._weights.detach(event.detach)
        self._is_leaving |= event.leaving or event.drain
        if frame.HasField("needs") or frame.calls or event.detach or event.leaving or event.drain:
            self.deadline = -math.inf

    def advance(self, now: float) -> None:
        """It blocks while weights are applied, and while memory is released or taken back."""
        if not (self._background.collect() or self._awaits_step or now >= self.deadline):
            return
        self._weights.prune(self.wanted.weights, now)
        is_settled = self._pause()
        is_current = self._change(now)
        lacks = self._lacking()
        unloading = self._settle_adapters(now)
        # A fetch reads the weights that are about to move.
        self._catch_up.advance(lacks + self._still_in_use(), now, may_begin=not self._closed_for)
        self._publish(lacks, is_settled, is_done=is_settled and is_current and not (lacks or unloading))
        self._awaits_step = bool(self._closed_for) or not is_settled
        is_waiting = self._awaits_step or self._has_unwanted_jobs()
        deadlines = (self._weights.deadline, self._adapters.deadline, self._memory_retry_at)
        self.deadline = min(
            self._catch_up.deadline, now + POLL_S if is_waiting else math.inf, *(at for at in deadlines if at > now)
        )

    def take_report(self) -> EngineReport:
        report = self._worker.take_report()
        # This node may be the last that holds what a peer is fetching.
        report.drained = report.drained and not self._model.serves_peers
        if self._has_news:
            report.wanted.CopyFrom(self.wanted)
            report.holdings.CopyFrom(self.holdings)
            report.progress, self._has_news = self.obstacle, False
        return report

    def _lacks(self, job: Job) -> str:
        if job.weights != self._weights.version.id:
            return "it holds other weights"
        if job.adapter and job.adapter not in self._adapters:
            return "it lacks the adapter"
        if self._is_leaving and self.wanted.HasField("pause"):
            return "it is draining"
        return self._closed_for or ("its memory is released" if _any(self._model.released) else "")

    def _hear(self, router_id: str, needs: Needs) -> None:
        kept = self._needs[router_id] = Needs()
        kept.CopyFrom(needs)  # or it would keep its whole frame
        if kept.wanted.generation and order(kept.wanted) > order(self.wanted):
            self.wanted, self._has_news = kept.wanted, True
            self._calls.hear(self.wanted)
            self._adapters.want(self.wanted.adapters)
            self._worker.engine.scheduler.paused = self.wanted.HasField("pause")
            self._memory_trouble, self._memory_retry_at = "", -math.inf

    def _all_have_heard(self) -> bool:
        return not self.wanted.generation or all(order(n.wanted) == order(self.wanted) for n in self._needs.values())

    def _pause(self) -> bool:
        """False until the last step before a pause has ended."""
        if not self.wanted.HasField("pause"):
            return True
        if self._is_leaving:  # or the drain would last as long as the pause
            self._worker.return_jobs("it is draining")
        return not self._worker.engine.busy

    def _change(self, now: float) -> bool:
        """Changes the weights and the memory once it may. True if both are as wanted."""
        wanted, weights, worker = self.wanted, self._weights, self._worker
        may_change = self._all_have_heard() and not any(needs.earlier_weights for needs in self._needs.values())
        applies = may_change and wanted.weights.id != weights.version.id and weights.can_apply(wanted.weights)
        moves = may_change and not _same(wanted.released, self._model.released) and now >= self._memory_retry_at
        self._closed_for = "its weights are changing" if applies else "its memory is being released" if moves else ""
        if self._closed_for:
            worker.return_jobs(self._closed_for)
        if applies and not worker.engine.busy:
            weights.apply(wanted.weights)
            worker.empty_caches(now, is_updated=bool(wanted.weights.id))
            worker.pair_on(weights.fingerprint)
            log.info("it now serves %s", describe(wanted.weights))
            applies = False
        if moves and not applies and worker.is_still and not self._background.running:
            self._move_memory(now)
            moves = False
        if not (applies or moves):
            self._closed_for = ""
        return wanted.weights.id == weights.version.id and _same(wanted.released, self._model.released)

    def _move_memory(self, now: float) -> None:
        try:
            self._model.set_released(self.wanted.released)
            self._memory_trouble = ""
        except ChangeError as error:
            self._memory_trouble, self._memory_retry_at = str(error), now + MEMORY_RETRY_S

    def _settle_adapters(self, now: float) -> bool:
        """Whether an unload still waits for requests."""
        in_use = None
        if self._all_have_heard():
            in_use = {adapter.digest for needs in self._needs.values() for adapter in needs.adapters}
            in_use.update(sequence.job.adapter for sequence in self._worker.engine.scheduler.sequences.values())
        needed, names = self._adapters.settle(in_use, now), {adapter.name for adapter in self._adapters.wanted}
        # Requests that are held would never end, and the call that lets them go on comes after this one.
        if self.wanted.HasField("pause") or _any(self.wanted.released):
            return False
        return any(adapter.name not in names for adapter in needed)

    def _has_unwanted_jobs(self) -> bool:
        digests = {adapter.digest for adapter in self._adapters.unwanted()}
        return bool(digests) and any(s.job.adapter in digests for s in self._worker.engine.scheduler.sequences.values())

    def _lacking(self) -> list[tuple[Lack, list[Source]]]:
        lacks: list[tuple[Lack, list[Source]]] = []
        wanted, weights = self.wanted.weights, self._weights
        if wanted.id != weights.version.id and not weights.can_apply(wanted):
            if not wanted.id:  # a later state has undone every update
                lacks.append((wanted, [self._start_path] if self._start_path else []))
            else:
                lacks.append((wanted, [*([self._own] if weights.must_copy(wanted) else []), *self._sources(wanted)]))
        return lacks + self._absent(self._adapters.wanted)

    def _still_in_use(self) -> list[tuple[Lack, list[Source]]]:
        """Adapters that are no longer wanted, with which a request could yet fail over to this node."""
        return self._absent(adapter for needs in self._needs.values() for adapter in needs.adapters)

    def _absent(self, adapters: Iterable[Adapter]) -> list[tuple[Lack, list[Source]]]:
        if self._adapters.shortage or not self._model.max_adapters:
            return []
        return [(adapter, self._sources(adapter)) for adapter in adapters if adapter.digest not in self._adapters]

    def _sources(self, lack: Lack) -> list[Source]:
        holders = {peer.id: peer for needs in self._needs.values() for peer in needs.holders if peer.id != self._own.id}
        return [*([lack.path] if lack.path else []), *holders.values()]

    def _publish(self, lacks: list[tuple[Lack, list[Source]]], is_settled: bool, is_done: bool) -> None:
        troubles = (self._catch_up.trouble(lack, sources) for lack, sources in lacks)
        trouble = self._memory_trouble or next(filter(None, troubles), self._adapters.shortage)
        holdings = Holdings(
            generation=self.wanted.generation if is_done and not trouble else self.holdings.generation,
            weights=self._weights.version,
            adapters=self._adapters.listed(),
            released=self._model.released if _any(self._model.released) else None,
            trouble=trouble,
        )
        if trouble or lacks:
            obstacle = trouble or f"catching up on {describe(lacks[0][0])}"
        elif _any(self._model.released):
            obstacle = "its memory is released"
        else:
            obstacle = "generation is paused" if self.wanted.HasField("pause") and is_settled else ""
        if trouble and trouble != self.holdings.trouble:
            log.warning("%s", trouble)
        self._has_news |= (holdings, obstacle) != (self.holdings, self.obstacle)
        self.holdings, self.obstacle = holdings, obstacle


def _any(memory: Memory) -> bool:
    return memory.kv_cache or memory.weights


def _same(one: Memory, other: Memory) -> bool:
    return (one.kv_cache, one.weights) == (other.kv_cache, other.weights)
