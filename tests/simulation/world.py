"""One seeded run of a small cluster under faults. `python -m tests.simulation.world FIRST COUNT` runs many."""

import heapq
import itertools
import logging
import random
import sys
from collections import Counter
from functools import partial
from multiprocessing import Pool

from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_READY
from baton.proto.node_pb2 import Job, Sampling
from tests.simulation.clients import Client
from tests.simulation.model import VOCAB_SIZE
from tests.simulation.parts import CONTEXT_LENGTH, Node, Router

MAX_EVENTS = 200_000


class World:
    node_type, router_type = Node, Router

    def __init__(self, seed, calm=False):
        """A `calm` one has no faults, roomy pools, a prefill node, and only the clients that it is given."""
        self.calm = calm
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.page_size = rng.choice([1, 4, 4, 8])
        self.layers = rng.choice([1, 2, 3])
        self.fallback = not calm and rng.random() < 0.5
        self.tally = Counter()
        # The nodes that have a store share this one.
        self.store = {}
        self.nodes, self.routers, self.connections = {}, [], []
        self._events, self._order = [], itertools.count()
        self._mishaps_left = 0 if calm else rng.choice([0, 3, 10])

        for _ in range(rng.randint(1, 2)):
            self._add_router()
        for role in [ROLE_PREFILL] * rng.randint(not self.fallback, 2) + [ROLE_DECODE] * rng.randint(1, 2):
            self._add_node(role)
        self.clients = []
        if not calm:
            self._plan_clients_and_faults()

    def _plan_clients_and_faults(self):
        rng = self.rng
        prefixes = [rng.choices(range(VOCAB_SIZE), k=24) for _ in range(2)]
        for _ in range(rng.randint(2, 7)):
            n, stop_token = rng.choice([1, 1, 1, 1, 2, 4]), rng.choice([None, None, 1])
            self.clients.append(client := self._new_client(self._random_job(prefixes), n, stop_token))
            start_s = rng.uniform(0, 0.3)
            self.later(start_s, client.start)
            if rng.random() < 0.15:
                self.later(start_s + rng.uniform(0, 0.3), client.abort)
        # Too few for a request to be blamed for them.
        for _ in range(rng.randint(0, 3)):
            self.later(rng.uniform(0, 0.6), rng.choice(self._faults()))
        for _ in range(rng.randint(0, 3)):
            self.later(rng.uniform(0, 0.6), self._switch_role)

    def _new_client(self, job, n, stop_token):
        return Client(self, job, n, stop_token)

    def later(self, delay_s, action):
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), action))

    def delay_s(self):
        return self.rng.uniform(0, 0.5 if self.rng.random() < 0.03 else 0.01)

    def notice_s(self):
        return self.rng.uniform(0, self.rng.choice([0.01, 3.0]))

    def misbehaves(self, chance):
        """Whether a message is dropped or sent twice."""
        happens = self._mishaps_left > 0 and self.rng.random() < chance
        self._mishaps_left -= happens
        self.tally["mishaps"] += happens
        return happens

    def cut(self, part):
        for connection in self.connections:
            if part in connection.parts and not connection.broken:
                connection.snap()

    def run(self):
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()
            self.tally["events"] += 1
            assert self.tally["events"] < MAX_EVENTS, "a request never ended: the cluster runs in circles"
        self._check()
        for node in self.nodes.values():
            self.tally.update(retractions=node.member.load.retractions, received=node.member.load.kv_tokens_received)
            self.tally.update({tier: node.member.load.tiers[tier].hit_tokens for tier in ("host", "store")})
            self.tally.update(drafts_kept=node.member.load.draft_tokens_accepted)
            peer = node.member.load.tiers["peer"]
            self.tally.update(fetched=peer.hit_tokens, failed_fetches=sum(peer.misses.values()))
        for router in self.routers:
            self.tally.update(router.dispatcher.counts)
        return self.tally

    def _check(self):
        for client in self.clients:
            assert client.error is None, f"a request failed: {client.error}"
            assert client.ended, "a request never ended"
            for choice in client.choices:
                answer, tokens = choice.right_answer(), choice.tokens
                assert tokens == (answer if choice.finished else answer[: len(tokens)]), "an answer changed"
            job = client.job
            self.tally.update(requests=1, several=len(client.choices) > 1, no_token=job.max_length == job.prompt_length)
        for node in self.nodes.values():
            if node.alive:
                assert node.worker.load().kv_pages.in_use == 0 and not node.scheduler.sequences, "a page leaked"
                assert node.worker.load().queued_tokens == 0
        for router in self.routers:
            if router.alive:
                for node in router.dispatcher.fleet.nodes.values():
                    assert not (node.attempts or node.own_tokens or node.borrowers)

    def _random_job(self, prefixes):
        rng = self.rng
        tokens = rng.choice(prefixes)[: rng.randint(0, 24)] + rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 8))
        return Job(
            tokens=tokens,
            prompt_length=len(tokens),
            max_length=min(CONTEXT_LENGTH, len(tokens) + rng.choice([0, 1, 2, 2, 9, 9, 24, 24])),
            stop_token_ids=rng.choice([[], [], [0]]),
            sampling=Sampling(seed=rng.randrange(3)),
            cache_namespace=rng.choice(["", "", "tenant"]),
            priority=rng.choice([0, 0, 0, -1, 2]),
        )

    def _add_router(self):
        router = self.router_type(self)
        self.routers.append(router)
        for node in self.nodes.values():
            router.attach(node)

    def _add_node(self, role):
        node = self.node_type(self, role)
        self.nodes[node.member.id] = node
        for router in self.routers:
            router.attach(node)

    def _faults(self):
        return [self._kill_node, self._drain_node, self._freeze_node, self._kill_router, self._cut_connection]

    def _pick_node(self, fault):
        self.tally[fault] += 1
        return self.rng.choice(list(self.nodes.values()))

    def _replace(self, node):
        node.is_replaced = True
        self.later(self.rng.uniform(0, 2), partial(self._add_node, node.member.role))

    def _kill_node(self):
        node = self._pick_node("kills")
        node.die()
        self._replace(node)

    def _drain_node(self):
        node = self._pick_node("drains")
        node.later(0, node.drain)
        self._replace(node)

    def _switch_role(self):
        ready = [node for node in self.nodes.values() if node.alive and node.member.state == STATE_READY]
        roles = Counter(node.member.role for node in ready if not node.is_replaced)
        if spare := [node for node in ready if roles[node.member.role] > 1 and not node.is_replaced]:
            self.tally["switches"] += 1
            node = self.rng.choice(spare)
            node.member.role = ROLE_PREFILL if node.member.role == ROLE_DECODE else ROLE_DECODE
            node.wake()

    def _freeze_node(self):
        node, length_s = self._pick_node("freezes"), self.rng.uniform(0.1, 8)
        node.frozen_until = self.now + length_s
        if length_s > 3:
            self.later(self.rng.uniform(0, 3), partial(self.cut, node))

    def _kill_router(self):
        self.tally["router_kills"] += 1
        router = self.rng.choice([router for router in self.routers if router.alive])
        router.die()
        self._add_router()
        for client in self.clients:
            if client.router is router and not client.ended:
                client.lose_router()

    def _cut_connection(self):
        if whole := [connection for connection in self.connections if not connection.broken]:
            self.tally["cuts"] += 1
            self.rng.choice(whole).snap()


def simulate(seed):
    try:
        return World(seed).run()
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise


if __name__ == "__main__":
    logging.disable()
    first, count = map(int, sys.argv[1:])
    with Pool() as pool:
        print(dict(sum(pool.imap_unordered(simulate, range(first, first + count), 100), Counter())))
