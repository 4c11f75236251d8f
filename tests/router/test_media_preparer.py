"""Fetching, workers and limits, with real worker processes and web servers on loopback."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from types import SimpleNamespace

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as WebServer

from baton.client.options import build_request
from baton.cluster.errors import RequestError, StartError
from baton.cluster.settings import Settings
from baton.proto import inference_pb2 as pb
from baton.router.media import preparer as limits
from baton.router.media.hosts import Hosts
from baton.router.media.preparer import MediaPreparer
from baton.router.media.recent import Recent
from baton.router.media.worker import Encoded
from tests.router.media_models import image_file, picture, write_processor
from tests.router.test_admission import until
from tests.router.test_intake import request
from tests.router.text_models import text_model

FILES = [image_file(picture(56, 56, seed)) for seed in range(5)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_processor("qwen2_5_vl", folder := tmp_path_factory.mktemp("media"))
    return folder


@pytest.fixture
async def media(folder):
    """`start(**flags)` makes the preparer, and `workers()` lists its processes."""
    others = set(psutil.Process().children())

    def start(**flags):
        media.preparer = MediaPreparer(Settings(model=str(folder), **flags))

    async def prepare(*images, **options):
        media.preparer.check(asked := build_request("a", {"image_data": images, **options}))
        return await media.preparer.prepare(asked)

    async def refusal(*images, **options):
        with pytest.raises(RequestError) as caught:
            await prepare(*images, **options)
        return caught.value

    def workers():
        return list(set(psutil.Process().children()) - others)

    yield (media := SimpleNamespace(start=start, prepare=prepare, refusal=refusal, workers=workers))
    media.preparer.close()
    await until(lambda: not workers())


@asynccontextmanager
async def site():
    async def answer(request):
        server.seen.append(request.raw_path)
        match request.path:
            case "/cat":
                return web.Response(body=FILES[0])
            case "/moved":
                raise web.HTTPFound(request.query.get("to", "/moved"))
            case "/silent":
                await asyncio.Future()
            case "/endless":
                await (response := web.StreamResponse()).prepare(request)
                while True:
                    await response.write(bytes(2**20))
        raise web.HTTPNotFound

    (app := web.Application()).router.add_get("/{name}", answer)
    async with WebServer(app, host="127.0.0.1") as running:
        place = f"127.0.0.1:{running.port}"
        yield (server := SimpleNamespace(place=place, url=f"http://{place}", seen=[]))


async def test_only_listed_hosts_are_asked_and_a_redirect_cannot_leave_them(media):
    async with site() as listed, site() as other:
        media.start()
        assert "not among --media-hosts" in (await media.refusal(f"{listed.url}/cat")).message and not listed.seen

        media.start(media_hosts=listed.place)
        urls = f"{listed.url}/cat", f"HTTP://{listed.place}/moved?to=/cat"
        assert await media.prepare(*urls) == await media.prepare(FILES[0], FILES[0])
        await media.prepare(f"{listed.url}/cat?sign=a%2Fb%7e&name=é 1#top")
        assert listed.seen[-1] == "/cat?sign=a%2Fb%7e&name=%C3%A9%201"
        for url, cause in {
            f"{other.url}/cat?key=secret": "not among --media-hosts",
            f"{listed.url}/moved?to={other.url}/cat?key=secret": "redirects to 127.0.0.1 on port",
            f"{listed.url}/moved?to=//{other.place}/cat": "redirects to 127.0.0.1 on port",
            f"{listed.url}/moved?to=ftp://{listed.place}/cat": "redirects to no valid",
            f"{listed.url}@{other.place}/cat": "no valid http",
            f"{other.url}\\@{listed.place}/cat": "no valid http",
            f"{listed.url}/moved": "redirects more than 5 times",
            f"{listed.url}/dog?key=secret": "answered 404",
            f"https://{listed.place}/cat": "could not be fetched",
            f"{listed.url}/endless": "limit of 32 MiB",
        }.items():
            error = await media.refusal(FILES[1], url)
            assert error.message.startswith("image 2 ") and cause in error.message and "secret" not in error.message
            assert error.code == pb.ERROR_CODE_INVALID_REQUEST
        assert not other.seen


@pytest.mark.parametrize("entry", ["*", "*.example.com", "https://example.com", "example.com/a", "example.com:99999"])
def test_a_list_of_hosts_holds_hosts_alone(entry):
    with pytest.raises(StartError, match="--media-hosts"):
        Hosts(f"example.org, {entry}")


async def test_a_silent_host_times_out_and_holds_up_no_other_request(media):
    async with site() as listed:
        media.start(media_hosts=listed.place, media_workers=1)
        waiting = asyncio.create_task(media.prepare(f"{listed.url}/silent"))
        await until(lambda: listed.seen)
        assert await media.prepare(FILES[0]) and not waiting.done()
        waiting.cancel()
        media.preparer.close()

        media.start(media_hosts=listed.place, media_timeout=0.05)
        error = await media.refusal(f"{listed.url}/silent")
        assert error.code == pb.ERROR_CODE_DEADLINE_EXCEEDED and "--media-timeout" in error.message


async def test_workers_are_capped_and_one_that_hangs_or_dies_costs_one_request(media):
    media.start(media_workers=2)
    done = await asyncio.gather(*map(media.prepare, FILES))
    assert len({each.digest for [each] in done}) == len(FILES) and len(media.workers()) == 2

    for worker in media.workers():
        os.kill(worker.pid, signal.SIGSTOP)
    assert await media.prepare(FILES[0]) == done[0]  # which is remembered, though not for another tenant
    media.preparer._timeout_s = 0.05
    assert (await media.refusal(FILES[0], cache_salt="other")).code == pb.ERROR_CODE_DEADLINE_EXCEEDED
    await until(lambda: len(media.workers()) == 1)

    media.preparer._timeout_s = 30
    dying = asyncio.create_task(media.refusal(FILES[0], cache_salt="other"))
    await until(lambda: not media.preparer._workers._idle)
    media.workers()[0].kill()
    assert (await dying).code == pb.ERROR_CODE_INTERNAL
    assert await media.prepare(FILES[0], cache_salt="other") == done[0]


async def test_what_passes_a_limit_is_refused_by_name(media, monkeypatch):
    media.start(max_media_count=0)
    assert "--max-media-count is 0" in (await media.refusal(FILES[0])).message
    media.start(max_media_count=3, max_image_pixels=4000)
    monkeypatch.setattr(limits, "MAX_TENSORS_BYTES", 20_000)
    for images, options, cause in (
        (FILES[:4], {}, "--max-media-count"),
        ([image_file(picture(64, 64))], {}, "--max-image-pixels"),
        ([image_file(picture(1, 201))], {}, "at most 200 times"),
        ([FILES[0], FILES[1][:500]], {}, "image 2 is corrupt"),
        ([b"<html>"], {}, "image 1 is not a file in one of the formats"),
        ([b""], {}, "image 1 is empty"),
        ([bytes(17 * 2**20)] * 2, {}, "image 2 takes the request's files past"),
        (FILES[:3], {}, "image 3 takes the request past"),
        ([], {"audio_data": b"RIFF"}, "audio 1 is not served: this model takes text and image"),
    ):
        error = await media.refusal(*images, **options)
        assert cause in error.message and (error.code, error.param) == (pb.ERROR_CODE_INVALID_REQUEST, "media")

    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 30_000)
    encoded = await media.prepare(FILES[0])
    media.preparer.hold("first", encoded, copies=2)
    with pytest.raises(RequestError) as caught:
        media.preparer.hold("second", encoded, copies=2)
    assert caught.value.code == pb.ERROR_CODE_OVERLOADED
    media.preparer.release("first")
    media.preparer.hold("second", encoded, copies=2)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, r"this model \(llama\) takes only text"),
        ({"session_params": {"id": "s"}}, "a session takes no images"),
        ({"chat": {"messages": [{"role": "user", "content": "a"}]}}, "messages hold their own"),
    ],
)
def test_media_is_refused_where_it_would_be_lost(fields, cause):
    with pytest.raises(RequestError, match=cause):
        text_model("llama2").intake.check(request(media=[{"kind": "MEDIA_KIND_IMAGE", "data": FILES[0]}], **fields))


def test_the_least_recently_used_file_is_forgotten_first():
    recent, encoded = Recent(max_bytes=25), Encoded(bytes(10))
    for key in "abb":
        recent.add(key, encoded)
    assert recent.get("a")
    recent.add("c", encoded)
    assert [key for key in "abc" if recent.get(key)] == ["a", "c"]
