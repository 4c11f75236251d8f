"""The Python clients, for code that blocks. Each runs the asynchronous one on a thread of its own."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Concatenate, ParamSpec, Self, TypeVar, Unpack

from baton.client.admin import AsyncAdmin
from baton.client.aio import DEFAULT_ADDRESS, AsyncBaton
from baton.client.blocking import LoopThread
from baton.client.client import ROUTER_WAIT_S
from baton.client.options import Json, Options, Prompt
from baton.client.reply import Ranked, Reply
from baton.cluster.tls import MutualTls
from baton.proto import inference_pb2 as pb

T = TypeVar("T")
P = ParamSpec("P")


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

        self._loop = LoopThread()
        self._wait = self._loop.wait
        self._client = self._wait(connect)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Requests that are still open fail."""
        self._loop.close(self._client.close)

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
            self._loop.start(lambda: _close_when_idle(pieces))

    def embed(
        self, texts: Iterable[str | Sequence[int]], dimensions: int = 0, *, lora_path: str = ""
    ) -> list[list[float]]:
        return self._wait(lambda: self._client.embed(texts, dimensions, lora_path=lora_path))

    def rerank(self, query: str, documents: Iterable[str]) -> list[Ranked]:
        return self._wait(lambda: self._client.rerank(query, documents))

    def score(
        self,
        prompts: Iterable[Prompt],
        label_token_ids: Sequence[int],
        apply_softmax: bool = False,
        *,
        lora_path: str = "",
    ) -> list[list[float]]:
        return self._wait(lambda: self._client.score(prompts, label_token_ids, apply_softmax, lora_path=lora_path))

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

    def models(self) -> list[str]:
        return self._wait(self._client.models)

    def cluster(self) -> pb.GetClusterResponse:
        return self._wait(self._client.cluster)

    def abort(self, rid: str) -> bool:
        return self._wait(lambda: self._client.abort(rid))


def _blocking(method: Callable[Concatenate[AsyncAdmin, P], Awaitable[T]]) -> Callable[Concatenate["Admin", P], T]:
    @wraps(method)
    def call(self: "Admin", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._loop.wait(lambda: method(self._admin, *args, **kwargs))

    return call


class Admin:
    """Use as `with Admin(addresses, admin_key=KEY) as admin`. Its methods are `AsyncAdmin`'s."""

    def __init__(
        self, addresses: str | Iterable[str] = DEFAULT_ADDRESS, *, admin_key: str, tls: MutualTls | None = None
    ) -> None:
        async def connect() -> AsyncAdmin:
            return AsyncAdmin(addresses, admin_key=admin_key, tls=tls)

        self._loop = LoopThread()
        self._admin = self._loop.wait(connect)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._loop.close(self._admin.close)

    set_role = _blocking(AsyncAdmin.set_role)
    start_profile = _blocking(AsyncAdmin.start_profile)
    stop_profile = _blocking(AsyncAdmin.stop_profile)
    get_internal_state = _blocking(AsyncAdmin.get_internal_state)
    set_internal_state = _blocking(AsyncAdmin.set_internal_state)
    slow_down = _blocking(AsyncAdmin.slow_down)
    configure_logging = _blocking(AsyncAdmin.configure_logging)
    measure_bandwidth = _blocking(AsyncAdmin.measure_bandwidth)
    start_expert_distribution_record = _blocking(AsyncAdmin.start_expert_distribution_record)
    stop_expert_distribution_record = _blocking(AsyncAdmin.stop_expert_distribution_record)
    dump_expert_distribution_record = _blocking(AsyncAdmin.dump_expert_distribution_record)
    load_lora_adapter = _blocking(AsyncAdmin.load_lora_adapter)
    unload_lora_adapter = _blocking(AsyncAdmin.unload_lora_adapter)
    update_weights_from_disk = _blocking(AsyncAdmin.update_weights_from_disk)
    update_weights_from_tensor = _blocking(AsyncAdmin.update_weights_from_tensor)
    init_weights_update_group = _blocking(AsyncAdmin.init_weights_update_group)
    update_weights_from_distributed = _blocking(AsyncAdmin.update_weights_from_distributed)
    destroy_weights_update_group = _blocking(AsyncAdmin.destroy_weights_update_group)
    get_weights_by_name = _blocking(AsyncAdmin.get_weights_by_name)
    pause_generation = _blocking(AsyncAdmin.pause_generation)
    continue_generation = _blocking(AsyncAdmin.continue_generation)
    release_memory_occupation = _blocking(AsyncAdmin.release_memory_occupation)
    resume_memory_occupation = _blocking(AsyncAdmin.resume_memory_occupation)


async def _close_when_idle(pieces: AsyncGenerator[Reply, None]) -> None:
    # After Ctrl-C, the cancelled read has yet to leave the generator.
    while getattr(pieces, "ag_running", False):
        await asyncio.sleep(0)
    await pieces.aclose()
