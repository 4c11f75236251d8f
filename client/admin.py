"""The admin calls, with plain values in and out."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

from google.protobuf.json_format import MessageToDict

from baton.client.aio import DEFAULT_ADDRESS
from baton.client.client import Client
from baton.cluster.errors import RequestError
from baton.cluster.tls import MutualTls
from baton.proto import admin_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL

ROLES = {"prefill": ROLE_PREFILL, "decode": ROLE_DECODE}

# One id, several, or None for every process that takes the call.
Ids = str | Iterable[str] | None


class Answer(NamedTuple):
    """One process's. `error` is empty if the call worked there."""

    id: str
    result: dict[str, Any]
    error: str = ""
    # With an error: "refused", "unknown_id" or "unanswered".
    cause: str = ""

    @classmethod
    def of(cls, result: pb.AdminResult) -> Self:
        cause = pb.AdminResult.Cause.Name(result.cause).removeprefix("CAUSE_").lower() if result.error else ""
        return cls(result.id, _tidied(MessageToDict(result.result)), result.error, cause)


def _tidied(value: Any) -> Any:
    """A protobuf `Struct` loses the order of keys, and makes every number a float."""
    if isinstance(value, dict):
        return {key: _tidied(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_tidied, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


class AsyncAdmin:
    """Use as `async with AsyncAdmin(addresses, admin_key=KEY) as admin`.

    A call that the router refuses raises `RequestError`. One that fails at a node has that in the node's `Answer`.
    """

    def __init__(
        self, addresses: str | Iterable[str] = DEFAULT_ADDRESS, *, admin_key: str, tls: MutualTls | None = None
    ) -> None:
        self._key = admin_key
        self._client = Client(
            addresses.split(",") if isinstance(addresses, str) else addresses, api_key=admin_key, tls=tls
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._client.close()

    async def set_role(self, node: str, role: Literal["prefill", "decode"]) -> Answer:
        if role not in ROLES:
            raise RequestError("role must be prefill or decode", "role")
        return (await self._call(node, set_role=pb.SetRole(role=ROLES[role])))[0]

    async def start_profile(
        self,
        nodes: Ids = None,
        *,
        output_dir: str = "",
        profile_prefix: str = "",
        start_step: int = 0,
        num_steps: int = 0,
        activities: Sequence[str] = (),
        with_stack: bool = False,
        record_shapes: bool = False,
    ) -> list[Answer]:
        call = pb.StartProfile(
            output_dir=output_dir,
            profile_prefix=profile_prefix,
            start_step=start_step,
            num_steps=num_steps,
            activities=activities,
            with_stack=with_stack,
            record_shapes=record_shapes,
        )
        return await self._call(nodes, start_profile=call)

    async def stop_profile(self, nodes: Ids = None) -> list[Answer]:
        return await self._call(nodes, stop_profile=pb.StopProfile())

    async def get_internal_state(self, nodes: Ids = None) -> list[Answer]:
        return await self._call(nodes, get_internal_state=pb.GetInternalState())

    async def set_internal_state(
        self,
        nodes: Ids = None,
        *,
        max_running_requests: int | None = None,
        chunked_prefill_size: int | None = None,
        itl_target: float | None = None,
    ) -> list[Answer]:
        """An `itl_target` of 0 ends the pacing."""
        call = pb.SetInternalState(
            max_running_requests=max_running_requests, chunked_prefill_size=chunked_prefill_size, itl_target=itl_target
        )
        return await self._call(nodes, set_internal_state=call)

    async def slow_down(self, nodes: Ids = None, *, forward_sleep_time: float | None) -> list[Answer]:
        return await self._call(nodes, slow_down=pb.SlowDown(forward_sleep_time=forward_sleep_time))

    async def configure_logging(
        self,
        ids: Ids = None,
        *,
        log_level: str | None = None,
        log_requests: bool | None = None,
        log_requests_level: int | None = None,
    ) -> list[Answer]:
        call = pb.ConfigureLogging(
            log_level=log_level, log_requests=log_requests, log_requests_level=log_requests_level
        )
        return await self._call(ids, configure_logging=call)

    async def measure_bandwidth(self, nodes: Ids = None, *, source: str) -> list[Answer]:
        return await self._call(nodes, measure_bandwidth=pb.MeasureBandwidth(source=source))

    async def _call(self, ids: Ids, **call: Any) -> list[Answer]:
        request = pb.AdminRequest(ids=[ids] if isinstance(ids, str) else ids, **call)
        if ids is not None and not request.ids:
            return []  # to a router, no ids would mean all
        return [Answer.of(result) for result in (await self._client.admin(request, self._key)).results]
