"""A node's part in preparing a change: it stages one at a time, and alters nothing that it serves."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import TypeVar

from baton.cluster.admin_results import done, refused
from baton.node.background import Background
from baton.node.held_adapters import HeldAdapters
from baton.node.held_weights import ORPHAN_GRACE_S, Candidate, HeldWeights
from baton.node.served_model import ChangeError, ReadAdapter, ServedModel, Staged, Upload
from baton.proto.cluster_pb2 import ModelState
from baton.proto.model_pb2 import GetWeightsRequest, GetWeightsResponse, LoadAdapter, UpdateWeights
from baton.proto.node_pb2 import ModelCall, NodeAnswer

T = TypeVar("T")
# Answers one call: with a digest or "", with weights, or with why it is refused.
Reply = Callable[[str | GetWeightsResponse | ChangeError], None]


@dataclass
class _Change:
    id: str
    router_id: str
    # The wanted state's, when the change began.
    generation: int
    ended: Event = field(default_factory=Event)
    weights: Candidate | None = None
    adapter: ReadAdapter | None = None
    upload: Upload | None = None
    # The id of the weights that the node held when the upload began, and why the upload has failed.
    upload_base: str = ""
    upload_error: ChangeError | None = None
    # Calls take their turns, since an upload's must.
    waiting: deque[tuple[ModelCall, Reply]] = field(default_factory=deque)
    busy: bool = False


class ModelCalls:
    def __init__(
        self,
        node_id: str,
        model: ServedModel,
        background: Background,
        weights: HeldWeights,
        adapters: HeldAdapters,
        answer: Callable[[str, NodeAnswer], None],
    ) -> None:
        """`answer` takes a router's id."""
        self._node_id = node_id
        self._model = model
        self._background = background
        self._weights = weights
        self._adapters = adapters
        self._answer = answer
        self._wanted = ModelState()
        self._change: _Change | None = None

    def take(self, router_id: str, call_id: int, call: ModelCall) -> None:
        reply, kind = partial(self._reply, router_id, call_id), call.WhichOneof("call")
        change = self._change
        is_current = change is not None and (change.id, change.router_id) == (call.change_id, router_id)
        if kind == "get_weights":
            self._read_weights(call.get_weights, reply)
        elif kind in ("join_group", "leave_group"):
            join, name = call.join_group, call.leave_group.group_name
            work = (
                partial(self._model.join_group, join)
                if kind == "join_group"
                else partial(self._model.leave_group, name)
            )
            self._background.run(work, lambda error: reply(error or ""))
        elif kind == "discard":
            if is_current:
                self._end()
            reply("")
        elif kind == "end_loan":
            self._weights.end_loan(call.change_id)
            reply("")
        elif kind is None:
            reply(ChangeError("it does not know this call"))
        elif not is_current and kind in ("data", "end_of_data"):
            reply(ChangeError("it has no such upload"))
        elif change and change.router_id != router_id:
            reply(ChangeError(f"it is busy with another change, from {change.router_id}"))
        else:
            if change is None or not is_current:
                self._end()  # a router makes one change at a time, so it has given the earlier one up
                change = self._change = _Change(call.change_id, router_id, self._wanted.generation)
            change.waiting.append((call, reply))
            self._proceed(change)

    def hear(self, wanted: ModelState) -> None:
        """A later state is wanted. If that is the end of the change here, what it staged is kept."""
        self._wanted, change = wanted, self._change
        if change is None:
            return
        for record in wanted.adapters:
            if change.adapter and record.digest == change.adapter.digest:
                self._adapters.add(record, change.adapter)
        is_its_routers = wanted.author == change.router_id and wanted.generation > change.generation
        if is_its_routers or change.id == wanted.weights.id:
            self._end(keep_until=-math.inf)

    def detach(self, router_id: str, now: float) -> None:
        if self._change and self._change.router_id == router_id:
            self._end(keep_until=now + ORPHAN_GRACE_S)

    def _end(self, keep_until: float | None = None) -> None:
        change, self._change = self._change, None
        if change is None:
            return
        change.ended.set()
        if change.weights and keep_until is not None:
            change.weights.kept_until = keep_until
            self._weights.keep(change.id, change.weights)
        elif change.weights:
            self._background.run(change.weights.staged.close)
        self._proceed(change)

    def _proceed(self, change: _Change) -> None:
        while change.waiting and not change.busy:
            call, reply = change.waiting.popleft()
            try:
                if change.ended.is_set():
                    raise ChangeError("the change was given up")
                self._begin(change, call, reply)
            except ChangeError as error:
                reply(error)
        if change.ended.is_set() and change.upload and not change.busy:
            self._background.run(change.upload.close)
            change.upload = None

    def _begin(self, change: _Change, call: ModelCall, reply: Reply) -> None:
        match call.WhichOneof("call"):
            case "claim":
                reply("")
            case "stage_adapter":
                self._stage_adapter(change, call.stage_adapter, reply)
            case "stage_weights":
                self._stage_weights(change, call.stage_weights, reply)
            case "stage_from":
                fetch = partial(self._model.fetch_weights, change.id, call.stage_from, change.ended)
                self._run(change, fetch, partial(self._staged, change, self._weights.version.id, ""), reply)
            case "data":
                self._write(change, call, reply)
            case "end_of_data":
                finish = _upload_of(change).finish
                self._run(change, finish, partial(self._staged, change, change.upload_base, ""), reply)

    def _run(self, change: _Change, work: Callable[[], T], then: Callable[[T], str], reply: Reply) -> None:
        def finish(outcome: T | ChangeError) -> None:
            try:
                reply(outcome if isinstance(outcome, ChangeError) else then(outcome))
            except ChangeError as error:
                reply(error)
            change.busy = False
            self._proceed(change)

        change.busy = True
        self._background.run(work, finish)

    def _stage_adapter(self, change: _Change, load: LoadAdapter, reply: Reply) -> None:
        def keep(adapter: ReadAdapter) -> str:
            change.adapter = adapter
            return adapter.digest

        self._adapters.check_room(load.name, load.pinned)
        self._run(change, partial(self._model.read_adapter, load.path), keep, reply)

    def _stage_weights(self, change: _Change, update: UpdateWeights, reply: Reply) -> None:
        def keep(upload: Upload) -> str:
            change.upload, change.upload_base = upload, base
            return ""

        if change.upload:
            raise ChangeError("this change has an upload already")
        base = self._weights.version.id
        self._weights.prune(self._wanted.weights, math.inf)  # host memory may have no room for an orphan too
        if update.HasField("safetensors"):
            self._run(change, partial(self._model.begin_upload, change.id), keep, reply)
        else:
            staged = partial(self._staged, change, base, change.router_id if update.HasField("cuda_ipc") else "")
            self._run(change, partial(self._model.stage, change.id, update), staged, reply)

    def _write(self, change: _Change, call: ModelCall, reply: Reply) -> None:
        """Takes all the pieces that wait, since a turn comes only once in a step."""
        upload, pieces, replies = _upload_of(change), [call], [reply]
        while change.waiting and change.waiting[0][0].HasField("data"):
            call, reply = change.waiting.popleft()
            pieces.append(call)
            replies.append(reply)

        def write() -> None:
            for piece in pieces:
                upload.write(piece.data)

        def reply_to_all(outcome: str | GetWeightsResponse | ChangeError) -> None:
            change.upload_error = outcome if isinstance(outcome, ChangeError) else None
            for each in replies:
                each(outcome)

        self._run(change, write, lambda _: "", reply_to_all)

    def _staged(self, change: _Change, base: str, lent_through: str, staged: Staged) -> str:
        if change.ended.is_set():
            error = ChangeError("the change was given up")
        elif not (staged.whole or base == self._weights.version.id == self._wanted.weights.id):
            error = ChangeError("it lacks the weights of which this update replaces only some", out_of_reach=True)
        else:
            if change.weights:
                self._background.run(change.weights.staged.close)
            change.weights = Candidate(staged, base, lent_through)
            return staged.digest
        self._background.run(staged.close)
        raise error

    def _read_weights(self, request: GetWeightsRequest, reply: Reply) -> None:
        def finish(outcome: GetWeightsResponse | ChangeError) -> None:
            if self._weights.version.id != version.id:  # they may be a mixture
                self._read_weights(request, reply)
                return
            if isinstance(outcome, GetWeightsResponse):
                outcome.weight_version = version.version
            reply(outcome)

        version = self._weights.version
        self._background.run(partial(self._model.read_weights, request), finish)

    def _reply(self, router_id: str, call_id: int, outcome: str | GetWeightsResponse | ChangeError) -> None:
        if isinstance(outcome, ChangeError):
            result = refused(self._node_id, str(outcome))
            answer = NodeAnswer(id=call_id, result=result, out_of_reach=outcome.out_of_reach)
        elif isinstance(outcome, str):
            answer = NodeAnswer(id=call_id, result=done(self._node_id), digest=outcome)
        else:
            answer = NodeAnswer(id=call_id, result=done(self._node_id), weights=outcome)
        self._answer(router_id, answer)


def _upload_of(change: _Change) -> Upload:
    if change.upload_error or change.upload is None:
        raise ChangeError(str(change.upload_error or "it has no such upload"))
    return change.upload
