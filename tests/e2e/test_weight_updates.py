"""A real cluster whose weights change while it serves, against Transformers on each token's version."""

import itertools
import os
import random
import shutil
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial

import httpx
import pytest
import safetensors.torch
import torch

import baton
from baton.client.sync import Admin
from examples import reinforce
from tests.cluster.etcd_server import etcd_servers
from tests.e2e.calls import ADMIN_KEY, exact, generate, idle_nodes, post, total
from tests.e2e.rollouts import (
    Underway,
    admin,
    change,
    chat_model,
    in_background,
    kill,
    rollout,
    rollout_cluster,
    slowed,
    wait_until_replaced,
)
from tests.e2e.test_failover import busy_node, router_metric
from tests.e2e.test_tiers import cache_metrics
from tests.e2e.trainer import WAYS, Trainer
from tests.running import http

NORM = "model.norm.weight"
FAILOVERS = "baton_router_failovers_total"
# Host memory holds three times as many.
POOL_TOKENS = 400
CALLERS = 4
# Few, so that every cache holds pages that other weights made.
PREFIXES = [random.Random(seed).choices(range(256), k=48) for seed in range(3)]
LONG = [rollout(prefix, 80, seed) for seed, prefix in enumerate(PREFIXES)]
SHORT = rollout(PREFIXES[0], 4)
crawling = partial(Underway, seconds=0.08)


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with etcd_servers(tmp_path_factory.mktemp("etcd")) as [etcd]:
        yield etcd


@pytest.fixture(scope="module")
def trainer(etcd, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    flags = ["--decode=2", "--routers=2", "--chunked-prefill-size=64", f"--kv-tokens={POOL_TOKENS}"]
    flags += [f"--kv-host-tokens={3 * POOL_TOKENS}", "--kv-prefetch=always"]
    flags += [f"--kv-store={folder / 'store'}", "--kv-store-size=1 GiB"]
    model = chat_model(tmp_path_factory.mktemp("model"))
    with rollout_cluster(model, folder, *flags, env={"BATON_ETCD": etcd.url}) as cluster:
        yield (trainer := Trainer(cluster, folder))
        trainer.leave()


@pytest.fixture
def cluster(trainer):
    """Whatever a test does, it leaves every node idle and on one whole version."""
    yield trainer.cluster
    assert_serves(trainer)
    trainer.cluster.wait_until(
        lambda: {node["weight_version"] for node in trainer.cluster.nodes()} == {trainer.serving}
    )
    idle_nodes(trainer.cluster)


def versions_in(reply):
    return list(dict.fromkeys(reply["meta_info"]["token_steps"]))


def assert_serves(trainer):
    reply = generate(trainer.cluster, SHORT)
    assert versions_in(reply) == [trainer.serving]
    trainer.check((SHORT, reply))


def call_at_random(trainer, seed):
    """Returns the request and its reply."""
    rng = random.Random(seed)
    prompt = rng.choice(PREFIXES) + rng.choices(range(256), k=rng.randrange(40))
    payload, taken = rollout(prompt, rng.choice([1, 2, 8, 16]), seed), trainer.serving
    reply = generate(trainer.cluster, slowed(payload, trainer.folder, seconds=0.01))
    assert len(reply["output_ids"]) == payload["sampling_params"]["max_new_tokens"]
    order = list(trainer.versions)
    assert order.index(versions_in(reply)[0]) >= order.index(taken), "an update had returned before it"
    return payload, reply


@pytest.mark.parametrize("seed", range(int(os.environ.get("UPDATE_SEEDS", "1"))))
def test_fifty_updates_under_load_and_kills_fail_no_request_and_mislabel_no_token(trainer, cluster, seed):
    rng, view, failovers = random.Random(seed), cluster.cluster(), router_metric(cluster, FAILOVERS)
    kinds = itertools.cycle(rng.sample(list(itertools.product(WAYS, ("finish", "continue"))), 6))
    calls = []
    with ThreadPoolExecutor(CALLERS) as callers:
        for role, updates in zip(rng.sample(["prefill", "decode", None], 3), (17, 17, 16), strict=True):
            victim, doomed = rng.choice(cluster.nodes(role)), rng.randrange(6)
            for index, (way, running) in enumerate(itertools.islice(kinds, updates)):
                # Some calls have ended as the update begins, some are running, and some are yet to be sent.
                calls += [callers.submit(call_at_random, trainer, rng.getrandbits(32)) for _ in range(CALLERS + 1)]
                wait(calls[-CALLERS - 1 :], return_when=FIRST_COMPLETED)
                if index == doomed:
                    threading.Timer(rng.uniform(0, 0.1), kill, [victim]).start()
                trainer.update(way, running_requests=running)
            wait_until_replaced(cluster, view, victim)
    exchanges = [call.result() for call in calls]
    trainer.check(*exchanges)
    spans = [versions_in(reply) for _, reply in exchanges]
    versions, crossing = {version for span in spans for version in span}, sum(len(span) > 1 for span in spans)
    tokens = sum(len(reply["output_ids"]) for _, reply in exchanges)
    failovers = router_metric(cluster, FAILOVERS) - failovers
    print(f"{len(exchanges)} requests, {tokens} tokens, {len(versions)} versions, {crossing=}, {failovers=}")
    assert len(versions) >= 30 and crossing and total(cluster, "decode", "kv_tokens_received")
    assert any(reply["meta_info"]["cached_tokens"] for _, reply in exchanges)


def test_running_requests_finish_on_the_old_weights_even_if_their_node_dies(trainer, cluster, tmp_path):
    old, view, underway = trainer.serving, cluster.cluster(), crawling(cluster, LONG, tmp_path).advance()
    updating = in_background(trainer.update, "disk")
    cluster.wait_until(lambda: cluster.cluster()["weight_version"] != old)
    underway.advance()
    late = in_background(generate, cluster, SHORT)
    kill(victim := busy_node(cluster, "decode"))
    underway.advance()
    assert not updating.done() and not late.done()
    replies = underway.finish()
    assert [versions_in(reply) for reply in [*replies, late.result()]] == [[old]] * 3 + [[updating.result()]]
    trainer.check(*zip(LONG, replies, strict=True), (SHORT, late.result()))
    wait_until_replaced(cluster, view, victim)
    assert f"got weight version {trainer.serving!r} from {trainer.folder / 'checkpoint'}" in cluster.log()


def test_a_batch_is_refused_whole_or_runs_on_one_version_though_it_outgrows_the_pools(trainer, cluster, tmp_path):
    prompts = [random.Random(seed).choices(range(256), k=POOL_TOKENS // 2) for seed in range(6)]
    (slow := tmp_path / "slow").touch()
    old, batch = trainer.serving, slowed(rollout([], 8) | {"input_ids": prompts}, slow, seconds=0.5)
    computed = total(cluster, "prefill", "prompt_tokens_computed")
    refusal = post(cluster, "/generate", batch | {"input_ids": [*prompts, [10**6]]})
    assert refusal.status_code == 400 and "Item 6" in refusal.text, refusal.text
    assert total(cluster, "prefill", "prompt_tokens_computed") == computed

    replies = in_background(generate, cluster, batch)
    busy_node(cluster, "decode")
    updating = in_background(trainer.update)
    cluster.wait_until(lambda: cluster.cluster()["weight_version"] != old)
    slow.unlink()
    assert [versions_in(reply) for reply in replies.result()] == [[old]] * 6
    trainer.check(*(({"input_ids": prompt}, reply) for prompt, reply in zip(prompts, replies.result(), strict=True)))
    updating.result()


@pytest.mark.parametrize(("tier", "evictions"), [("device", 0), ("host", 1), ("store", 4)])
def test_no_tier_serves_a_page_from_older_weights_of_the_same_name(trainer, cluster, tier, evictions):
    rng = random.Random(tier)
    payload = rollout(rng.choices(range(256), k=100), 4)

    def evict():
        for _ in range(evictions):
            generate(cluster, rollout(rng.choices(range(256), k=POOL_TOKENS - 8), 2))

    # First without an update, which shows that the pages are there to be hit.
    generate(cluster, payload)
    evict()
    hits = cache_metrics(cluster)["hit_tokens_total", tier]
    assert generate(cluster, payload)["meta_info"]["cached_tokens"] == 96
    cluster.wait_until(lambda: cache_metrics(cluster)["hit_tokens_total", tier] > hits, 10)
    evict()
    trainer.update(weight_version=trainer.serving)
    trainer.check((payload, reply := generate(cluster, payload)))
    assert reply["meta_info"]["cached_tokens"] == 0


def test_running_requests_continue_from_their_history(trainer, cluster, tmp_path):
    versions, underway = [trainer.serving], crawling(cluster, LONG, tmp_path).advance()
    for way in ("disk", "upload"):
        versions.append(trainer.update(way, running_requests="continue"))
        underway.advance()
    replies = underway.finish()
    assert [versions_in(reply) for reply in replies] == [versions] * 3
    trainer.check(*zip(LONG, replies, strict=True))
    # The check is sharp enough to see labels that are late by one token.
    steps = replies[0]["meta_info"]["token_steps"]
    steps[:] = steps[0], *steps[:-1]
    with pytest.raises(AssertionError, match="not close"):
        trainer.check((LONG[0], replies[0]))


@pytest.mark.parametrize("by", ["update", "pause"])
def test_running_requests_are_aborted_if_asked(trainer, cluster, tmp_path, by):
    old, underway = trainer.serving, crawling(cluster, LONG, tmp_path).advance()
    if by == "update":
        trainer.update(abort_all_requests=True)
    else:
        change(cluster, "/pause_generation")
        change(cluster, "/continue_generation")
    replies = underway.finish()
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in replies] == ["abort"] * 3
    assert [versions_in(reply) for reply in replies] == [[old]] * 3
    trainer.check(*zip(LONG, replies, strict=True))


@pytest.mark.parametrize(
    ("stop", "fields", "go_on"),
    [
        ("/pause_generation", {"mode": "in_place"}, "/continue_generation"),
        ("/pause_generation", {"mode": "retract"}, "/continue_generation"),
        ("/release_memory_occupation", {}, "/resume_memory_occupation"),
    ],
)
def test_requests_are_held_through_a_stop_and_through_an_update_in_one(trainer, cluster, tmp_path, stop, fields, go_on):
    old, underway = trainer.serving, crawling(cluster, LONG, tmp_path).advance()
    for updates in (False, True):
        change(cluster, stop, **fields)
        late = in_background(generate, cluster, SHORT)
        cluster.wait_until(lambda: {node["state"] for node in cluster.nodes()} == {"paused"})
        assert http.get(f"{cluster.url}/ready").status_code == 503
        time.sleep(0.2)  # tokens that were on their way
        lengths = underway.lengths()
        if updates:
            trainer.update()
        time.sleep(0.3)
        assert underway.lengths() == lengths and not late.done()
        change(cluster, go_on)
        assert versions_in(late.result()) == [trainer.serving]
        underway.advance()
    replies = underway.finish()
    assert [versions_in(reply) for reply in replies] == [[old, trainer.serving]] * 3
    trainer.check(*zip(LONG, replies, strict=True), (SHORT, late.result()))


def test_a_group_of_every_node_carries_updates_until_it_is_destroyed(trainer, cluster):
    trainer.leave()
    trainer.join(nodes=3)
    trainer.update("broadcast")
    assert len(change(cluster, "/destroy_weights_update_group", group_name="weight_update_group")["nodes"]) == 3
    trainer.leave()
    refusal = trainer.announce(trainer.tensors()).result()
    assert refusal.status_code == 400 and "/init_weights_update_group" in refusal.text, refusal.text


def test_a_bad_update_gets_400_and_changes_nothing(trainer, cluster, tmp_path):
    answer, underway = exact(generate(cluster, SHORT)), crawling(cluster, LONG[:1], tmp_path).advance()
    good, options = trainer.tensors(), {"abort_all_requests": True}

    def assert_refused(response, cause):
        assert response.status_code == 400 and cause in response.json()["message"], response.text
        reply = generate(cluster, SHORT | {"cache_salt": response.text[:200]})
        assert exact(reply) == answer and versions_in(reply) == [trainer.serving]

    for send in (trainer.send_by_disk, trainer.send_by_upload, trainer.send_by_broadcast):
        assert_refused(send(good | {"model.nonsense.weight": torch.ones(3)}, **options), "model.nonsense.weight")
        assert_refused(send(good | {NORM: torch.ones(63)}, **options), NORM)
    assert_refused(trainer.send_by_disk({NORM: good[NORM]}, **options), ".weight")

    cut = safetensors.torch.save(good)[:-100]
    (folder := trainer.save(good)).joinpath("model.safetensors").write_bytes(cut)
    assert_refused(admin(cluster, "/update_weights_from_disk", {"model_path": str(folder)}), "model.safetensors")
    assert_refused(admin(cluster, "/update_weights_from_disk", {"model_path": str(folder / "no")}), str(folder / "no"))
    assert_refused(admin(cluster, "/update_weights_from_tensor", content=cut), "truncated")

    def dying_upload():
        yield cut
        raise httpx.WriteError("the trainer has died")

    with pytest.raises(httpx.WriteError):
        admin(cluster, "/update_weights_from_tensor", content=dying_upload())
    call = trainer.announce(good, **options)
    trainer.group.broadcast(dict(itertools.islice(good.items(), 3)))
    trainer.leave()
    assert_refused(call.result(), "trainer")

    [reply] = underway.finish()
    assert reply["meta_info"]["finish_reason"]["type"] == "length"
    trainer.update()


def test_weights_are_read_back_by_name_with_the_admin_key(trainer, cluster):
    tensors = trainer.versions[trainer.update("disk")]
    for name in (NORM, "model.layers.1.self_attn.k_proj.weight", "model.layers.0.mlp.up_proj.weight"):
        assert change(cluster, "/get_weights_by_name", name=name, truncate_size=5) == tensors[name][:5].tolist()
    assert post(cluster, "/get_weights_by_name", {"name": NORM}).status_code in (401, 403)
    assert post(cluster, "/update_weights_from_disk", {"model_path": cluster.model}).status_code in (401, 403)


def test_the_nodes_restore_the_version_after_etcd_and_every_router_are_lost(trainer, cluster, etcd):
    trainer.update("disk")
    trainer.update()
    shutil.rmtree(trainer.folder / "checkpoint")
    view, [prefill] = cluster.cluster(), cluster.nodes("prefill")
    etcd.kill()
    kill(*view["routers"], prefill)
    etcd.start(empty=True)
    wait_until_replaced(cluster, view, *view["routers"], prefill)
    assert cluster.cluster()["weight_version"] == trainer.serving
    # The new prefill node had the weights from a peer.
    payload, received = SHORT | {"cache_salt": "restored"}, total(cluster, "decode", "kv_tokens_received")
    trainer.check((payload, generate(cluster, payload)))
    cluster.wait_until(lambda: total(cluster, "decode", "kv_tokens_received") > received, 10)
    assert_serves(trainer)
    trainer.update()


def test_the_example_raises_a_reward(trainer, cluster):
    def share_of_even_tokens(reply, answer):
        return sum(token % 2 == 0 for token in reply.token_ids) / len(reply.token_ids)

    policy = trainer.model
    policy.load_state_dict(trainer.versions[first := trainer.serving])
    addresses = cluster.grpc_address
    with baton.Baton(addresses) as client, Admin(addresses, admin_key=ADMIN_KEY) as changes:
        versions, rewards = zip(*reinforce.train(policy, client, changes, share_of_even_tokens, 0.01, 8), strict=True)
    trainer.serving = "step-8"
    trainer.versions["step-8"] = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
    assert versions == (first, *(f"step-{step}" for step in range(1, 8)))
    assert rewards[-1] > rewards[0] + 0.1, rewards
