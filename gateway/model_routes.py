"""The routes that change the model: adapters, weights, pausing and memory. All need the admin key."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message

from baton.client import model_calls
from baton.client.changes import Bytes
from baton.client.client import Client
from baton.client.model_calls import Changed
from baton.cluster.errors import RequestError
from baton.cluster.keys import Keys
from baton.gateway import model_fields as fields
from baton.gateway.body import decode_json, read_body
from baton.gateway.disconnects import until_disconnect
from baton.gateway.errors import error_object, in_callers_terms, json_response
from baton.gateway.reply import Json
from baton.gateway.tensor_bodies import read_update
from baton.proto import inference_pb2 as pb
from baton.proto.model_pb2 import GetWeightsRequest

# Any other failure is 400, as in SGLang.
STATUSES = {pb.ERROR_CODE_UNAUTHENTICATED: 401, pb.ERROR_CODE_FORBIDDEN: 403, pb.ERROR_CODE_UNAVAILABLE: 503}
POST, EITHER = ["POST"], ["GET", "POST"]
# The changes that are no update: each one's fields, the message of its success, and SGLang's methods.
CHANGES: dict[str, tuple[type[fields.Change], str, list[str]]] = {
    "load_lora_adapter": (fields.LoadAdapter, "The adapter is loaded.", POST),
    "unload_lora_adapter": (fields.UnloadAdapter, "The adapter is unloaded.", POST),
    "init_weights_update_group": (fields.JoinGroup, "The nodes have joined the group.", POST),
    "destroy_weights_update_group": (fields.LeaveGroup, "The nodes have left the group.", POST),
    "pause_generation": (fields.Pause, "Generation is paused.", POST),
    "continue_generation": (fields.Continue, "Generation is no longer paused.", POST),
    "release_memory_occupation": (fields.ReleaseMemory, "The memory is released.", EITHER),
    "resume_memory_occupation": (fields.ResumeMemory, "The memory is taken back.", EITHER),
}
ADAPTER_ROUTES = ("load_lora_adapter", "unload_lora_adapter")

Handler = Callable[[Request], Awaitable[Response]]


def routes(client: Client, keys: Keys) -> list[Route]:
    served = _ModelRoutes(client, keys)
    return [
        *(served.route(name, partial(served.change, name), methods) for name, (_, _, methods) in CHANGES.items()),
        served.route("update_weights_from_disk", partial(served.update, fields.UpdateFromDisk), POST),
        served.route("update_weights_from_distributed", partial(served.update, fields.UpdateFromBroadcast), POST),
        served.route("update_weights_from_tensor", served.update_from_tensor, POST),
        served.route("get_weights_by_name", served.get_weights, EITHER),
    ]


class _ModelRoutes:
    def __init__(self, client: Client, keys: Keys) -> None:
        self._client = client
        self._keys = keys
        self._admin_key = keys.admin_key or ""

    def route(self, name: str, handler: Handler, methods: list[str]) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                self._keys.require_admin(request.headers.get("authorization", ""), name)
                return await handler(request)
            except ClientDisconnect:
                return await self._failure(name, RequestError("The caller hung up."))
            except RequestError as error:
                return await self._failure(name, error)

        return Route(f"/{name}", endpoint, methods=methods)

    async def change(self, name: str, request: Request) -> Response:
        kind, message, _ = CHANGES[name]
        changed = await self._send_for(request, kind.parse(await _read_fields(request)))
        adapters = {"error_message": "", "loaded_adapters": changed.adapters} if name in ADAPTER_ROUTES else {}
        return json_response(_success(message, changed) | adapters)

    async def update(self, kind: type[fields.Update], request: Request) -> Response:
        return await self._update(request, kind.parse(await _read_fields(request)), None)

    async def update_from_tensor(self, request: Request) -> Response:
        return await self._update(request, *await read_update(request))

    async def get_weights(self, request: Request) -> Response:
        asked = fields.GetWeights.parse(await _read_fields(request))
        call = GetWeightsRequest(name=asked.name, truncate_size=asked.truncate_size)
        tensor = await self._client.get_weights(call, self._admin_key)
        return await asyncio.to_thread(lambda: json_response(model_calls.nested_values(tensor)))

    async def _update(self, request: Request, update: fields.Update, data: AsyncIterator[Bytes] | None) -> Response:
        # An update never ends a pause. With `keep_pause` one begins first, so that nothing runs after the update.
        begins_pause = update.keep_pause and not (await self._client.get_cluster()).model_state.HasField("pause")
        if begins_pause:
            update.to_proto()  # a bad field must not pause anything
            await self._send(fields.Pause("in_place"))
        try:
            changed = await self._send_for(request, update, data)
        except (RequestError, ClientDisconnect):
            if begins_pause:
                await self._send(fields.Continue())
            raise
        message = f"The weights are now version {changed.weight_version}."
        if not update.flush_cache:
            message += " Cached pages were dropped in spite of flush_cache, since they came from other weights."
        return json_response(_success(message, changed))

    async def _send_for(
        self, request: Request, change: fields.Change, data: AsyncIterator[Bytes] | None = None
    ) -> Changed:
        """Gives up when the caller does. Else a call that had timed out could be made after the caller's next one."""
        is_read = asyncio.Event()

        async def to_its_end(chunks: AsyncIterator[Bytes]) -> AsyncIterator[Bytes]:
            async for chunk in chunks:
                yield chunk
            is_read.set()

        async def after_the_body() -> Message:
            if data:
                await is_read.wait()
            return await request.receive()

        changed = await until_disconnect(self._send(change, to_its_end(data) if data else None), after_the_body)
        if changed is None:
            raise ClientDisconnect
        return changed

    async def _send(self, change: fields.Change, data: AsyncIterator[Bytes] | None = None) -> Changed:
        try:
            return Changed.of(await self._client.change_model(change.to_proto(), self._admin_key, data))
        except RequestError as error:
            raise in_callers_terms(error, change.callers_names) from None

    async def _failure(self, name: str, error: RequestError) -> Response:
        if error.code not in STATUSES:
            error = RequestError(error.message, error.param)
        status = STATUSES.get(error.code, 400)
        body: Json = {"success": False, "message": error.message} | error_object(error)
        if name in ADAPTER_ROUTES:
            body["error_message"] = error.message
            if status == 400:
                with suppress(RequestError):
                    state = (await self._client.get_cluster()).model_state
                    body["loaded_adapters"] = {each.name: each.path for each in state.adapters}
        return json_response(body, status)


async def _read_fields(request: Request) -> Any:
    if request.query_params:
        name = min(request.query_params)[:100]
        raise RequestError(f"{name!r} belongs in the JSON body.", name)
    body = await read_body(request)
    return decode_json(body) if body.strip() else {}


def _success(message: str, changed: Changed) -> Json:
    version, nodes = changed.weight_version, changed.nodes
    return {"success": True, "status": "ok", "message": message, "weight_version": version, "nodes": nodes}
