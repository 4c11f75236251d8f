"""Every failure, in OpenAI's error shape."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from baton.cluster.errors import RequestError
from baton.gateway.reply import Json
from baton.proto import inference_pb2 as pb

RETRY_AFTER = {"retry-after": "1"}
STATUSES = {
    pb.ERROR_CODE_INVALID_REQUEST: 400,
    pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED: 400,
    pb.ERROR_CODE_DUPLICATE_REQUEST: 400,  # not 409, which OpenAI's clients retry
    pb.ERROR_CODE_UNAUTHENTICATED: 401,
    pb.ERROR_CODE_FORBIDDEN: 403,
    pb.ERROR_CODE_MODEL_NOT_FOUND: 404,
    pb.ERROR_CODE_SESSION_NOT_FOUND: 404,
    pb.ERROR_CODE_OVERLOADED: 503,
    pb.ERROR_CODE_UNAVAILABLE: 503,
    pb.ERROR_CODE_DEADLINE_EXCEEDED: 504,
}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def code_name(error: RequestError) -> str:
    code = error.code if error.code in STATUSES else pb.ERROR_CODE_INTERNAL
    return pb.ErrorCode.Name(code).removeprefix("ERROR_CODE_").lower()


def error_object(error: RequestError) -> Json:
    return _error_object(STATUSES.get(error.code, 500), error.message, error.param, code_name(error))


def error_response(error: RequestError) -> Response:
    status = STATUSES.get(error.code, 500)
    return json_response(error_object(error), status, RETRY_AFTER if status == 503 else None)


def in_callers_terms(error: RequestError, names: Mapping[str, str]) -> RequestError:
    """Replaces the gRPC API's field names in a router's error."""
    param = error.param.removeprefix("sampling_params.").removeprefix("chat.")
    message = error.message
    if error.code != pb.ERROR_CODE_MODEL_NOT_FOUND:  # which quotes the caller
        # Only names with an underscore, since "text" and "chat" are also words.
        message = re.sub(r"(?<![\w.])[a-z]+(?:_[a-z]+)+\b", lambda word: names.get(word[0], word[0]), message)
    return RequestError(message, names.get(param, param), error.code)


async def handle_exception(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error_response(error)
    if isinstance(error, ClientDisconnect):
        return error_response(RequestError("The body ended early."))
    if isinstance(error, HTTPException):
        route = f"{request.method} {request.scope['path'][:200]}"
        message = f"{error.detail}: {route}" if error.status_code in (404, 405) else error.detail
        return json_response(_error_object(error.status_code, message), error.status_code, error.headers)
    # Starlette raises it again, and uvicorn logs it.
    return error_response(RequestError("The gateway failed; see its log.", code=pb.ERROR_CODE_INTERNAL))


def _error_object(status: int, message: str, param: str = "", code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param or None, "code": code}}
