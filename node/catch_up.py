"""Gets what a node lacks, one thing at a time, from its folder or from peers, for as long as it is wanted."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from threading import Event
from typing import NamedTuple

from baton.node.background import Background
from baton.node.held_adapters import HeldAdapters
from baton.node.held_weights import Candidate, HeldWeights
from baton.node.served_model import ChangeError, ReadAdapter, ServedModel, Staged
from baton.proto.cluster_pb2 import Adapter, WeightVersion
from baton.proto.model_pb2 import UpdateWeights
from baton.proto.node_pb2 import Peer

FIRST_RETRY_S = 0.25
LONGEST_RETRY_S = 16.0

Lack = WeightVersion | Adapter
# A path, or a node that may hold it.
Source = str | Peer

log = logging.getLogger(__name__)


class _Failure(NamedTuple):
    retry_at: float = -math.inf
    wait_s: float = FIRST_RETRY_S / 2
    why: str = ""


def describe(lack: Lack) -> str:
    return f"adapter {lack.name!r}" if isinstance(lack, Adapter) else f"weight version {lack.version!r}"


def _key(lack: Lack) -> str:
    return lack.digest if isinstance(lack, Adapter) else lack.id


def _name(source: Source) -> str:
    return source if isinstance(source, str) else source.id


class CatchUp:
    def __init__(
        self, model: ServedModel, background: Background, weights: HeldWeights, adapters: HeldAdapters
    ) -> None:
        # When an `advance` is due even if nothing has changed.
        self.deadline = math.inf
        self._model = model
        self._background = background
        self._weights = weights
        self._adapters = adapters
        # By what is lacking, and then by source.
        self._failures: dict[str, dict[str, _Failure]] = {}
        self._fetching: tuple[str, Event] | None = None
        self._ended: list[tuple[str, str, str]] = []

    def advance(self, lacks: Sequence[tuple[Lack, list[Source]]], now: float, may_begin: bool = True) -> None:
        """Each of `lacks` comes with its sources, best first. A fetch of anything else is given up."""
        self._failures = {_key(lack): self._failures.get(_key(lack), {}) for lack, _ in lacks}
        for key, source_name, why in self._ended:
            failures = self._failures.get(key, {})
            wait_s = min(2 * failures.get(source_name, _Failure()).wait_s, LONGEST_RETRY_S)
            failures[source_name] = _Failure(now + wait_s, wait_s, why)
        self._ended.clear()
        self.deadline = math.inf
        if self._fetching and self._fetching[0] not in self._failures:
            self._fetching[1].set()
        tries = [(lack, source) for lack, sources in lacks for source in sources]
        if self._fetching or not (tries and may_begin):
            return
        # The one that has waited longest, so that a source which is slow to fail keeps no other from its turn.
        lack, source = min(tries, key=lambda pair: self._failure(*pair).retry_at)
        if (retry_at := self._failure(lack, source).retry_at) > now:
            self.deadline = retry_at
        else:
            self._begin(lack, source)

    def trouble(self, lack: Lack, sources: list[Source]) -> str:
        """Empty until every source has failed."""
        whys = [self._failure(lack, source).why for source in sources]
        if not all(whys):
            return ""
        return f"it cannot get {describe(lack)}: {'; '.join(whys) or 'no node holds it any more'}"

    def _failure(self, lack: Lack, source: Source) -> _Failure:
        return self._failures.get(_key(lack), {}).get(_name(source), _Failure())

    def _begin(self, lack: Lack, source: Source) -> None:
        cancelled, background = Event(), self._background
        self._fetching = _key(lack), cancelled
        if isinstance(lack, Adapter):
            background.run(
                partial(self._get_adapter, lack, source, cancelled), partial(self._got_adapter, lack, source)
            )
        else:
            got = partial(self._got_weights, lack, source, self._weights.version.id)
            background.run(partial(self._get_weights, lack, source, cancelled), got)

    def _get_adapter(self, lack: Adapter, source: Source, cancelled: Event) -> ReadAdapter:
        model = self._model
        adapter = (
            model.read_adapter(source)
            if isinstance(source, str)
            else model.fetch_adapter(lack.digest, source, cancelled)
        )
        if adapter.digest != lack.digest:
            raise ChangeError("its content is another adapter's")
        return adapter

    def _get_weights(self, lack: WeightVersion, source: Source, cancelled: Event) -> Staged:
        if isinstance(source, str):
            staged = self._model.stage(lack.id, UpdateWeights(model_path=source))
        else:
            staged = self._model.fetch_weights(lack.id, source, cancelled)
        if lack.digest not in ("", staged.digest):
            staged.close()
            raise ChangeError("its content is other weights")
        return staged

    def _got_adapter(self, lack: Adapter, source: Source, outcome: ReadAdapter | ChangeError) -> None:
        self._end(lack, source, outcome)
        if not isinstance(outcome, ChangeError):
            self._adapters.add(lack, outcome)

    def _got_weights(self, lack: WeightVersion, source: Source, base: str, outcome: Staged | ChangeError) -> None:
        self._end(lack, source, outcome)
        if not isinstance(outcome, ChangeError):
            self._weights.keep(lack.id, Candidate(outcome, base))

    def _end(self, lack: Lack, source: Source, outcome: object) -> None:
        self._fetching = None
        if isinstance(outcome, ChangeError):
            why = f"from {_name(source)}: {outcome}"
            if why != self._failure(lack, source).why:
                log.info("did not get %s %s", describe(lack), why)
            self._ended.append((_key(lack), _name(source), why))
        else:
            log.info("got %s from %s", describe(lack), _name(source))
