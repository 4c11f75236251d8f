import asyncio
from contextlib import asynccontextmanager

import pytest

from baton.client.client import Client
from baton.client.link import MAX_REQUEST_BYTES
from baton.cluster.channels import MAX_MESSAGE_BYTES
from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from tests.client.scripted_router import CACHED_TOKENS, UNLIMITED, reply_text, scripted_router, until


def request(tokens=6, **fields):
    return pb.GenerateRequest(sampling_params={"max_new_tokens": tokens}, **{"text": "hi", **fields})


async def collect(events):
    return [event async for event in events]


async def read_tokens(events, count):
    seen = []
    while sum(len(event.token_ids) for event in seen) < count:
        seen.append(await anext(events))
    return seen


def assert_whole(events, tokens=6):
    assert [event.HasField("accepted") for event in events] == [True] + [False] * (len(events) - 1)
    assert [token for event in events for token in event.token_ids] == list(range(tokens))
    text = ""
    for event in events:
        assert event.text_offset == len(text)
        text += event.text
    assert text == reply_text(tokens)
    assert events[-1].finish.completion_tokens == tokens


@asynccontextmanager
async def connected(*routers, **options):
    async with Client([router.address for router in routers], **options) as client:
        await until(lambda: len(client._routers.connected()) == len(routers))
        yield client


@pytest.fixture
async def router():
    async with scripted_router() as router:
        yield router


@pytest.fixture
async def spare():
    async with scripted_router() as router:
        yield router


async def test_concurrent_requests_each_get_their_own_reply_and_rid(router):
    async with Client([router.address]) as client:
        replies = await asyncio.gather(*(collect(client.generate(request(n))) for n in range(1, 40)))
    for tokens, events in enumerate(replies, 1):
        assert_whole(events, tokens)
    assert len({events[0].accepted.rid for events in replies} - {""}) == 39


async def test_a_slow_reader_gets_one_merged_event_and_delays_nobody(router):
    async with connected(router) as client:
        slow = client.generate(request(200, return_logprob=True))
        first = await anext(slow)
        await until(lambda: router.tokens_sent == 200)
        assert_whole(await collect(client.generate(request())))
        rest = await collect(slow)
    assert len(rest) <= 1
    assert_whole([first, *rest], 200)
    assert [row.token_id for event in (first, *rest) for row in event.logprobs] == list(range(200))


@pytest.mark.parametrize("tokens_before", [0, 1, 5])
async def test_a_reply_goes_on_from_another_router_when_one_dies(router, spare, tokens_before):
    router.pause_at = tokens_before
    async with connected(router) as client:
        events = client.generate(request())
        seen = await read_tokens(events, tokens_before) or [await anext(events)]
        await router.kill()
        client.set_routers([spare.address])
        assert_whole(seen + await collect(events))
    resume = spare.last_request.resume
    assert spare.last_request.rid == resume.accepted.rid == router.last_request.rid
    assert list(resume.output_ids) == list(range(tokens_before))
    assert (resume.accepted.seed, resume.cached_tokens) == (9, CACHED_TOKENS if tokens_before else 0)


async def test_a_request_that_was_never_accepted_starts_afresh(router, spare):
    router.pause_at = -1
    async with connected(router) as client:
        reply = asyncio.create_task(collect(client.generate(request())))
        await until(lambda: router.open)
        client.set_routers([spare.address])
        await router.kill()
        assert_whole(await reply)
    assert not spare.last_request.HasField("resume")


async def test_a_router_that_returns_at_the_same_address_is_used_again(router):
    router.pause_at = 2
    async with connected(router) as client:
        events = client.generate(request())
        seen = await read_tokens(events, 2)
        await router.kill()
        async with scripted_router(router.port):
            assert_whole(seen + await collect(events))


@pytest.mark.parametrize("position", [-1, 3])
async def test_a_draining_router_hands_over_and_is_not_asked_again(router, spare, position):
    router.error, router.error_at = pb.Error(code=pb.ERROR_CODE_DRAINING), position
    async with connected(router, spare) as client:
        for n in range(30):
            assert_whole(await collect(client.generate(request(rid=str(n)))))
            if router.starts and n > 10:
                break
    assert len(router.starts) == 1


async def test_equal_rids_meet_at_one_router_and_others_spread(router, spare):
    async with connected(router, spare) as one, connected(spare, router) as other:
        for client in (one, other):
            await asyncio.gather(*(collect(client.generate(request(1, rid=str(n)))) for n in range(60)))
    here, there = ({start.request.rid for start in each.starts} for each in (router, spare))
    assert here and there and not here & there


async def test_an_unlisted_router_is_kept_only_while_its_stream_lives(router):
    async with connected(router, router_wait_s=0.6) as client:
        client.set_routers([])
        assert_whole(await collect(client.generate(request())))
        await router.kill()
        async with scripted_router(router.port):
            with pytest.raises(RequestError, match=r"No router could be reached within 0\.6 s") as failure:
                await collect(client.generate(request()))
    assert failure.value.code == pb.ERROR_CODE_UNAVAILABLE


@pytest.mark.parametrize("progress", [False, True])
async def test_only_tries_without_progress_count_towards_giving_up(router, progress):
    async with scripted_router() as second, scripted_router() as third, Client(max_tries=2) as client:
        reply = asyncio.create_task(collect(client.generate(request())))
        for n, each in enumerate((router, second), 1):
            each.error, each.error_at = pb.Error(code=pb.ERROR_CODE_DRAINING), n if progress else 0
            client.set_routers([each.address])
            await until(lambda each=each: each.starts)
        client.set_routers([third.address])
        if progress:
            assert_whole(await reply)
        else:
            with pytest.raises(RequestError, match="Gave up after 2 tries"):
                await reply


async def test_an_error_comes_after_the_tokens_before_it(router):
    router.error, router.error_at = pb.Error(code=pb.ERROR_CODE_INTERNAL, message="broke", param="x"), 3
    async with connected(router) as client:
        events = client.generate(request())
        await read_tokens(events, 3)
        with pytest.raises(RequestError, match="broke") as failure:
            await anext(events)
    assert (failure.value.code, failure.value.param, len(router.starts)) == (pb.ERROR_CODE_INTERNAL, "x", 1)


async def test_leaving_the_loop_cancels_the_request(router):
    router.pause_at = 2
    async with connected(router) as client:
        async for _ in client.generate(request()):
            assert router.open
            break
        await until(lambda: not router.open)
        router.pause_at = UNLIMITED
        assert_whole(await collect(client.generate(request())))


async def test_a_deadline_reaches_the_router_and_bounds_the_wait_for_one(router):
    async with connected(router) as client:
        await collect(client.generate(request(), timeout_s=60))
    assert 0 < router.starts[0].timeout_s <= 60
    async with Client() as client:
        with pytest.raises(RequestError) as failure:
            await collect(client.generate(request(), timeout_s=0.05))
    assert failure.value.code == pb.ERROR_CODE_DEADLINE_EXCEEDED


async def test_large_requests_never_break_the_shared_stream(router):
    large = request(text="x" * (MAX_REQUEST_BYTES - 100))
    count = MAX_MESSAGE_BYTES // MAX_REQUEST_BYTES + 1
    async with connected(router, max_tries=1) as client:
        for events in await asyncio.gather(*(collect(client.generate(large)) for _ in range(count))):
            assert_whole(events)
        with pytest.raises(RequestError, match="larger than"):
            await collect(client.generate(request(text="x" * MAX_REQUEST_BYTES)))


async def test_single_calls_pass_over_a_dead_router(router, spare):
    async with connected(router, spare) as client:
        await router.kill()
        assert (await client.get_cluster()).ready
        await spare.kill()
        with pytest.raises(RequestError) as failure:
            await client.list_models()
    assert failure.value.code == pb.ERROR_CODE_UNAVAILABLE
