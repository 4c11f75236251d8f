"""The API key's check, before any body is read."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.cluster.errors import RequestError
from baton.cluster.keys import Keys
from baton.gateway.errors import error_response

# Probes and scrapers carry no key, and these routes show nothing that a caller sent but custom labels.
# The page at the root asks for the key itself.
OPEN_PATHS = frozenset({"/", "/health", "/ready", "/metrics"})


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Keys, on_refusal: Callable[[str], object] = lambda path: None) -> None:
        self._on_refusal = on_refusal
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in OPEN_PATHS:
            try:
                self._keys.require_user(Headers(scope=scope).get("authorization", ""))
            except RequestError as error:
                self._on_refusal(scope["path"])
                app = error_response(error)
                app.headers["www-authenticate"] = "Bearer"
        await app(scope, receive, send)
