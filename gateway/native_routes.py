"""SGLang's native routes."""

from typing import Annotated, ClassVar

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from baton.client.client import Client
from baton.cluster.errors import RequestError
from baton.cluster.keys import Keys
from baton.gateway import admin_routes, model_routes, native, tokenize, views
from baton.gateway.body import read_json
from baton.gateway.errors import in_callers_terms, json_response
from baton.gateway.fields import Fields, Name, Neutral
from baton.gateway.generation import Generations
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE

PROBE_TIMEOUT_S = 20.0
PROBE_PRIORITY = 100


class OpenSessionRequest(Fields):
    session_id: Name = ""
    timeout: Annotated[float, Meta(ge=0)] = 0
    capacity_of_str_len: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0

    unsupported: ClassVar[Neutral] = {"streaming": (False,)}


class CloseSessionRequest(Fields):
    session_id: Name


def routes(client: Client, generations: Generations, keys: Keys) -> list[Route]:
    served = _NativeRoutes(client, generations, keys)
    return [
        generations.route("/generate", native.translate),
        Route("/abort_request", served.abort_request, methods=["POST"]),
        Route("/open_session", served.open_session, methods=["GET", "POST"]),
        Route("/close_session", served.close_session, methods=["GET", "POST"]),
        *(Route(f"{prefix}/tokenize", served.tokenize, methods=["POST"]) for prefix in ("", "/v1")),
        *(Route(f"{prefix}/detokenize", served.detokenize, methods=["POST"]) for prefix in ("", "/v1")),
        *(Route(f"/{prefix}model_info", served.model_info) for prefix in ("get_", "")),
        *(Route(f"/{prefix}server_info", served.server_info) for prefix in ("get_", "")),
        Route("/get_load", served.load),
        Route("/health_generate", served.health_generate),
        Route("/flush_cache", served.flush_cache, methods=["GET", "POST"]),
        *admin_routes.routes(client, keys),
        *model_routes.routes(client, keys),
    ]


class _NativeRoutes:
    def __init__(self, client: Client, generations: Generations, keys: Keys) -> None:
        self._generations = generations
        self._client = client
        self._keys = keys

    async def abort_request(self, request: Request) -> Response:
        if rid := native.rid_to_abort(await read_json(request)):
            return json_response({"aborted": await self._generations.abort(rid)})
        return json_response({"aborted": await self._generations.abort_all(self._admin_key(request, "abort_all"))})

    async def open_session(self, request: Request) -> Response:
        fields = OpenSessionRequest.parse(await read_json(request))
        try:
            session_id = await self._client.open_session(fields.session_id, fields.timeout, fields.capacity_of_str_len)
        except RequestError as error:
            raise in_callers_terms(error, {"timeout_s": "timeout", "capacity_tokens": "capacity_of_str_len"}) from None
        return json_response(session_id)

    async def close_session(self, request: Request) -> Response:
        await self._client.close_session(CloseSessionRequest.parse(await read_json(request)).session_id)
        return Response()

    async def tokenize(self, request: Request) -> Response:
        return json_response(await tokenize.tokenize(self._client, await read_json(request)))

    async def detokenize(self, request: Request) -> Response:
        return json_response(await tokenize.detokenize(self._client, await read_json(request)))

    async def model_info(self, request: Request) -> Response:
        return json_response(views.model_info_view(await self._client.get_model_info()))

    async def server_info(self, request: Request) -> Response:
        model = views.model_info_view(await self._client.get_model_info())
        return json_response(model | views.server_info_view(await self._client.get_cluster()))

    async def load(self, request: Request) -> Response:
        return json_response(views.load_view(await self._client.get_cluster()))

    async def health_generate(self, request: Request) -> Response:
        cluster = await self._client.get_cluster()
        if not cluster.ready:
            raise RequestError(cluster.unready_reason, code=pb.ERROR_CODE_UNAVAILABLE)
        probe = _probe(await self._client.get_model_info(), any(node.role == ROLE_DECODE for node in cluster.nodes))
        try:
            events = [event async for event in self._client.generate(probe, PROBE_TIMEOUT_S)]
        except RequestError as error:
            raise RequestError(f"The probe failed: {error.message}", code=pb.ERROR_CODE_UNAVAILABLE) from None
        if events[-1].finish.reason == pb.FINISH_REASON_ABORT:
            raise RequestError("The probe was aborted.", code=pb.ERROR_CODE_UNAVAILABLE)
        return json_response({"status": "ok"})

    async def flush_cache(self, request: Request) -> Response:
        flushed = await self._client.flush_cache(self._admin_key(request, "flush_cache"))
        return json_response({"nodes": flushed.nodes, "pages": flushed.pages})

    def _admin_key(self, request: Request, call: str) -> str:
        self._keys.require_admin(request.headers.get("authorization", ""), call)
        assert self._keys.admin_key
        return self._keys.admin_key


def _probe(info: pb.ModelInfo, has_decode_node: bool) -> pb.GenerateRequest:
    """The least work that passes through every kind of node."""
    probe = pb.GenerateRequest(input_ids={"ids": [0]}, priority=PROBE_PRIORITY)
    if info.is_generation:
        # The first token is the prefill node's, so the second one proves the hand-off.
        tokens = 2 if has_decode_node else 0
        probe.sampling_params.CopyFrom(pb.SamplingParams(max_new_tokens=tokens, temperature=0, ignore_eos=True))
    elif any(name.endswith("ForSequenceClassification") for name in info.architectures):
        probe.classify.SetInParent()
    else:
        probe.embed.SetInParent()
    return probe
