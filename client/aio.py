"""The Python client, for asyncio: plain values in and out."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Self, TypeVar, Unpack

from baton.client.client import ROUTER_WAIT_S, Client
from baton.client.merge import Merge, token_steps
from baton.client.options import Json, Options, Prompt, build_request
from baton.client.reply import Ranked, Reply
from baton.client.together import MAX_BATCH_SIZE, Together
from baton.cluster.errors import RequestError
from baton.cluster.tls import MutualTls
from baton.proto import inference_pb2 as pb

T = TypeVar("T")

DEFAULT_ADDRESS = "127.0.0.1:50051"


class AsyncBaton:
    """Use as `async with AsyncBaton(addresses) as client`. A request that loses its router goes on at another."""

    def __init__(
        self,
        addresses: str | Iterable[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: MutualTls | None = None,
        router_wait_s: float = ROUTER_WAIT_S,
    ) -> None:
        addresses = addresses.split(",") if isinstance(addresses, str) else addresses
        self._client = Client(addresses, router_wait_s, api_key=api_key, tls=tls)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._client.close()

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        request = build_request(prompt, options)
        if request.sampling_params.n > 1:
            raise RequestError("generate returns one choice; use generate_batch or stream for several.", "n")
        return (await self._whole(request, options.get("timeout_s")))[0]

    async def chat(self, messages: str | Sequence[Json], **options: Unpack[Options]) -> Reply:
        """A string is one message from the user."""
        return await self.generate(
            [{"role": "user", "content": messages}] if isinstance(messages, str) else messages, **options
        )

    async def generate_batch(self, prompts: Iterable[Prompt], n: int = 1, **options: Unpack[Options]) -> list[Reply]:
        """The first prompt's `n` choices, then the second's. Each 4096 are admitted as one, and a failure ends all."""
        requests = [build_request(prompt, options, n) for prompt in _several(prompts, "prompts")]
        if rid := options.get("rid"):
            for index, request in enumerate(requests):
                request.rid = f"{rid}_{index}"
        return await self._all(requests, options.get("timeout_s"))

    async def stream(self, prompt: Prompt, n: int = 1, **options: Unpack[Options]) -> AsyncGenerator[Reply, None]:
        """The pieces of `n` choices, interleaved. Closing the generator cancels the request."""
        request = build_request(prompt, options, n)
        accepted = request.resume.accepted
        async with aclosing(self._client.generate(request, options.get("timeout_s"))) as events:
            async for event in events:
                if event.HasField("accepted"):
                    accepted = event.accepted
                if event.token_ids or event.text or event.HasField("finish"):
                    yield Reply.of(accepted, event)

    async def embed(
        self, texts: Iterable[str | Sequence[int]], dimensions: int = 0, *, lora_path: str = ""
    ) -> list[list[float]]:
        task = pb.GenerateRequest(embed=pb.Embed(dimensions=dimensions), lora_path=lora_path)
        return await self._results(_several(texts, "texts"), task)

    async def rerank(self, query: str, documents: Iterable[str]) -> list[Ranked]:
        """Best first, by a cross-encoder's logit."""
        texts = _several(documents, "documents")
        pairs = [pb.GenerateRequest(pair=pb.TextPair(first=query, second=text)) for text in texts]
        results = await self._results(pairs, pb.GenerateRequest(classify=pb.Classify()))
        if any(len(logits) != 1 for logits in results):
            raise RequestError("rerank needs a cross-encoder with one label.")
        ranked = [Ranked(position, texts[position], logits[0]) for position, logits in enumerate(results)]
        return sorted(ranked, key=lambda each: -each.score)

    async def score(
        self,
        prompts: Iterable[Prompt],
        label_token_ids: Sequence[int],
        apply_softmax: bool = False,
        *,
        lora_path: str = "",
    ) -> list[list[float]]:
        """For each prompt, the probability that each label follows it."""
        score = pb.Score(label_token_ids=label_token_ids, apply_softmax=apply_softmax)
        return await self._results(_several(prompts, "prompts"), pb.GenerateRequest(score=score, lora_path=lora_path))

    async def tokenize(self, prompt: str | Sequence[Json], add_special_tokens: bool = True) -> list[int]:
        """Messages go through the chat template, which adds its own special tokens."""
        if isinstance(prompt, str):
            request = pb.TokenizeRequest(text=prompt, add_special_tokens=add_special_tokens)
        else:
            request = pb.TokenizeRequest(chat=build_request(prompt, {}).chat)
        return (await self._client.tokenize(request)).token_ids[:]

    async def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)
        return (await self._client.detokenize(request)).text

    @asynccontextmanager
    async def session(self, timeout_s: float = 0) -> AsyncIterator[str]:
        """Gives the id for the `session` option. It ends with the block, or when it has been idle for `timeout_s`."""
        session_id = await self._client.open_session(timeout_s=timeout_s)
        try:
            yield session_id
        finally:
            with suppress(RequestError):  # it has ended already, or will expire
                await self._client.close_session(session_id)

    async def model_info(self) -> pb.ModelInfo:
        return await self._client.get_model_info()

    async def models(self) -> list[str]:
        """The served model's name, then its adapters'."""
        return [model.id for model in (await self._client.list_models()).models]

    async def cluster(self) -> pb.GetClusterResponse:
        return await self._client.get_cluster()

    async def abort(self, rid: str) -> bool:
        """Whether there was such a request."""
        return await self._client.abort(rid) > 0

    async def _results(self, prompts: Sequence[Prompt], task: pb.GenerateRequest) -> list[list[float]]:
        requests = [build_request(prompt, {}) for prompt in prompts]
        for request in requests:
            request.MergeFrom(task)
        replies = await self._all(requests, None)
        if any(reply.finish_reason == "abort" for reply in replies):
            raise RequestError("The request was aborted.", code=pb.ERROR_CODE_UNAVAILABLE)
        return [reply.event.result[:] for reply in replies]

    async def _all(self, requests: Sequence[pb.GenerateRequest], timeout_s: float | None) -> list[Reply]:
        replies: list[Reply] = []
        size = max(1, MAX_BATCH_SIZE // (requests[0].sampling_params.n or 1)) if requests else 1
        for start in range(0, len(requests), size):
            batch = requests[start : start + size]
            together = Together(len(batch), batch[0].rid) if len(batch) > 1 else None
            try:
                async with asyncio.TaskGroup() as tasks:
                    wholes = [tasks.create_task(self._whole(request, timeout_s, together)) for request in batch]
            except* RequestError as failures:
                raise failures.exceptions[0] from None
            replies += [reply for whole in wholes for reply in whole.result()]
        return replies

    async def _whole(
        self, request: pb.GenerateRequest, timeout_s: float | None, together: Together | None = None
    ) -> list[Reply]:
        accepted = request.resume.accepted
        choices: dict[int, Merge] = {}
        steps: dict[int, list[str]] = defaultdict(list)
        async with aclosing(self._client.generate(request, timeout_s, together)) as events:
            async for event in events:
                if event.HasField("accepted"):
                    accepted = event.accepted
                if event.choice not in choices:
                    choices[event.choice] = Merge(pb.GenerateEvent(text_offset=event.text_offset))
                choices[event.choice].add(event)
                steps[event.choice] += token_steps(event)
        return [Reply.of(accepted, choices[index].event(), steps[index]) for index in sorted(choices)]


def _several(items: Iterable[T], name: str) -> list[T]:
    if isinstance(items, str):  # which would otherwise be taken letter by letter
        raise TypeError(f"{name} must be a list, not one string")
    return list(items)
