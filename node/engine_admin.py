"""The admin calls that a node's engine answers, between two steps."""

import queue
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from functools import partial
from itertools import islice
from pathlib import Path

from google.protobuf.message import Message

from baton.bootstrap import probe
from baton.bootstrap.greeter import Greeter
from baton.bootstrap.room import PairingError
from baton.cluster.admin_results import done, refused
from baton.cluster.errors import RequestError
from baton.cluster.log_level import log_level, set_log_level
from baton.cluster.settings import Settings
from baton.engine.core.pacing import Pacer
from baton.engine.core.sequence import Sequence
from baton.engine.expert_record import ExpertRecord
from baton.engine.loading import LoadedModel
from baton.engine.tensor_dump import TensorDump
from baton.node.launch import Launch
from baton.node.profiler import Json, Profiler
from baton.node.tuning import Tuning
from baton.node.worker import Worker
from baton.proto.admin_pb2 import AdminRequest, MeasureBandwidth
from baton.proto.cluster_pb2 import Capacity
from baton.proto.node_pb2 import EngineCommand, EngineReport, NodeCall, Peer

# A slowed engine comes back to its loop this often, and so goes on reporting and taking calls.
SLEEP_SLICE_S = 0.05
MOST_LISTED_REQUESTS = 64


class EngineAdmin:
    """`wake` must cause another `step`, from any thread."""

    def __init__(
        self,
        node_id: str,
        flags: Json,
        worker: Worker,
        tuning: Tuning,
        profiler: Profiler,
        greeter: Greeter,
        report: Callable[[EngineReport], None],
        wake: Callable[[], None],
        experts: ExpertRecord | None = None,
    ) -> None:
        self._node_id = node_id
        self._flags = flags
        self._worker = worker
        self._engine = worker.engine
        self._tuning = tuning
        self._profiler = profiler
        self._greeter = greeter
        self._report = report
        self._wake = wake
        self._experts = experts
        self._prober = ThreadPoolExecutor(1, "baton-probe")
        # What other threads have left for the step loop's to do.
        self._chores: queue.SimpleQueue[Callable[[float], None]] = queue.SimpleQueue()
        self._sleep_s = 0.0
        self._launched_at = 0.0

    def take_calls(self, command: EngineCommand) -> EngineCommand:
        """For the thread that receives commands, before it passes each on."""
        for call in command.frame.calls:
            if not call.HasField("model_call"):
                self._chores.put(partial(self._obey, command.frame.router_id, call))
        if command.drain:
            self._chores.put(self._speed_up)
        return command

    def step(self, now: float) -> None:
        """The worker's step, unless `slow_down` holds it back."""
        while not self._chores.empty():
            self._chores.get()(now)
        engine, steps = self._engine, self._engine.steps
        if self._sleep_s and engine.busy and (left_s := self._launched_at + self._sleep_s - now) > 0:
            time.sleep(min(left_s, SLEEP_SLICE_S))
        else:
            self._worker.step(now)
        if engine.steps > steps:
            self._launched_at = now
        if self._profiler.active:
            self._profiler.follow(engine.steps, now)

    def _speed_up(self, now: float) -> None:
        """A drain needs a few more steps, and no call can reach the node any more to end its `slow_down`."""
        self._sleep_s = 0.0

    def _obey(self, router_id: str, call: NodeCall, now: float) -> None:
        self._answer(router_id, call.id, partial(self._perform, call.request, now))

    def _answer(self, router_id: str, call_id: int, outcome: Callable[[], Json | Future[Json]]) -> None:
        def when_done(future: Future[Json]) -> None:
            self._chores.put(lambda _: self._answer(router_id, call_id, future.result))
            self._wake()

        try:
            values = outcome()
        except RequestError as error:
            result = refused(self._node_id, error.message)
        else:
            if isinstance(values, Future):
                values.add_done_callback(when_done)
                return
            result = done(self._node_id, **values)
        report = EngineReport()
        report.frames[router_id].answers.add(id=call_id, result=result)
        self._report(report)

    def _perform(self, request: AdminRequest, now: float) -> Json | Future[Json]:
        match request.WhichOneof("call"):
            case "start_profile":
                return self._profiler.start(request.start_profile, self._engine.steps, now)
            case "stop_profile":
                return self._profiler.stop(self._engine.steps)
            case "get_internal_state":
                return self._state()
            case "set_internal_state":
                self._tuning.apply(request.set_internal_state)
                self._report(EngineReport(capacity=self._tuning.capacity))
                return {"updated": True, "server_args": self._tuning.values()}
            case "slow_down":
                self._sleep_s = request.slow_down.forward_sleep_time
                return {"forward_sleep_time": self._sleep_s or None}
            case "configure_logging":
                if request.configure_logging.HasField("log_level"):
                    set_log_level(request.configure_logging.log_level)
                return {"log_level": log_level()}
            case "measure_bandwidth":
                return self._prober.submit(self._measure, request.measure_bandwidth)
            case "start_expert_distribution_record":
                return self._expert_record().start()
            case "stop_expert_distribution_record":
                return self._expert_record().stop()
            case "dump_expert_distribution_record":
                return self._expert_record().dump()
        raise RequestError("it does not know this call")

    def _expert_record(self) -> ExpertRecord:
        if self._experts is None:
            raise RequestError("its model is not a mixture of experts")
        return self._experts

    def _state(self) -> Json:
        load, sequences = self._worker.load(), self._engine.scheduler.sequences.values()
        return {
            "server_args": self._flags | self._tuning.values() | {"log_level": log_level()},
            "steps": self._engine.steps,
            "forward_sleep_time": self._sleep_s or None,
            "profiling": self._profiler.active,
            "load": _plain(load),
            "requests": [_describe(sequence) for sequence in islice(sequences, MOST_LISTED_REQUESTS)],
        }

    def _measure(self, call: MeasureBandwidth) -> Json:
        try:
            size_bytes, took_s = probe.measure(
                self._greeter, Peer(id=call.source, bootstrap_address=call.source_address)
            )
        except (OSError, PairingError) as error:
            raise RequestError(f"it cannot read from {call.source} at {call.source_address}: {error}") from error
        return {"source": call.source, "bytes": size_bytes, "bytes_per_s": round(size_bytes / took_s)}


def new_admin(
    launch: Launch,
    model: LoadedModel,
    worker: Worker,
    capacity: Capacity,
    greeter: Greeter,
    report: Callable[[EngineReport], None],
    wake: Callable[[], None],
) -> EngineAdmin:
    """Call it after the last step that warms up, since the tensor dump begins here."""
    settings, node_id = launch.settings, launch.node_id
    if settings.debug_tensor_dump_folder and model.stepper:
        folder = Path(settings.debug_tensor_dump_folder, node_id).expanduser()
        model.stepper.dump = TensorDump(folder, settings.debug_tensor_dump_steps)
    new_pacer = partial(Pacer, row_multiple=model.row_multiple) if model.causal else None
    tuning = Tuning(worker.engine.scheduler, capacity, new_pacer)

    def interrupt(work: Callable[[], None]) -> None:
        report(EngineReport(progress="starting or ending a profile"))  # which the watchdog allows time for
        model.on_step_thread(work)

    profiler = Profiler(node_id, settings.profile_folder, len(model.pool), model.pool.is_cuda, interrupt)
    return EngineAdmin(node_id, _public_flags(settings), worker, tuning, profiler, greeter, report, wake, model.experts)


def _public_flags(settings: Settings) -> Json:
    flags = (each for each in fields(settings) if "decode" in each.metadata.get("commands", ()))
    return {each.name: getattr(settings, each.name) for each in flags if not each.metadata.get("secret")}


def _describe(sequence: Sequence) -> Json:
    """Counts alone, and nothing that a caller wrote."""
    return {
        "attempt": f"{sequence.attempt:x}",
        "status": sequence.status.name.lower(),
        "prompt_tokens": sequence.prompt_length,
        "tokens": len(sequence.tokens),
        "computed": sequence.computed,
        "pages": len(sequence.pages),
        "retractions": sequence.retractions,
    }


def _plain(message: Message) -> Json:
    """As protobuf's own JSON, but with every field, and with 64-bit counts as numbers."""
    values = {each.name: getattr(message, each.name) for each in message.DESCRIPTOR.fields}
    return {name: _plain_value(value) for name, value in values.items()}


def _plain_value(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _plain_value(item) for key, item in value.items()}
    return _plain(value) if isinstance(value, Message) else value
