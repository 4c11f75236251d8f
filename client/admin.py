"""The admin calls, with plain values in and out."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

from google.protobuf.json_format import MessageToDict

from baton.client import model_calls
from baton.client.aio import DEFAULT_ADDRESS
from baton.client.changes import Bytes
from baton.client.client import Client
from baton.client.model_calls import DEFAULT_GROUP, Changed, PauseMode, RunningRequests
from baton.cluster.errors import RequestError
from baton.cluster.tls import MutualTls
from baton.proto import admin_pb2 as pb
from baton.proto import model_pb2
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL
from baton.proto.model_pb2 import ChangeModelRequest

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


async def _pieces(source: Iterable[Bytes]) -> AsyncIterator[Bytes]:
    """Read in a thread, since a piece may come from a disk or a GPU."""
    pieces = iter(source)
    while (piece := await asyncio.to_thread(lambda: next(pieces, None))) is not None:
        yield piece


class AsyncAdmin:
    """Use as `async with AsyncAdmin(addresses, admin_key=KEY) as admin`.

    A call that the router refuses raises `RequestError`. One that fails at a node has that in the node's `Answer`,
    except that a change of the model is made on all nodes, or raises.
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
        await self.close()

    async def close(self) -> None:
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

    async def start_expert_distribution_record(self, nodes: Ids = None) -> list[Answer]:
        return await self._call(nodes, start_expert_distribution_record=pb.ExpertDistribution())

    async def stop_expert_distribution_record(self, nodes: Ids = None) -> list[Answer]:
        return await self._call(nodes, stop_expert_distribution_record=pb.ExpertDistribution())

    async def dump_expert_distribution_record(self, nodes: Ids = None) -> list[Answer]:
        return await self._call(nodes, dump_expert_distribution_record=pb.ExpertDistribution())

    async def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], pinned: bool = False
    ) -> Changed:
        call = model_pb2.LoadAdapter(name=lora_name, path=os.fspath(lora_path), pinned=pinned)
        return await self._change(ChangeModelRequest(load_adapter=call))

    async def unload_lora_adapter(self, lora_name: str) -> Changed:
        """Waits for the requests that use it."""
        return await self._change(ChangeModelRequest(unload_adapter=model_pb2.UnloadAdapter(name=lora_name)))

    async def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        weight_version: str = "",
        running_requests: RunningRequests | None = None,
    ) -> Changed:
        return await self._change(
            model_calls.update(weight_version, running_requests, model_path=os.fspath(model_path))
        )

    async def update_weights_from_tensor(
        self,
        tensors: Bytes | Iterable[Bytes] | model_pb2.CudaTensors,
        *,
        weight_version: str = "",
        running_requests: RunningRequests | None = None,
    ) -> Changed:
        """Takes a safetensors file, whole or in pieces, or handles to tensors on the nodes' GPU."""
        if isinstance(tensors, model_pb2.CudaTensors):
            return await self._change(model_calls.update(weight_version, running_requests, cuda_ipc=tensors))
        call = model_calls.update(weight_version, running_requests, safetensors=model_pb2.Upload())
        return await self._change(call, _pieces([tensors] if isinstance(tensors, Bytes) else tensors))

    async def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "",
    ) -> Changed:
        """Returns once the group is whole, so the trainer must join it meanwhile."""
        call = model_pb2.JoinGroup(
            master_address=master_address,
            master_port=master_port,
            rank_offset=rank_offset,
            world_size=world_size,
            group_name=group_name,
            backend=backend,
        )
        return await self._change(ChangeModelRequest(join_group=call))

    async def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[object],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        *,
        weight_version: str = "",
        running_requests: RunningRequests | None = None,
    ) -> Changed:
        """Rank 0 must broadcast these tensors meanwhile, in this order."""
        source = model_calls.broadcast(group_name, names, dtypes, shapes)
        return await self._change(model_calls.update(weight_version, running_requests, broadcast=source))

    async def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> Changed:
        return await self._change(ChangeModelRequest(leave_group=model_pb2.LeaveGroup(group_name=group_name)))

    async def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """The tensor's first rows, as nested lists."""
        call = model_pb2.GetWeightsRequest(name=name, truncate_size=truncate_size)
        return model_calls.nested_values(await self._client.get_weights(call, self._key))

    async def pause_generation(self, mode: PauseMode = "abort") -> Changed:
        return await self._change(model_calls.pause(mode))

    async def continue_generation(self) -> Changed:
        return await self._change(ChangeModelRequest(continue_generation=model_pb2.ContinueGeneration()))

    async def release_memory_occupation(self, tags: Iterable[str] = ()) -> Changed:
        """The tags are "kv_cache" and "weights". No tag means both."""
        return await self._change(ChangeModelRequest(release_memory=model_calls.memory(tags)))

    async def resume_memory_occupation(self, tags: Iterable[str] = ()) -> Changed:
        return await self._change(ChangeModelRequest(resume_memory=model_calls.memory(tags)))

    async def _change(self, call: ChangeModelRequest, data: AsyncIterator[Bytes] | None = None) -> Changed:
        return Changed.of(await self._client.change_model(call, self._key, data))

    async def _call(self, ids: Ids, **call: Any) -> list[Answer]:
        request = pb.AdminRequest(ids=[ids] if isinstance(ids, str) else ids, **call)
        if ids is not None and not request.ids:
            return []  # to a router, no ids would mean all
        return [Answer.of(result) for result in (await self._client.admin(request, self._key)).results]
