import random
from array import array

import pytest

from baton.cluster.page_keys import extend_keys, short_key
from baton.engine.core import cache_log
from baton.proto.node_pb2 import CacheEvents, Job
from baton.router import page_index
from baton.router.page_index import PageIndex
from baton.router.promises import MAX_NODES, Promises
from baton.router.prompt_keys import PromptKeys


def branching_prompts(rng, count, pages):
    prompts = [[]]
    for _ in range(count):
        trunk = rng.choice(prompts)[: rng.randrange(pages)]
        prompts.append(trunk + [rng.getrandbits(64) for _ in range(pages - len(trunk))])
    return prompts[1:]


class Node:
    """Holds pages, and says so in events that may be lost or come twice."""

    def __init__(self, index, name):
        self.index, self.id, self.places, self.number = index, name, {}, 0
        index.add(name)
        self.tell_all()

    def tell_all(self):
        self.tell(self.places, reset=True)

    def tell(self, keys, reset=False, copies=1):
        self.number += 1
        events = CacheEvents(number=self.number, reset=reset)
        for key in keys:
            getattr(events, self.places.get(key, "gone")).append(key)
        if not all(self.index.apply(self.id, events) for _ in range(copies)):
            self.tell_all()

    def change(self, rng, prompt, copies):
        place, cut = rng.choice(["on_device", "on_device", "on_host", "gone"]), rng.randrange(len(prompt))
        keys = prompt[: cut + 1] if place == "on_device" else prompt[cut:]
        for key in keys:
            if place == "gone":
                self.places.pop(key, None)
            elif place == "on_device" or key in self.places:
                self.places[key] = place
        self.tell(keys, copies=copies)

    def pages(self, prompt, stride):
        kept = [(pages, self.places.get(key)) for pages, key in enumerate(prompt, 1) if key % stride == 0]

        def longest(*places):
            found = 0
            for pages, place in kept:
                if place not in places:
                    break
                found = pages
            return found

        return longest("on_device"), longest("on_device", "on_host")


@pytest.mark.parametrize("max_keys", [10_000, 60])
@pytest.mark.parametrize("seed", range(6))
def test_the_index_agrees_with_its_nodes_through_gaps_repeats_and_losses(seed, max_keys, monkeypatch):
    monkeypatch.setattr(page_index, "SWEEP_KEYS", 20)
    rng, index = random.Random(seed), PageIndex(max_keys)
    prompts, nodes = branching_prompts(rng, 20, 30), [Node(index, f"first-{each}") for each in range(5)]
    matches = 0
    for turn in range(250):
        node = rng.choice(nodes)
        if rng.random() < 0.04:
            index.remove(node.id)
            nodes[nodes.index(node)] = Node(index, f"later-{turn}")
        else:
            if rng.random() < 0.1:
                node.change(rng, rng.choice(prompts), copies=0)
            node.change(rng, rng.choice(prompts), copies=rng.choice([1, 1, 2]))
        if rng.random() < 0.3 and index.tidy():
            for each in nodes:
                each.tell_all()
            while index.is_sweeping:
                index.tidy()
            index.tidy()
        prompt = rng.choice(prompts)
        match, truth = index.match(prompt), {each.id: each.pages(prompt, index.stride) for each in nodes}
        assert {name: match.pages(name) for name in truth} == truth and len(index) <= max_keys
        held = sorted((pages for _, pages in truth.values() if pages), reverse=True)
        assert [truth[name][1] for name in match.holders(turn)] == held
        matches += len(held)
    assert matches > 100 and (index.stride > 1) == (max_keys == 60)


def test_a_lost_node_is_swept_in_small_steps_and_the_index_then_grows_fine_again(monkeypatch):
    monkeypatch.setattr(page_index, "SWEEP_KEYS", 50)
    index, [many], [few] = (
        PageIndex(2000),
        *(branching_prompts(random.Random(pages), 1, pages) for pages in (7000, 100)),
    )
    large, small = Node(index, "large"), Node(index, "small")
    for node, keys in ((large, many), (small, few)):
        node.places = dict.fromkeys(keys, "on_device")
        node.tell_all()
    assert index.stride == 4 and 6950 < index.match(many).pages("large")[0] <= 7000
    index.remove("large")
    assert not list(index.match(many).holders())
    for _ in range(200):
        before = len(index)
        if index.tidy():
            small.tell_all()
        assert before - len(index) < 100
    assert (index.stride, len(index), index.match(few).pages("small")) == (1, 100, (100, 100))


@pytest.mark.parametrize("seed", range(3))
def test_promises_are_within_an_eighth_of_the_shared_prefix_and_leave_nothing(seed):
    rng, promises = random.Random(seed), Promises()
    *placed, prompt = branching_prompts(rng, MAX_NODES + 1, 300)
    for node, keys in enumerate(placed):
        promises.make(node, node, keys)
        promises.end(node, is_kept=True)
    promises.tick()
    for asked in (prompt, placed[0], placed[-1][:37]):
        found = promises.match(asked)
        for node, keys in enumerate(placed):
            shared = len(set(keys) & set(asked))
            assert shared * 7 / 8 <= found.get(node, 0) <= shared
    promises.tick()
    assert not len(promises)


def test_a_growing_job_has_the_keys_that_nodes_announce():
    rng, job, full = random.Random(0), Job(cache_namespace="tenant"), []
    keys = PromptKeys(job)
    for _ in range(20):
        job.tokens.extend(rng.choices(range(2**31), k=rng.randint(1, 9)))
        extend_keys(full, array("i", job.tokens), "tenant", 4, (len(job.tokens) - 1) // 4)
        assert list(keys.reusable(4)) == list(map(short_key, full))


def test_a_long_prompt_is_matched_exactly_from_few_of_its_keys():
    class Counted(list):
        reads = 0

        def __getitem__(self, place):
            self.reads += 1
            return super().__getitem__(place)

    index, [keys] = PageIndex(), branching_prompts(random.Random(0), 1, 10_000)
    held = {"a": (1, 100), "b": (101, 4321), "c": (9999, 10_000), "d": (0, 4322)}
    for name, (on_device, anywhere) in held.items():
        index.add(name)
        index.apply(name, CacheEvents(number=1, on_device=keys[:on_device], on_host=keys[on_device:anywhere]))
    match = index.match(prompt := Counted(keys))
    assert {name: match.pages(name) for name in held} == held and prompt.reads < 1000


def test_a_whole_list_comes_in_pieces_and_is_right_although_the_cache_changes_meanwhile(monkeypatch):
    monkeypatch.setattr(cache_log, "PIECE_KEYS", 10)
    rng, log, index = random.Random(0), cache_log.CacheLog(), PageIndex()
    keys = [rng.randbytes(32) for _ in range(100)]
    device, log.host_keys = set(keys[:30]), set(keys[20:80])
    index.add("node")
    index.apply("node", CacheEvents(number=1, on_device=[7]))
    log.subscribe("router")
    while (news := list(log.take(device))) and log.has_pieces_left:
        [(_, events)] = news
        assert len(events.on_device) + len(events.on_host) <= 13 and index.apply("node", events)
        for key in rng.sample(keys, 3):
            rng.choice([device, log.host_keys]).symmetric_difference_update([key])
            log.touch(key)
    assert index.apply("node", news[0][1]) and index.match([7]).pages("node") == (0, 0)
    for key in keys:
        assert index.match([short_key(key)]).pages("node") == (key in device, key in device | log.host_keys)
