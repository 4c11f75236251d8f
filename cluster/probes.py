"""`/health` and `/ready` over plain HTTP. A kubelet's gRPC probe cannot do TLS, or tell alive from ready."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

LOOP_TIMEOUT_S = 5.0


class Probes:
    """Answers from another thread for the calling thread's event loop, and hands other paths to `app`."""

    def __init__(self, app: WSGIApplication, is_ready: Callable[[], bool]) -> None:
        self._app = app
        self._is_ready = is_ready
        self._loop = asyncio.get_running_loop()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path not in ("/health", "/ready"):
            return self._app(environ, start_response)
        passes = self._loop_runs() and (path == "/health" or self._is_ready())
        start_response("200 OK" if passes else "503 Service Unavailable", [("Content-Length", "0")])
        return []

    def _loop_runs(self) -> bool:
        if self._loop.is_closed():
            return False
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        return answered.wait(LOOP_TIMEOUT_S)
