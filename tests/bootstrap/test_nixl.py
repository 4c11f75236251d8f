"""What only `nixl` must get right. test_service.py holds it to the same rules as the other transports."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from baton.bootstrap import nixl
from baton.bootstrap.choice import choose_transports
from baton.bootstrap.nixl_agent import NixlAgent, network_devices
from baton.bootstrap.room import close_frame
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.proto.bootstrap_pb2 import NixlBuffer
from baton.proto.node_pb2 import Failure
from tests.bootstrap.sides import ATTEMPT, Side, joined, pages_frame
from tests.cluster.certificates import make_certificate
from tests.running import wait_until


def wrap(monkeypatch, owner, name, wrapper):
    """Calls `wrapper(original, *arguments)` in place of a method."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: wrapper(original, *arguments))


def test_adjacent_pages_move_as_one_run_a_layer(monkeypatch):
    sender, receiver, link = joined("nixl")
    runs = []

    def noting(write, agent, sources, *rest):
        runs.extend(source.size_bytes // sender.pool[0, 0].nbytes for source in sources)
        write(agent, sources, *rest)

    wrap(monkeypatch, NixlAgent, "write", noting)
    link.send(pages_frame(sender.leases.grant(), first_layer=1, layer_count=2))
    assert receiver.next_event().frame.HasField("pages") and runs == [1, 2, 1, 2]


def test_pages_whose_lease_ends_during_the_write_never_reach_the_pool(monkeypatch):
    sender, receiver, link = joined("nixl")
    expected, lease = receiver.pool.clone(), sender.leases.grant()
    wrap(monkeypatch, NixlAgent, "write", lambda write, *arguments: (write(*arguments), sender.leases.revoke(lease)))
    link.send(pages_frame(lease))
    link.send(pages_frame(sender.leases.grant(), first_layer=2, layer_count=1))
    expected[2, [5, 0, 2]] = sender.pool[2, [11, 3, 4]]
    assert receiver.next_event().frame.pages.layer_count == 1
    assert torch.equal(receiver.pool, expected)


def test_a_sender_never_overwrites_pages_that_have_yet_to_land(monkeypatch):
    sender, receiver, link = joined("nixl")
    wrap(monkeypatch, nixl._Buffer, "land", lambda land, *arguments: (time.sleep(0.1), land(*arguments)))
    for layer in range(3):
        link.send(pages_frame(sender.leases.grant(), first_layer=layer, layer_count=1))
        link.send(pages_frame(sender.leases.grant(), attempt=99))  # dropped, though it takes its turn
    assert [receiver.next_event().frame.pages.first_layer for _ in range(3)] == [0, 1, 2]
    assert torch.equal(receiver.pool[:, [5, 0, 2]], sender.pool[:, [11, 3, 4]])


def test_a_room_closes_under_a_stalled_write_whose_late_bytes_miss_the_pool(monkeypatch):
    sender, receiver, link = joined("nixl")
    before, meeting = receiver.pool.clone(), threading.Barrier(2, timeout=30)
    wrap(monkeypatch, NixlAgent, "write", lambda write, *arguments: (meeting.wait(), meeting.wait(), write(*arguments)))
    link.send(pages_frame(sender.leases.grant()))
    link.send(close_frame(ATTEMPT))
    meeting.wait()
    receiver.bootstrap.landings.close(ATTEMPT)
    meeting.wait()
    assert receiver.next_event().frame.HasField("close")
    assert torch.equal(receiver.pool, before)


def test_a_sender_that_wakes_after_its_link_ended_reaches_no_memory(monkeypatch):
    monkeypatch.setattr("baton.bootstrap.connection.SILENCE_TIMEOUT_S", 1.5)
    closed, outcomes = queue.SimpleQueue(), queue.SimpleQueue()

    def late(write, *arguments):
        memory = closed.get(timeout=30).zero_()  # the receiver gives up on the silence
        try:
            write(*arguments)
        finally:
            outcomes.put((sys.exception(), memory))

    wrap(monkeypatch, nixl._Buffer, "close", lambda close, lane: (close(lane), closed.put(lane._memory)))
    sender, receiver, link = joined("nixl")
    link.send(pages_frame(sender.leases.grant()))
    assert receiver.next_event().frame.HasField("pages")
    wrap(monkeypatch, NixlAgent, "write", late)
    link.send(pages_frame(sender.leases.grant()))
    error, memory = outcomes.get(timeout=30)
    assert isinstance(error, OSError) and not memory.any()


@contextmanager
def other_process():
    """Gives the process and its buffer."""
    command = [sys.executable, "-P", Path(__file__).with_name("nixl_peer.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield psutil.Process(process.pid), NixlBuffer.FromString(bytes.fromhex(process.stdout.readline()))
        finally:
            process.kill()


def listening(process):
    return [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


def connected_to(process, addresses):
    return any(each.raddr in addresses for each in process.net_connections())


def freeze(process):
    process.suspend()
    wait_until(lambda: all(psutil.Process(each.id).status() == psutil.STATUS_STOPPED for each in process.threads()))


def test_a_frozen_or_dead_receiver_ends_its_own_link_and_is_forgotten(monkeypatch):
    def offer_the_peers_buffer(lane, connection):
        """So the link's sockets stay healthy, and only NIXL can notice the fault."""
        lane._connection = connection
        connection.write(buffer)

    sender, bystander, other_link = joined("nixl")
    written = []
    wrap(monkeypatch, NixlAgent, "write", lambda write, *arguments: (written.append(arguments), write(*arguments)))
    with other_process() as (peer, buffer):
        addresses = listening(peer)
        for fault in signal.SIGSTOP, signal.SIGKILL:  # after the first, the peer wakes and takes a new link
            other_link.send(pages_frame(sender.leases.grant()))
            assert bystander.next_event().frame.HasField("pages")
            with monkeypatch.context() as patch:
                patch.setattr(nixl._Buffer, "open", offer_the_peers_buffer)
                receiver = Side("receiver", "nixl")
                receiver.join(sender.peer)
                link = sender.next_event().link
                link.send(pages_frame(sender.leases.grant()))
                assert receiver.next_event().frame.HasField("pages") and connected_to(psutil.Process(), addresses)
                freeze(peer)
                patch.setattr(nixl, "SILENCE_TIMEOUT_S", 0.3)
                link.send(pages_frame(sender.leases.grant()))
                peer.send_signal(fault)
                event = sender.next_event()
            assert event.link is link and event.cause == Failure.CAUSE_HANDOFF
            with pytest.raises(OSError, match="NOT_FOUND"):
                written[-1][0].write(*written[-1][1:])
            peer.resume()
    other_link.send(pages_frame(sender.leases.grant()))
    assert bystander.next_event().frame.HasField("pages")
    assert not connected_to(psutil.Process(), addresses)


def test_nixl_listens_on_loopback_alone_and_starts_no_other_service(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as etcd:
        os.environ["NIXL_ETCD_ENDPOINTS"] = f"http://127.0.0.1:{etcd.getsockname()[1]}"
        os.environ.update(NIXL_TELEMETRY_ENABLE="y", NIXL_TELEMETRY_DIR=str(tmp_path))
        with other_process() as (peer, _):
            assert {address.ip for address in listening(peer)} == {"127.0.0.1"}
            assert not connected_to(peer, [etcd.getsockname()]) and not any(tmp_path.iterdir())


def test_a_host_beyond_loopback_gets_its_interface_and_the_rdma_ports(monkeypatch, tmp_path):
    interfaces = {name: [SimpleNamespace(address=f"192.0.2.{index}")] for index, name in enumerate(["eth0", "eth1"])}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    monkeypatch.setattr("baton.bootstrap.nixl_agent.RDMA_DEVICES", tmp_path)
    (tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    assert network_devices("192.0.2.1") == ["eth1", "mlx5_0:1"]
    assert network_devices("localhost") == ["lo"]
    with pytest.raises(StartError, match="no interface"):
        network_devices("192.0.2.9")


def test_the_users_own_devices_stand_and_unusable_ones_are_refused():
    os.environ["UCX_NET_DEVICES"] = "missing0"
    with pytest.raises(StartError, match="check UCX_TLS and UCX_NET_DEVICES"):
        Side("node", "nixl")


def test_auto_never_takes_nixl():
    assert [transport.name for transport in Side("node").transports] == ["ipc", "tcp"]


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(StartError, match=r"baton-serve\[nixl\]"):
        choose_transports(Settings(transport="nixl"))


def test_mutual_tls_is_refused_since_it_would_not_cover_the_pages(tmp_path):
    ca, _ = make_certificate(tmp_path, "ca")
    cert, key = make_certificate(tmp_path, "member", "ca")
    with pytest.raises(StartError, match="outside TLS"):
        choose_transports(Settings(transport="nixl", tls_ca=str(ca), tls_cert=str(cert), tls_key=str(key)))
