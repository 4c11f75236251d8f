"""The routes."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from baton.client.client import Client
from baton.cluster.errors import RequestError
from baton.cluster.keys import Keys
from baton.gateway import chat, completions, embeddings, native_routes, replay, rerank, responses, score, views
from baton.gateway.auth import RequireKey
from baton.gateway.errors import handle_exception, json_response
from baton.gateway.generation import Generations, StreamingApp
from baton.gateway.metrics import Metrics
from baton.gateway.status_page.page import page_response
from baton.gateway.status_page.snapshot import snapshot
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_ROUTER, Member


class Gateway:
    """`members` returns the last known view of membership."""

    def __init__(
        self, client: Client, members: Callable[[], Iterable[Member]], keys: Keys, metrics: Metrics | None = None
    ) -> None:
        self._keys = keys
        self._client = client
        self._members = members
        self._metrics = metrics or Metrics(members)
        self.generations = Generations(client, self._metrics)

    def app(self) -> Starlette:
        generations = self.generations
        routes = [
            generations.route("/v1/chat/completions", chat.translate),
            generations.route("/v1/completions", completions.translate),
            generations.route("/v1/responses", responses.translate),
            generations.route("/v1/embeddings", embeddings.translate),
            generations.route("/encode", embeddings.translate_native),
            generations.route("/v1/rerank", rerank.translate),
            generations.route("/rerank", rerank.translate_cohere),
            generations.route("/v2/rerank", rerank.translate_cohere),
            generations.route("/v1/score", score.translate),
            generations.route("/replay", replay.translate),
            *native_routes.routes(self._client, generations, self._keys),
            Route("/v1/models", self.models),
            Route("/v1/models/{id:path}", self.model),
            Route("/", page_response(), methods=["GET"]),
            Route("/status", self.status),
            Route("/cluster", self.cluster),
            Route("/health", self.health),
            Route("/ready", self.ready),
            Route("/metrics", self.metrics),
            Route("/metrics/targets", self.metrics_targets),
        ]
        middleware = [Middleware(RequireKey, self._keys, self._metrics.count_wrong_key)] if self._keys.api_key else []
        failures = (RequestError, HTTPException, ClientDisconnect, Exception)
        app = StreamingApp(
            routes=routes, middleware=middleware, exception_handlers=dict.fromkeys(failures, handle_exception)
        )
        app.router.redirect_slashes = False  # a redirect would trust the Host header
        return app

    async def models(self, request: Request) -> Response:
        models = (await self._client.list_models()).models
        return json_response({"object": "list", "data": [views.model_view(model) for model in models]})

    async def model(self, request: Request) -> Response:
        name = request.path_params["id"]
        models = (await self._client.list_models()).models
        for model in models:
            if model.id == name:
                return json_response(views.model_view(model))
        served = ", ".join(repr(model.id) for model in models)
        message = f"The model {name[:200]!r} is not served here; this cluster serves {served}."
        raise RequestError(message, "model", pb.ERROR_CODE_MODEL_NOT_FOUND)

    async def cluster(self, request: Request) -> Response:
        return json_response(views.cluster_view(await self._known_cluster()))

    async def status(self, request: Request) -> Response:
        cluster, info = await self._known_cluster(), None
        if cluster.ready or cluster.unready_reason:  # so a router has answered
            with suppress(RequestError):
                info = await self._client.get_model_info()
        view = await asyncio.to_thread(snapshot, cluster, info, self._metrics.registry)
        return json_response(view, headers={"cache-control": "no-store"})

    async def _known_cluster(self) -> pb.GetClusterResponse:
        try:
            return await self._client.get_cluster()
        except RequestError:
            # An operator needs this route most when the routers are down.
            members = sorted(self._members(), key=lambda member: member.id)
            return pb.GetClusterResponse(
                nodes=[member for member in members if member.role in (ROLE_PREFILL, ROLE_DECODE)],
                routers=[member for member in members if member.role == ROLE_ROUTER],
            )

    async def health(self, request: Request) -> Response:
        return json_response({"status": "ok"})

    async def ready(self, request: Request) -> Response:
        cluster = await self._client.get_cluster()
        if not cluster.ready:
            raise RequestError(cluster.unready_reason, code=pb.ERROR_CODE_UNAVAILABLE)
        return json_response({"status": "ready"})

    async def metrics(self, request: Request) -> Response:
        text = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def metrics_targets(self, request: Request) -> Response:
        return json_response(views.targets_view(self._members(), request.scope["scheme"] == "https"))
