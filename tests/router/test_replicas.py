import itertools

import pytest

from baton.cluster.errors import RequestError
from baton.proto.cluster_pb2 import STATE_DRAINING
from baton.proto.node_pb2 import Failure, Job
from baton.router.dispatcher import Dispatcher
from baton.router.journal import Held, Journal
from baton.router.next_nodes import MOST_FAILURES_IN_REPLICA
from baton.router.placement import Fleet
from tests.router.test_dispatcher import Caller, FakeNode


class Pinned(Caller):
    def __init__(self, dispatcher, replica, new_tokens=50, **fields):
        self.tokens, self.error = [], None
        journal = Journal(Job(tokens=[0] * 3, prompt_length=3, max_length=3 + new_tokens), self, 0)
        vars(journal).update(replica=replica, **fields)
        dispatcher.submit(journal, 0)


@pytest.fixture
def dispatcher():
    return Dispatcher("router", Fleet("m", replicas=2), 10, itertools.count(1).__next__)


def nodes(dispatcher, *names):
    return [FakeNode(dispatcher, name, data_parallel_rank=int(name[1])) for name in names]


@pytest.mark.parametrize("replica", [0, 1])
def test_both_halves_stay_on_the_replica_however_busy_it_is(dispatcher, replica):
    *prefills, d0, d1 = nodes(dispatcher, "p0", "p1", "d0", "d1")
    for _ in range(12):
        Pinned(dispatcher, replica)
    Pinned(dispatcher, replica, new_tokens=1)
    assert [job.prefill.id for job in (d0, d1)[replica].jobs] == [f"p{replica}"] * 12
    assert len(prefills[replica].jobs) == 1


def test_a_failover_stays_on_the_replica_while_it_has_a_node_and_then_leaves_it(dispatcher):
    _, _, other, first = nodes(dispatcher, "p0", "p1", "d0", "d1")
    caller = Pinned(dispatcher, 1)
    (second,) = nodes(dispatcher, "d1b")
    dispatcher.on_node_lost(first.id, 0)
    assert len(second.jobs) == 1 and not other.jobs
    dispatcher.on_node_lost(second.id, 0)
    assert [job.prefill.id for job in other.jobs] == ["p1"] and caller.error is None


def test_a_replica_borrows_only_the_role_that_it_lacks(dispatcher):
    _, _, decode = nodes(dispatcher, "p0", "d0", "d1")
    Pinned(dispatcher, 1)
    assert [job.prefill.id for job in decode.jobs] == ["p0"]


def test_a_request_leaves_a_replica_that_drains_or_keeps_failing_it(dispatcher):
    other, own = nodes(dispatcher, "d0", "d1")
    Pinned(dispatcher, 1)
    for _ in range(MOST_FAILURES_IN_REPLICA):
        assert not other.jobs
        own.say(failures=[Failure(attempt=own.jobs[-1].attempt, cause=Failure.CAUSE_HANDOFF)])
    Pinned(dispatcher, 1)
    assert len(other.jobs) == 1
    own.member.state = STATE_DRAINING
    own.say(member=own.member)
    assert len(other.jobs) == 2 and own.released


def test_a_sessions_turn_goes_to_its_replica_rather_than_to_its_pages(dispatcher):
    holder, own = nodes(dispatcher, "d0", "d1")
    Pinned(dispatcher, 1, held=Held(holder.id, 2))
    assert own.jobs and not holder.jobs


def test_a_rank_exists_if_it_is_expected_or_was_ever_seen(dispatcher):
    decode, gone = nodes(dispatcher, "d0", "d7")
    dispatcher.on_node_lost(gone.id, 0)
    with pytest.raises(RequestError, match="data_parallel_rank 2 names no replica; the ranks that exist are 0, 1, 7"):
        Pinned(dispatcher, 2)
    Pinned(dispatcher, 1), Pinned(dispatcher, 7), Pinned(dispatcher, 2, is_resumed=True)
    assert len(decode.jobs) == 3
