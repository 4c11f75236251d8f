"""The limits of a running engine that an operator may move, within what the node was sized for."""

from collections.abc import Callable

from baton.cluster.errors import RequestError
from baton.engine.core.pacing import Pacer
from baton.engine.core.scheduler import Scheduler
from baton.proto.admin_pb2 import SetInternalState
from baton.proto.cluster_pb2 import Capacity


class Tuning:
    """`new_pacer` takes a target in seconds. It is None for an encoder, which cuts no prompt."""

    def __init__(self, scheduler: Scheduler, capacity: Capacity, new_pacer: Callable[[float], Pacer] | None) -> None:
        # As routers should now see it.
        self.capacity = Capacity()
        self.capacity.CopyFrom(capacity)
        self._scheduler = scheduler
        self._new_pacer = new_pacer
        # Buffers and graphs were made for the sizes at the start.
        self._ranges = {
            "max_running_requests": (1, scheduler.max_running),
            "chunked_prefill_size": (1 if new_pacer else capacity.context_length, scheduler.chunk_tokens),
        }

    def values(self) -> dict[str, float | None]:
        return {
            "max_running_requests": self._scheduler.max_running,
            "chunked_prefill_size": self._scheduler.chunk_tokens,
            "itl_target": round(1000 * self.capacity.itl_target_s, 6) or None,
        }

    def apply(self, call: SetInternalState) -> None:
        """Requests that run above a lowered limit finish first."""
        for name, (least, most) in self._ranges.items():
            if call.HasField(name) and not least <= getattr(call, name) <= most:
                raise RequestError(f"{name} must be from {least} to {most}, which the node was started with")
        if call.itl_target and not self._new_pacer:
            raise RequestError("itl_target is not for an encoder, which generates nothing")
        scheduler, capacity = self._scheduler, self.capacity
        scheduler.max_running = capacity.max_running_requests = call.max_running_requests or scheduler.max_running
        scheduler.chunk_tokens = capacity.chunk_tokens = call.chunked_prefill_size or scheduler.chunk_tokens
        if call.HasField("itl_target") and self._new_pacer:
            capacity.itl_target_s = call.itl_target / 1000
            scheduler.pacer = self._new_pacer(capacity.itl_target_s) if call.itl_target else None
