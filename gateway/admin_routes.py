"""The admin routes. Each is one `Admin` call, and answers with a result for each process."""

from functools import partial
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from baton.client.admin import ROLES, Answer
from baton.client.client import Client
from baton.cluster.errors import RequestError
from baton.cluster.keys import Keys
from baton.gateway.body import decode_json, read_body
from baton.gateway.errors import error_object, json_response
from baton.gateway.fields import Count, Fields, Name, Neutral
from baton.gateway.reply import Json
from baton.proto import inference_pb2
from baton.proto.admin_pb2 import AdminRequest

# The ways to say whom a call is for. Each takes one id or a list.
ID_FIELDS = ("node", "nodes", "node_id", "node_ids", "id", "ids")
STATUS_OF_CAUSE = {"refused": 400, "unknown_id": 404, "unanswered": 503}


class Call(Fields):
    """Unless a subclass says otherwise, its fields are those of its message."""

    def message(self) -> Json:
        return msgspec.structs.asdict(self)


class SetRole(Call):
    role: Name

    def message(self) -> Json:
        if (role := ROLES.get(self.role.strip().lower().removeprefix("role_"))) is None:
            raise RequestError("role must be prefill or decode.", "role")
        return {"role": role}


class StartProfile(Call):
    output_dir: Name = ""
    profile_prefix: Name = ""
    start_step: Count = 0
    num_steps: Count = 0
    activities: Annotated[tuple[Name, ...], Meta(max_length=8)] = ()
    with_stack: bool = False
    record_shapes: bool = False

    # Only rank 0 is traced, so there is nothing to merge.
    ignored: ClassVar[frozenset[str]] = frozenset({"merge_profiles"})
    unsupported: ClassVar[Neutral] = {"profile_by_stage": (False,), "profile_stages": ([],)}


class ServerArgs(Call):
    max_running_requests: Count | None = None
    chunked_prefill_size: Count | None = None
    itl_target: float | None = None


class SetInternalState(Call):
    server_args: dict[str, Any]

    def message(self) -> Json:
        if other := self.server_args.keys() - ServerArgs.__struct_fields__:
            name, settable = min(other)[:100], ", ".join(ServerArgs.__struct_fields__)
            raise RequestError(f"{name!r} cannot be set on a running node; {settable} can.", f"server_args.{name}")
        # A null is how the state shows that there is no target.
        no_target = {"itl_target": 0} if self.server_args.get("itl_target", 0) is None else {}
        return ServerArgs.parse(self.server_args | no_target, "server_args").message()


class SlowDown(Call):
    forward_sleep_time: float = 0.0


class ConfigureLogging(Call):
    log_level: Name | None = None
    log_requests: bool | None = None
    log_requests_level: Count | None = None

    def message(self) -> Json:
        return super().message() | {"log_level": self.log_level and self.log_level.lower()}


class MeasureBandwidth(Call):
    source: Name


CHANGE, EITHER = ["POST", "PUT"], ["GET", "POST", "PUT"]
# A route has its call's name. Where SGLang takes a GET, so do we.
CALLS: dict[str, tuple[type[Call], list[str]]] = {
    "set_role": (SetRole, CHANGE),
    "start_profile": (StartProfile, EITHER),
    "stop_profile": (Call, EITHER),
    "get_internal_state": (Call, EITHER),
    "set_internal_state": (SetInternalState, CHANGE),
    "slow_down": (SlowDown, EITHER),
    "configure_logging": (ConfigureLogging, EITHER),
    "measure_bandwidth": (MeasureBandwidth, CHANGE),
    "start_expert_distribution_record": (Call, EITHER),
    "stop_expert_distribution_record": (Call, EITHER),
    "dump_expert_distribution_record": (Call, EITHER),
}


def routes(client: Client, keys: Keys) -> list[Route]:
    async def serve(name: str, request: Request) -> Response:
        keys.require_admin(request.headers.get("authorization", ""), name)
        assert keys.admin_key
        body = await read_body(request)
        fields = decode_json(body) if body.strip() else {}
        response = await client.admin(_translate(name, fields, request), keys.admin_key)
        return _respond([Answer.of(result) for result in response.results])

    return [Route(f"/{name}", partial(serve, name), methods=methods) for name, (_, methods) in CALLS.items()]


def _translate(name: str, fields: Any, request: Request) -> AdminRequest:
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    if other := request.query_params.keys() - set(ID_FIELDS):
        raise RequestError(
            f"{min(other)[:100]!r} belongs in the JSON body; the query takes only node.", min(other)[:100]
        )
    ids = [value for _, value in request.query_params.multi_items()]
    for field in ID_FIELDS:
        if (value := fields.pop(field, None)) is not None:
            listed = [value] if isinstance(value, str) else value
            # An empty list is a script's mistake more often than a wish for every node.
            if not (isinstance(listed, list) and listed and all(isinstance(each, str) for each in listed)):
                raise RequestError(f"{field} must be an id, or a list of one or more.", field)
            ids += listed
    call: dict[str, Any] = {name: CALLS[name][0].parse(fields).message()}
    return AdminRequest(ids=ids, **call)


def _respond(answers: list[Answer]) -> Response:
    """A failure anywhere fails the call, so that a script which looks only at the status notices."""
    results = [
        {"id": each.id, "success": not each.error}
        | ({"error": each.error, "cause": each.cause} if each.error else {"result": each.result})
        for each in answers
    ]
    failed = [each for each in answers if each.error]
    if not failed:
        return json_response({"success": True, "results": results})
    first, status = failed[0], STATUS_OF_CAUSE.get(failed[0].cause, 400)
    message = f"{first.id}: {first.error}" + (f" ({len(failed)} of {len(answers)} failed)" if len(answers) > 1 else "")
    code = inference_pb2.ERROR_CODE_UNAVAILABLE if status == 503 else inference_pb2.ERROR_CODE_INVALID_REQUEST
    return json_response(
        {"success": False, "results": results} | error_object(RequestError(message, code=code)), status
    )
