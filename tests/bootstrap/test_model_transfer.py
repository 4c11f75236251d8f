"""The model's way between two bootstrap services."""

import random

import pytest

from baton.bootstrap.greeter import Greeter
from baton.bootstrap.model_transfer import PIECE_BYTES, fetch
from baton.bootstrap.room import PairingError, TransferError
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls
from baton.proto.bootstrap_pb2 import Join, ModelRequest, RoomFrame
from baton.proto.cluster_pb2 import Fingerprint
from tests.bootstrap.sides import Side
from tests.cluster.certificates import make_certificate

FILE = random.Random(0).randbytes(2 * PIECE_BYTES + 5)


def export(request):
    yield FILE[:3]
    if request.weights != "held":
        raise TransferError("the weights changed")
    yield FILE[3:]


def get(weights, secret="ours", tls=None, holders_tls=None):
    greeter = Greeter("caller", Fingerprint(dtype="bfloat16", weights="others"), secret, tls)
    holder = Side("holder", export=export, tls=holders_tls)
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


def test_under_mutual_tls_the_model_goes_only_to_a_member(tmp_path):
    ca, _ = make_certificate(tmp_path, "ca")
    cert, key = make_certificate(tmp_path, "member", "ca")
    tls = mutual_tls(Settings(tls_ca=str(ca), tls_cert=str(cert), tls_key=str(key)))
    assert get("held", tls=tls, holders_tls=tls) == FILE
    with pytest.raises(OSError):
        get("held", holders_tls=tls)


@pytest.mark.parametrize(("named", "heard"), [("", "start"), ("update", "update")])
def test_a_link_forms_between_unequal_weights_and_each_room_names_its_own(named, heard):
    sender, receiver = Side("sender", weights="other"), Side("receiver", weights="start")
    receiver.bootstrap.dial(sender.peer).send(RoomFrame(attempt=1, join=Join(), weights=named))
    assert sender.next_event().frame.weights == heard
