import asyncio
import inspect

import pytest

from baton.client.admin import AsyncAdmin
from baton.client.aio import AsyncBaton
from baton.client.sync import Admin
from baton.cluster.errors import RequestError
from baton.proto import inference_pb2 as pb
from tests.client.scripted_router import scripted_router, until


async def test_a_batch_goes_to_one_router_and_again_as_one_if_that_dies_before_it_accepts():
    async with scripted_router() as one, scripted_router() as two, AsyncBaton([one.address, two.address]) as client:
        await until(lambda: len(client._client._routers.connected()) == 2)
        one.pause_at = two.pause_at = -1
        replies = asyncio.create_task(client.generate_batch(["hi"] * 20))
        await until(lambda: len(one.starts) + len(two.starts) == 20)
        lost, other = (one, two) if one.starts else (two, one)
        assert not other.starts
        other.pause_at = 99
        await lost.kill()
        assert [reply.finish_reason for reply in await replies] == ["length"] * 20
        for router in (lost, other):
            assert [size for _, size in {(start.batch, start.batch_size) for start in router.starts}] == [20]


async def test_versions_stay_with_their_tokens_across_a_resume():
    async with scripted_router() as one, scripted_router() as two, AsyncBaton([one.address, two.address]) as client:
        one.pause_at = two.pause_at = 2
        reply = asyncio.create_task(client.generate("hi", lora_path="a"))
        await until(lambda: one.tokens_sent + two.tokens_sent == 2)
        await asyncio.sleep(0.05)
        lost, other = (one, two) if one.starts else (two, one)
        other.pause_at, other.versions = 99, {0: "v1", 4: "v2"}
        await lost.kill()
        reply = await reply
        assert (reply.token_steps, reply.weight_version) == (["v0", "v0", "v1", "v1", "v2"], "v2")
        assert other.last_request.lora_path == "a"


async def test_the_blocking_admin_has_every_call_and_uploads_in_pieces():
    def public(kind):
        return {name for name, _ in inspect.getmembers(kind, callable) if not name.startswith("_")}

    def broken():
        yield bytes(3 << 20)
        raise OSError("the disk failed")

    def train(address):
        with Admin(address, admin_key="k") as admin:
            with pytest.raises(OSError, match="the disk failed"):
                admin.update_weights_from_tensor(broken())
            with pytest.raises(RequestError, match="running_requests"):
                admin.update_weights_from_disk("/m", running_requests="later")
            assert admin.get_weights_by_name("w", 1) == [[0, 1]]
            return admin.update_weights_from_tensor([b"ab", bytes(2 << 20), b"c"], weight_version="v1")

    assert public(Admin) == public(AsyncAdmin)
    async with scripted_router() as router:
        assert (await asyncio.to_thread(train, router.address)).weight_version == "v1"
        assert len(router.changes) == 1 and router.uploaded == b"ab" + bytes(2 << 20) + b"c"


async def test_a_refusal_that_crosses_an_upload_is_never_taken_for_a_lost_router():
    async with scripted_router() as router, AsyncAdmin([router.address], admin_key="key") as admin:
        router.change_error = pb.Error(code=pb.ERROR_CODE_INVALID_REQUEST, message="why")
        for _ in range(200):
            with pytest.raises(RequestError, match=r"^why$"):
                await admin.update_weights_from_tensor(bytes(8 << 20))
