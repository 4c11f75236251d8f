from collections import Counter

import pytest

from baton.bootstrap.leases import Leases
from baton.bootstrap.room import Room
from baton.engine.core.page_pool import PagePool
from baton.engine.core.scheduler import Scheduler
from baton.node.worker import Worker
from baton.prefill.shipment import Shipment
from baton.proto.cluster_pb2 import ROLE_DECODE
from baton.proto.node_pb2 import Job
from baton.router.dispatcher import Dispatcher
from baton.router.journal import Journal
from tests.simulation.clients import Client
from tests.simulation.world import World, simulate


def test_no_fault_leaks_a_page_strands_a_request_or_changes_an_answer():
    tally = sum(map(simulate, range(600)), Counter())
    for happening in ("mishaps", "kills", "freezes", "drains", "cuts", "router_kills", "switches"):
        assert tally[happening] > 100
    for consequence in ("failovers", "moves", "retractions", "local_prefills", "received", "layer_frames"):
        assert tally[consequence] > 50
    assert min(tally["fetched"], tally["failed_fetches"], tally["host"], tally["store"]) > 10
    assert min(tally["several"], tally["no_token"], tally["drafts_kept"]) > 300


@pytest.mark.parametrize("new_tokens", [0, 1, 2, 9])
def test_choices_share_one_prefill_and_one_transfer(new_tokens):
    length, n = 25, 6
    for seed in range(12):
        world = World(seed, calm=True)
        job = Job(tokens=[3] * length, prompt_length=length, max_length=length + new_tokens)
        world.clients.append(Client(world, job, n))
        world.later(1, world.clients[0].start)
        assert world.run()["received"] == (length if new_tokens > 1 else 0)
        computed = Counter()
        for node in world.nodes.values():
            computed[node.member.role] += node.member.load.prompt_tokens_computed
        # Each of the others computes the one token that lies beyond the prompt's last whole page.
        assert computed.total() == length + n - 1 and computed[ROLE_DECODE] == (n - 1) * (new_tokens > 1)


def never_release(self):
    self._retired.clear()


def allocate_one_page_for_all(self, allocate=PagePool.allocate):
    allocate(self)
    return 0


def accept_any_position(self, output):
    self.job.tokens.append(output.token)
    return True


def send_one_layer_ahead(self, layers, send_up_to=Shipment.send_up_to):
    send_up_to(self, min(layers + 1, self._layers))


def skip_the_first_layer(self, layers, send_up_to=Shipment.send_up_to):
    self._sent_layers = max(self._sent_layers, min(1, self._layers - 1))
    send_up_to(self, layers)


PLANTED_BUGS = {
    "pages are not given back": (Scheduler, "_release_retired", never_release, "leaked"),
    "a page is handed out twice": (PagePool, "allocate", allocate_one_page_for_all, "owner"),
    "a lost node goes unnoticed": (Dispatcher, "on_node_lost", lambda *_: None, "never ended"),
    "choices wait for a leader that has ended": (
        Dispatcher,
        "end_choice",
        lambda self, journal, now: self._drop(journal),
        "never ended",
    ),
    "rooms have no deadline": (Worker, "_expire", lambda *_: None, "never ended"),
    "decode starts before all pages": (Room, "complete", property(lambda room: room.commit is not None), "changed"),
    "decode starts with one layer of each page": (
        Room,
        "complete",
        property(lambda room: room.commit is not None and not room._missing[-1]),
        "changed",
    ),
    "a layer is read before it is written": (Shipment, "send_up_to", send_one_layer_ahead, "changed"),
    "a layer never leaves": (Shipment, "send_up_to", skip_the_first_layer, "failed|never ended|timed out"),
    "a fetch ends before its pages have come": (
        Room,
        "leading_pages",
        property(lambda room: len(room.wanted_pages)),
        "changed",
    ),
    "a lease outlives its room": (Leases, "revoke", lambda *_: None, "changed"),
    "the first token counts twice": (Journal, "accept", accept_any_position, "changed"),
}


@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    owner, name, broken, symptom = PLANTED_BUGS[bug]
    monkeypatch.setattr(owner, name, broken)
    monkeypatch.setattr("tests.simulation.world.MAX_EVENTS", 20_000)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(2000):
            simulate(seed)
