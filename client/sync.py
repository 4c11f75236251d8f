"""The Python client, for code that blocks. It runs the asynchronous one on a thread of its own."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, Self, TypeVar, Unpack

from baton.client.aio import DEFAULT_ADDRESS, AsyncBaton
from baton.client.client import ROUTER_WAIT_S
from baton.client.options import Json, Options, Prompt
from baton.client.reply import Ranked, Reply
from baton.client.routers import closed_error
from baton.cluster.tls import MutualTls
from baton.proto import inference_pb2 as pb

T = TypeVar("T")


class Baton:
    """Use as `with Baton(addresses) as client`. Its methods are `AsyncBaton`'s, and threads may share it."""

    def __init__(
        self,
        addresses: str | Iterable[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: MutualTls | None = None,
        router_wait_s: float = ROUTER_WAIT_S,
    ) -> None:
        async def connect() -> AsyncBaton:
            return AsyncBaton(addresses, api_key=api_key, tls=tls, router_wait_s=router_wait_s)

        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_report_unless_spurious)
        # Held to hand the loop some work, so that none arrives after `close`, to wait for ever.
        self._lock = threading.RLock()
        self._closed = False
        self._thread = threading.Thread(target=self._run_loop, name="baton-client", daemon=True)
        self._thread.start()
        self._client = self._wait(connect)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Requests that are still open fail."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._client.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        return self._wait(lambda: self._client.generate(prompt, **options))

    def chat(self, messages: str | Sequence[Json], **options: Unpack[Options]) -> Reply:
        return self._wait(lambda: self._client.chat(messages, **options))

    def generate_batch(self, prompts: Iterable[Prompt], n: int = 1, **options: Unpack[Options]) -> list[Reply]:
        return self._wait(lambda: self._client.generate_batch(prompts, n, **options))

    def stream(self, prompt: Prompt, n: int = 1, **options: Unpack[Options]) -> Generator[Reply, None, None]:
        pieces = self._client.stream(prompt, n, **options)
        try:
            while (piece := self._wait(lambda: anext(pieces, None))) is not None:
                yield piece
        finally:
            # Not waited for, since the collector may run this on any thread, the loop's too.
            with self._lock:
                if not self._closed:
                    asyncio.run_coroutine_threadsafe(_close_when_idle(pieces), self._loop)

    def embed(self, texts: Iterable[str | Sequence[int]], dimensions: int = 0) -> list[list[float]]:
        return self._wait(lambda: self._client.embed(texts, dimensions))

    def rerank(self, query: str, documents: Iterable[str]) -> list[Ranked]:
        return self._wait(lambda: self._client.rerank(query, documents))

    def score(
        self, prompts: Iterable[Prompt], label_token_ids: Sequence[int], apply_softmax: bool = False
    ) -> list[list[float]]:
        return self._wait(lambda: self._client.score(prompts, label_token_ids, apply_softmax))

    def tokenize(self, prompt: str | Sequence[Json], add_special_tokens: bool = True) -> list[int]:
        return self._wait(lambda: self._client.tokenize(prompt, add_special_tokens))

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._wait(lambda: self._client.detokenize(token_ids, skip_special_tokens))

    @contextmanager
    def session(self, timeout_s: float = 0) -> Iterator[str]:
        session = self._client.session(timeout_s)
        session_id = self._wait(session.__aenter__)
        try:
            yield session_id
        finally:
            self._wait(lambda: session.__aexit__(None, None, None))

    def model_info(self) -> pb.ModelInfo:
        return self._wait(self._client.model_info)

    def abort(self, rid: str) -> bool:
        return self._wait(lambda: self._client.abort(rid))

    def _wait(self, call: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await call()

        with self._lock:
            if self._closed:
                raise closed_error()
            future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise closed_error() from None
        finally:
            future.cancel()  # so that Ctrl-C ends the request

    def _run_loop(self) -> None:
        # On its way out, a Runner cancels the tasks that are left and closes their generators.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()


async def _close_when_idle(pieces: AsyncGenerator[Reply, None]) -> None:
    # After Ctrl-C, the cancelled read has yet to leave the generator.
    while getattr(pieces, "ag_running", False):
        await asyncio.sleep(0)
    await pieces.aclose()


def _report_unless_spurious(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # gRPC wakes every loop in the process through one socket, and those that come second find it empty.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
