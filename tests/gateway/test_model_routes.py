import asyncio
import base64
import pickle
import random

import numpy as np
import pytest
from safetensors.numpy import load, save

from baton.gateway import tensor_bodies
from baton.proto import cluster_pb2
from baton.proto import inference_pb2 as pb
from baton.proto.model_pb2 import ChangeModelRequest
from tests.client.scripted_router import until
from tests.e2e.test_any_body import damaged, field_names
from tests.gateway.served import ADMIN_KEY, CHAT, COMPLETIONS, GENERATE, RESPONSES, chunks_of, error_of

ADMIN = {"authorization": f"Bearer {ADMIN_KEY}"}
DISK, TENSOR = "/update_weights_from_disk", "/update_weights_from_tensor"
GROUP = {"master_address": "h", "master_port": 1, "rank_offset": 1, "world_size": 3}
DEFAULT = {"group_name": "weight_update_group"}
SPEC = {"name": "w", "dtype": "bfloat16", "shape": [2, 3]}
# A route, its body, and what the router gets.
CHANGES = [
    (
        "/load_lora_adapter",
        {"lora_name": "a", "lora_path": "/p", "pinned": True},
        {"load_adapter": {"name": "a", "path": "/p", "pinned": True}},
    ),
    ("/unload_lora_adapter", {"lora_name": "a"}, {"unload_adapter": {"name": "a"}}),
    (
        DISK,
        {"model_path": "/m", "weight_version": 7, "abort_all_requests": True, "load_format": "auto"},
        {"update_weights": {"model_path": "/m", "weight_version": "7", "running": "RUNNING_ABORT"}},
    ),
    (
        DISK,
        {"model_path": "/m", "token_step": 3, "is_async": True, "flush_cache": False},
        {"update_weights": {"model_path": "/m", "weight_version": "3", "running": "RUNNING_CONTINUE"}},
    ),
    (
        "/update_weights_from_distributed",
        {"names": ["w"], "dtypes": ["torch.bfloat16"], "shapes": [[2, 3]], "running_requests": "finish"},
        {"update_weights": {"broadcast": DEFAULT | {"tensors": [SPEC]}, "running": "RUNNING_FINISH"}},
    ),
    (
        TENSOR,
        {"cuda_ipc": {"gpu": "g", "tensors": [{"spec": SPEC, "memory": {"ipcHandle": "AQI=", "offset": "8"}}]}},
        {
            "update_weights": {
                "cuda_ipc": {"gpu": "g", "tensors": [{"spec": SPEC, "memory": {"ipc_handle": b"\1\2", "offset": 8}}]}
            }
        },
    ),
    ("/init_weights_update_group", GROUP, {"join_group": GROUP | DEFAULT}),
    ("/destroy_weights_update_group", {}, {"leave_group": DEFAULT}),
    ("/pause_generation", {}, {"pause_generation": {"mode": "MODE_ABORT"}}),
    ("/pause_generation", {"mode": "retract"}, {"pause_generation": {"mode": "MODE_RETRACT"}}),
    ("/continue_generation", {}, {"continue_generation": {}}),
    ("/release_memory_occupation", {"tags": None}, {"release_memory": {"kv_cache": True, "weights": True}}),
    ("/resume_memory_occupation", {"tags": ["weights"]}, {"resume_memory": {"weights": True}}),
]
FILE = save({"w": np.arange(700_000, dtype=np.float32)})


def text_of(data):
    return base64.b64encode(data).decode()


async def change(gateway, path, body=None, **options):
    return await gateway.http.post(path, json=body, headers=ADMIN, **options)


def failure_of(response, status=400):
    assert response.json()["success"] is False and response.json()["message"]
    return error_of(response, status)


async def test_each_route_needs_the_admin_key_and_sends_its_fields(gateway):
    for path, body, expected in CHANGES:
        failure_of(await gateway.http.post(path, json=body), 403)
        assert (await change(gateway, path, body)).json()["success"] is True
        assert gateway.router.changes.pop() == ChangeModelRequest(**expected) and not gateway.router.changes
    asked = {"name": "w", "truncate_size": 2}
    failure_of(await gateway.http.post("/get_weights_by_name", json=asked), 403)
    assert (await change(gateway, "/get_weights_by_name", asked)).json() == [[0, 1], [2, 3]]


async def test_what_is_not_honoured_is_refused_by_name_before_anything_changes(gateway):
    disk = {"model_path": "/m", "keep_pause": True}
    small = text_of(save({"w": np.zeros(2)}))
    for path, body, param in [
        (DISK, {}, "model_path"),
        (DISK, disk | {"load_format": "dummy"}, "load_format"),
        (DISK, disk | {"running_requests": "later"}, "running_requests"),
        (DISK, disk | {"running_requests": "finish", "abort_all_requests": True}, "abort_all_requests"),
        (DISK, disk | {"weight_version": "a", "token_step": 1}, "token_step"),
        ("/update_weights_from_distributed", {"names": ["w"], "dtypes": [], "shapes": [[1]]}, "dtypes"),
        (TENSOR, {"cuda_ipc": {"tensors": 1}}, "cuda_ipc"),
        (TENSOR, {"serialized_named_tensors": "!"}, tensor_bodies.PARAM),
        (TENSOR, {"serialized_named_tensors": [small, text_of(FILE)]}, tensor_bodies.PARAM),
        (TENSOR, {"serialized_named_tensors": [text_of(save({"v": np.zeros(2)})[:-1]), small]}, tensor_bodies.PARAM),
        ("/pause_generation", {"mode": "nap"}, "mode"),
        ("/pause_generation?mode=in_place", {}, "mode"),
        ("/release_memory_occupation", {"tags": ["cuda_graph"]}, "tags"),
    ]:
        assert failure_of(await change(gateway, path, body))["param"] == param
    pickled = pickle.dumps([("w", [1.0])])
    for sent in ({"body": {"serialized_named_tensors": [text_of(pickled)]}}, {"content": pickled}):
        assert "Send safetensors" in failure_of(await change(gateway, TENSOR, **sent))["message"]
    assert failure_of(await change(gateway, f"{TENSOR}?keep_pause=maybe", content=FILE))["param"] == "keep_pause"
    assert not gateway.router.changes


async def test_no_damaged_body_gives_a_5xx(gateway):
    rng, names = random.Random(0), sorted(field_names())
    calls = [change(gateway, path, damaged(rng, body, names)) for path, body, _ in rng.choices(CHANGES, k=200)]
    statuses = {
        response.status_code
        for start in range(0, 200, 10)
        for response in await asyncio.gather(*calls[start : start + 10])
    }
    assert statuses == {200, 400}


async def test_tensors_arrive_whole_from_a_raw_body_or_from_base64(gateway):
    async def trickle():
        for piece in (FILE[:3], FILE[3:5], FILE[5:]):
            yield piece
            await asyncio.sleep(0.005)

    reply = await change(gateway, f"{TENSOR}?weight_version=007&abort_all_requests=true", content=trickle())
    assert reply.json()["weight_version"] == "007" and gateway.router.uploaded == FILE
    assert gateway.router.changes[-1].update_weights.running == cluster_pb2.RUNNING_ABORT
    for texts in (text_of(FILE), [text_of(FILE)] * 2):
        gateway.router.uploaded = b""
        await change(gateway, TENSOR, {"serialized_named_tensors": texts})
        assert gateway.router.uploaded == FILE
    parts = [text_of(save({name: np.full(3, ord(name))}, {"format": "pt"})) for name in "ab"]
    await change(gateway, TENSOR, {"serialized_named_tensors": parts})
    assert {name: list(values) for name, values in load(gateway.router.uploaded).items()} == {
        "a": [97] * 3,
        "b": [98] * 3,
    }


@pytest.mark.parametrize("stalls", [False, True])
async def test_an_upload_that_breaks_off_is_cancelled(gateway, monkeypatch, stalls):
    monkeypatch.setattr(tensor_bodies, "BODY_TIMEOUT_S", 0.3 if stalls else 60)
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    head = f"POST {TENSOR} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {ADMIN_KEY}\r\ncontent-length: {len(FILE)}"
    writer.write(f"{head}\r\n\r\n".encode() + FILE[:-1])
    await until(lambda: gateway.router.open_changes)
    if stalls:
        assert b"400" in await reader.readline()
    writer.close()
    await until(lambda: not gateway.router.open_changes)
    assert not gateway.router.changes


@pytest.mark.parametrize(
    ("path", "body"), [(DISK, b'{"model_path": "/m"}'), (TENSOR, FILE), ("/pause_generation", b"")], ids=range(3)
)
async def test_a_caller_that_hangs_up_ends_its_call(gateway, path, body):
    gateway.router.holds_changes = True
    _, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    head = f"POST {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {ADMIN_KEY}\r\ncontent-length: {len(body)}"
    writer.write(f"{head}\r\n\r\n".encode() + body)
    await until(lambda: gateway.router.changes)
    assert gateway.router.open_changes
    writer.close()
    await until(lambda: not gateway.router.open_changes)


async def test_json_that_is_no_object_is_refused_however_it_arrives(gateway):
    async def trickle():
        yield b" " * 20
        await asyncio.sleep(0.02)
        yield b"[]"

    failure_of(await change(gateway, TENSOR, content=trickle()))


async def test_a_refusal_is_400_with_its_cause_and_ends_a_pause_that_it_began(gateway):
    await change(gateway, "/load_lora_adapter", {"lora_name": "a", "lora_path": "/p"})
    gateway.router.change_error = pb.Error(code=pb.ERROR_CODE_MODEL_NOT_FOUND, message="why", param="name")
    reply = await change(gateway, "/unload_lora_adapter", {"lora_name": "b"})
    assert failure_of(reply)["param"] == "lora_name"
    assert (reply.json()["error_message"], reply.json()["loaded_adapters"]) == ("why", {"a": "/p"})

    gateway.router.changes.clear()
    assert failure_of(await change(gateway, f"{TENSOR}?keep_pause=true", content=FILE * 8))["message"] == "why"
    gateway.router.change_error = None
    await change(gateway, DISK, {"model_path": "/m", "keep_pause": True})
    made = [each.WhichOneof("change") for each in gateway.router.changes]
    assert made == ["pause_generation", "continue_generation", "pause_generation", "update_weights"]


async def test_a_router_that_dies_in_a_change_leaves_its_outcome_unknown(gateway):
    gateway.router.holds_changes = True
    reply = asyncio.create_task(change(gateway, DISK, {"model_path": "/m"}))
    await until(lambda: gateway.router.changes)
    await gateway.router.kill()
    assert "may or may not" in failure_of(await reply, 503)["message"]


@pytest.mark.parametrize("delay_s", [0, 0.005], ids=["merged", "one by one"])
async def test_each_token_has_its_version_on_every_route(gateway, delay_s):
    gateway.router.versions, gateway.router.token_delay_s = {0: "old", 2: 'n"ew'}, delay_s
    steps, asked = ["old"] * 2 + ['n"ew'] * 3, {"return_token_steps": True}
    short = {"sampling_params": {"max_new_tokens": 5}}
    meta = (await gateway.post(GENERATE, **short)).json()["meta_info"]
    assert (meta["weight_version"], meta["token_steps"]) == (steps[-1], steps)
    for chunk in chunks_of(await gateway.post(GENERATE, **short, stream=True)):
        so_far = steps[: len(chunk["output_ids"])]
        assert (chunk["meta_info"]["weight_version"], chunk["meta_info"]["token_steps"]) == (so_far[-1], so_far)
    for path in (CHAT, COMPLETIONS):
        whole = (await gateway.post(path, max_tokens=5, **asked)).json()
        assert (whole["metadata"], whole["choices"][0]["token_steps"]) == ({"weight_version": steps[-1]}, steps)
        chunks = chunks_of(await gateway.post(path, max_tokens=5, stream=True, **asked))
        assert [step for chunk in chunks for step in chunk["choices"][0].get("token_steps", ())] == steps
    chunks = chunks_of(await gateway.post(COMPLETIONS, max_tokens=5, stream=True))
    assert [chunk["metadata"]["weight_version"] for chunk in chunks for _ in chunk["choices"][0]["token_ids"]] == steps
    whole = (await gateway.post(RESPONSES, metadata={"a": "b"}, **asked)).json()
    assert (whole["metadata"], whole["token_steps"]) == ({"a": "b", "weight_version": steps[-1]}, steps)


async def test_adapters_and_the_kind_of_logprobs_reach_the_router(gateway):
    await gateway.post(GENERATE, text=["a", "b", "c"], lora_path=["x", None, "y"], logprobs_after_temperature=True)
    sent = [(start.request.lora_path, start.request.logprobs_after_temperature) for start in gateway.router.starts]
    assert sent == [("x", True), ("", True), ("y", True)]
    await gateway.post(GENERATE, text=["a", "b"], return_logprob=[True, False], logprobs_after_temperature=True)
    assert [start.request.logprobs_after_temperature for start in gateway.router.starts[3:]] == [True, False]
    for path in (CHAT, COMPLETIONS, RESPONSES, "/v1/embeddings"):
        await gateway.post(path, lora_path=path)
        assert gateway.router.last_request.lora_path == path
    for path in (CHAT, COMPLETIONS):
        await gateway.post(path, logprobs_after_temperature=True)
        assert gateway.router.last_request.logprobs_after_temperature
