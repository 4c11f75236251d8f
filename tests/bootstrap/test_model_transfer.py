"""The model's way between two bootstrap services."""

import random

import pytest

from baton.bootstrap.greeter import Greeter
from baton.bootstrap.model_transfer import PIECE_BYTES, fetch
from baton.bootstrap.room import PairingError, TransferError
from baton.proto.bootstrap_pb2 import Join, ModelRequest, RoomFrame
from baton.proto.cluster_pb2 import Fingerprint
from tests.bootstrap.sides import Side

FILE = random.Random(0).randbytes(2 * PIECE_BYTES + 5)


def export(request):
    yield FILE[:3]
    if request.weights != "held":
        raise TransferError("the weights changed")
    yield FILE[3:]


def get(weights, secret="ours"):
    greeter = Greeter("caller", Fingerprint(dtype="bfloat16", weights="others"), secret, None)
    holder = Side("holder", export=export)
    holder.bootstrap.suspend()
    return b"".join(fetch(greeter, holder.peer, ModelRequest(weights=weights)))


def test_a_node_with_other_weights_gets_the_whole_file_even_from_one_that_has_released_its_pool():
    assert get("held") == FILE


def test_a_file_that_breaks_off_is_an_error():
    with pytest.raises(TransferError, match="the weights changed"):
        get("gone")


def test_the_model_needs_the_clusters_secret():
    with pytest.raises(PairingError, match="secret"):
        get("held", secret="another cluster's")


@pytest.mark.parametrize(("named", "heard"), [("", "start"), ("update", "update")])
def test_a_link_forms_between_unequal_weights_and_each_room_names_its_own(named, heard):
    sender, receiver = Side("sender", weights="other"), Side("receiver", weights="start")
    receiver.bootstrap.dial(sender.peer).send(RoomFrame(attempt=1, join=Join(), weights=named))
    assert sender.next_event().frame.weights == heard
