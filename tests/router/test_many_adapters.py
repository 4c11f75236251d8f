"""A node's record lists its adapters twice."""

from baton.cluster.records import encode_record
from baton.cluster.run_directory import MAX_RECORD_BYTES
from baton.proto.cluster_pb2 import Adapter, Member, ModelState
from baton.proto.model_pb2 import ChangeModelRequest
from baton.router.changes.states import MAX_LISTED_BYTES, check_fits
from baton.router.changes.wanted import Wanted
from tests.router.test_dispatcher import FakeNode, dispatcher  # noqa: F401
from tests.router.test_intake import refusal

MOST_LOADED = 2048


def test_the_longest_list_that_loads_fits_a_record():
    path = "/" + "p" * (MAX_LISTED_BYTES // MOST_LOADED - 9)
    adapters = [Adapter(name=f"{index:04}", digest="d" * 32, path=path, pinned=True) for index in range(MOST_LOADED)]
    wanted = Wanted("served")
    wanted.set(ModelState(adapters=adapters))
    check_fits(ChangeModelRequest(load_adapter={"name": "0000", "path": path}), wanted, {})
    longer = ChangeModelRequest(load_adapter={"name": "0000", "path": path + "p"})
    assert str(MAX_LISTED_BYTES) in refusal(check_fits, longer, wanted, {}).message
    record = encode_record(Member(wanted=wanted.state, holdings={"adapters": adapters}))
    assert len(record) < 0.9 * MAX_RECORD_BYTES


def test_a_report_of_load_alone_leaves_the_rest_of_the_record(dispatcher):  # noqa: F811
    node = FakeNode(dispatcher, "d", load={"waiting": 5})
    node.member.holdings.adapters.add(name="a", digest="1")
    node.say(member=node.member, load={"running": 3})
    view = dispatcher.fleet.nodes["d"]
    assert (view.requests, view.waiting, view.member.load.running) == (3, 0, 3)
    assert view.member.holdings == node.member.holdings
