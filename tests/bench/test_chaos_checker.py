"""A chaos run proves something only if it notices what is wrong, so here a server is wrong in each way."""

import asyncio
import json
import math
import random

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from baton.bench.chaos import cluster
from baton.bench.chaos.answers import Answer
from baton.bench.chaos.faults import KINDS, plan_faults
from baton.bench.chaos.run import ChaosReport
from baton.bench.chaos.traffic import Traffic
from baton.bench.chaos.workload import stop_strings

RECORDED = Answer([5, 6], "ab", [(-0.5, {}), (0.0, {})], "stop")


def chunk(token, text, logprob, finish_reason=None):
    logprobs = {"token_logprobs": [logprob], "top_logprobs": [{}]}
    return {"choices": [{"token_ids": [token], "text": text, "logprobs": logprobs, "finish_reason": finish_reason}]}


FIRST, LAST = chunk(5, "a", -0.5), chunk(6, "b", 0.0, "stop")


async def send_one(*chunks, status=200, headers=None, may_refuse=False, delay_s=0):
    async def completions(request):
        response = web.StreamResponse(status=status, headers=headers)
        await response.prepare(request)
        for each in chunks:
            await asyncio.sleep(delay_s)
            await response.write(f"data: {json.dumps(each)}\n\n".encode())
        return response

    app = web.Application()
    app.router.add_post("/v1/completions", completions)
    async with Server(app) as server, aiohttp.ClientSession() as session:
        traffic = Traffic(session, f"http://{server.host}:{server.port}", [({"stream": True}, RECORDED)], may_refuse)
        await traffic.send_one()
    return traffic


async def test_the_recorded_answer_passes_and_its_pause_is_seen():
    traffic = await send_one(FIRST, LAST, delay_s=0.1)
    assert traffic.tally.answered == 1 and ChaosReport(traffic.tally).passed
    assert traffic.take_longest_pause_s() >= 0.09


@pytest.mark.parametrize(
    ("chunks", "fields"),
    [
        ([chunk(4, "a", -0.5), LAST], "tokens"),
        ([chunk(5, "", -0.5), LAST], "text"),
        ([chunk(5, "a", math.nextafter(-0.5, 0)), LAST], "logprobs"),
        ([FIRST, chunk(6, "b", -0.0, "stop")], "logprobs"),
        ([FIRST, chunk(6, "b", 0.0, "length")], "finish_reason"),
        ([FIRST, FIRST, LAST], "tokens, text, logprobs"),
        ([LAST], "tokens, text, logprobs"),
    ],
)
async def test_a_changed_answer_is_reported(chunks, fields):
    tally = (await send_one(*chunks)).tally
    assert tally.changed == 1 and tally.examples == [f"request 0 changed in {fields}"]
    assert not ChaosReport(tally).passed


@pytest.mark.parametrize("chunks", [[FIRST], [FIRST, {"error": {"message": "no node"}}]])
async def test_a_stream_that_breaks_off_is_a_failure(chunks):
    tally = (await send_one(*chunks)).tally
    assert tally.failed == 1 and not ChaosReport(tally).passed


@pytest.mark.parametrize(
    ("headers", "may_refuse", "failed"),
    [({"Retry-After": "1"}, True, 0), ({"Retry-After": "1"}, False, 1), ({}, True, 1)],
)
async def test_a_503_passes_only_under_overload_and_with_retry_after(headers, may_refuse, failed):
    tally = (await send_one(status=503, headers=headers, may_refuse=may_refuse)).tally
    assert (tally.failed, tally.refused) == (failed, 1 - failed)


async def test_leaked_pages_stay_counted_after_their_node_is_replaced(monkeypatch):
    monkeypatch.setattr(cluster, "RELEASE_TIMEOUT_S", 0)
    views = [("old", 3), ("new", 0)]

    async def get(path):
        node_id, in_use = views.pop(0)
        return {"nodes": [{"id": node_id, "kv_pages": {"in_use": in_use}}]}

    leaky = cluster.Cluster([], None, None, None, None)
    leaky.get = get
    assert [await leaky.count_leaks(), await leaky.count_leaks()] == [3, 3]
    assert not ChaosReport(leaked_pages=3).passed


def test_a_plan_follows_its_seed_and_gives_each_role_every_kind_that_fits_it():
    parts = {"prefill": 2, "decode": 3, "router": 2}
    plan = plan_faults(1, 200, KINDS, parts)
    assert plan == plan_faults(1, 200, KINDS, parts) != plan_faults(2, 200, KINDS, parts)
    every_pair = {(kind, role) for kind in KINDS for role in parts}
    assert {(fault.kind, fault.role) for fault in plan} == every_pair - {("cut-kv", "router")}
    assert {fault.role for fault in plan_faults(1, 6, ["kill-rank"], parts)} == {"prefill", "decode"}


def test_one_stop_string_ends_the_reply_and_the_other_only_begins_to_match():
    text = "".join(random.Random(0).choices("abcdefgh", k=64))
    ending, decoy = stop_strings(random.Random(1), text)
    assert ending in text[32:] and decoy[:-1] in text and decoy not in text
