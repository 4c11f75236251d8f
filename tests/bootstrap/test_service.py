import socket
import threading
from contextlib import closing

import pytest
import torch

from baton.bootstrap.connection import Connection
from baton.bootstrap.room import LinkDown, close_frame
from baton.proto.bootstrap_pb2 import Commit, RoomFrame
from baton.proto.node_pb2 import Failure, Peer
from tests.bootstrap.relay import Relay, drop_a_byte, flip_a_bit
from tests.bootstrap.sides import ATTEMPT, Side, joined, pages_frame

every_transport = pytest.mark.parametrize("transport", ["tcp", "ipc", "nixl"])


@every_transport
def test_pages_land_where_the_receiver_reserved_and_nowhere_else(transport):
    sender, receiver, link = joined(transport)
    expected = receiver.pool.clone()
    expected[:, [5, 0, 2]] = sender.pool[:, [11, 3, 4]]
    link.send(pages_frame(sender.leases.grant()))
    assert bool(receiver.next_event().frame.pages.payload_bytes) == (transport == "tcp")
    assert torch.equal(receiver.pool, expected)


@pytest.mark.parametrize("pool_dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    ("transport", "least_run_bytes"), [("ipc", 0), ("tcp", 0), ("tcp", 1 << 30), ("nixl", 0), ("nixl", 1 << 30)]
)
def test_a_frame_of_some_layers_touches_no_other(transport, least_run_bytes, pool_dtype, monkeypatch):
    monkeypatch.setattr("baton.bootstrap.staging.LEAST_RUN_BYTES", least_run_bytes)
    sender, receiver, link = joined(transport, pool_dtype=pool_dtype)
    expected = receiver.pool.view(torch.uint8).clone()
    expected[1:, [5, 0, 2]] = sender.pool.view(torch.uint8)[1:, [11, 3, 4]]
    link.send(pages_frame(sender.leases.grant(), first_layer=1, layer_count=2))
    assert receiver.next_event().frame.pages.layer_count == 2
    assert torch.equal(receiver.pool.view(torch.uint8), expected)


@every_transport
@pytest.mark.parametrize("layer_count", [0, 2])
def test_layers_that_the_pool_lacks_fail_the_room(transport, layer_count):
    sender, receiver, link = joined(transport)
    link.send(pages_frame(sender.leases.grant(), first_layer=2, layer_count=layer_count))
    assert "not among the 3" in receiver.next_event().frame.close.message


@every_transport
def test_pages_for_a_closed_or_unknown_room_are_dropped(transport):
    sender, receiver, link = joined(transport)
    before = receiver.pool.clone()
    receiver.bootstrap.landings.close(ATTEMPT)
    link.send(pages_frame(sender.leases.grant()))
    link.send(pages_frame(sender.leases.grant(), attempt=99))
    link.send(RoomFrame(attempt=ATTEMPT, commit=Commit()))
    assert receiver.next_event().frame.HasField("commit")
    assert torch.equal(receiver.pool, before)


@every_transport
def test_pages_whose_lease_has_ended_never_count_and_leave_the_cause_to_the_close(transport):
    sender, receiver, link = joined(transport)
    sender.leases.revoke(lease := sender.leases.grant())
    link.send(pages_frame(lease))
    link.send(close_frame(ATTEMPT, Failure.CAUSE_RETURNED))
    assert receiver.next_event().frame.close.cause == Failure.CAUSE_RETURNED


@every_transport
def test_pages_that_were_not_asked_for_fail_the_room(transport):
    sender, receiver, link = joined(transport)
    before = receiver.pool.clone()
    link.send(pages_frame(sender.leases.grant(), first_page=2))
    assert "not asked for" in receiver.next_event().frame.close.message
    assert torch.equal(receiver.pool, before)


@pytest.mark.parametrize("damage", [flip_a_bit, drop_a_byte])
def test_a_damaged_block_never_reaches_the_pool(damage):
    sender, receiver = Side("sender", pages=12), Side("receiver", "tcp")
    before = receiver.pool.clone()
    receiver.join(Peer(id="sender", bootstrap_address=Relay(sender.peer.bootstrap_address, damage).address))
    sender.next_event().link.send(pages_frame(sender.leases.grant()))
    assert "checksum" in receiver.next_event().frame.close.message
    assert torch.equal(receiver.pool, before)


def test_a_link_is_shared_by_all_rooms():
    sender, receiver = Side("sender"), Side("receiver")
    assert receiver.bootstrap.dial(sender.peer) is receiver.bootstrap.dial(sender.peer)


@pytest.mark.parametrize(
    ("sender", "cause"),
    [
        ({"dtype": "float16"}, "dtype differs ('bfloat16' and 'float16')"),
        ({"transport": "tcp"}, "allows only tcp"),
        ({"transport": "nixl"}, "allows only nixl"),
        ({"secret": "theirs"}, "secrets differ"),
    ],
)
def test_nodes_that_cannot_pair_say_why(sender, cause):
    receiver = Side("receiver", "ipc")
    receiver.join(Side("sender", **sender).peer)
    event = receiver.next_event()
    assert event.cause == Failure.CAUSE_REFUSED and cause in event.message


def test_auto_takes_tcp_from_a_peer_on_another_host(monkeypatch):
    monkeypatch.setattr("baton.bootstrap.ipc.host_identity", lambda: "elsewhere")
    sender, receiver = Side("sender", pages=12), Side("receiver")
    receiver.join(sender.peer)
    sender.next_event().link.send(pages_frame(sender.leases.grant()))
    assert receiver.next_event().frame.pages.payload_bytes


def test_a_silent_peer_and_a_port_with_a_new_owner_take_the_link_down():
    receiver = Side("receiver")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        receiver.bootstrap.dial(Peer(id="silent", bootstrap_address=f"127.0.0.1:{silent.getsockname()[1]}"))
        receiver.bootstrap.dial(Peer(id="gone", bootstrap_address=Side("successor").peer.bootstrap_address))
        events = [receiver.next_event(), receiver.next_event()]
    assert all(isinstance(event, LinkDown) and event.cause == Failure.CAUSE_HANDOFF for event in events)


def test_a_lane_outlasts_pauses_within_a_block_but_not_silence(monkeypatch):
    monkeypatch.setattr("baton.bootstrap.connection.SILENCE_TIMEOUT_S", 1.0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer, lane = socket.create_connection(listener.getsockname()), Connection(listener.accept()[0])
        with peer, closing(lane):
            lane.move_whole_blocks()
            peer.sendall(b"ab")
            threading.Timer(0.4, peer.sendall, [b"cd"]).start()
            lane.read_into(memoryview(block := bytearray(4)))
            assert block == b"abcd"
            with pytest.raises(TimeoutError):
                lane.read_into(memoryview(block))


def test_a_stray_caller_disturbs_nobody():
    sender, receiver, link = joined("tcp")
    with socket.create_connection(sender.listener.getsockname()) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
    link.send(pages_frame(sender.leases.grant()))
    assert receiver.next_event().frame.HasField("pages")
