"""The hosts of one node, with no model: who may join, and how each learns of the other's end."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from baton.cluster.addresses import split_address
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.parallel import peers
from baton.engine.parallel.layout import Layout
from baton.node import hosts
from tests.cluster.certificates import make_certificate
from tests.running import wait_until


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return Settings(model=str(tmp_path), tp_size=4, nnodes=2, dist_init_addr=address, cluster_secret="s" * 32)


@pytest.fixture
def second(monkeypatch):
    """Runs the second host on a thread, with ranks that are only a record."""
    host, handlers = SimpleNamespace(trouble="", launched=None, closed=False), {}

    def ranks(settings, *launched):
        host.launched = launched
        return SimpleNamespace(trouble=lambda: host.trouble, close=lambda: setattr(host, "closed", True))

    monkeypatch.setattr(hosts, "RankProcesses", ranks)
    monkeypatch.setattr(hosts, "WATCH_INTERVAL_S", 0.05)
    monkeypatch.setattr(hosts.signal, "signal", handlers.__setitem__)
    with ThreadPoolExecutor() as threads:
        host.start = lambda flags: threads.submit(hosts.serve_other_host, replace(flags, node_rank=1), Layout.of(flags))
        host.terminate = lambda: handlers[signal.SIGTERM](signal.SIGTERM, None)
        yield host


def test_only_a_host_with_the_secret_and_the_same_flags_joins_and_its_signal_drains_the_node(settings, second):
    first = hosts.OtherHosts(settings, "node", 1234)
    with socket.create_connection(split_address(settings.dist_init_addr)):  # a silent caller holds nobody up
        for change, cause in (
            ({"cluster_secret": "t" * 32}, "secret"),
            ({"page_size": 32}, "--page-size is 32 on host 1, but 16 on the first"),
        ):
            with pytest.raises(StartError, match=cause):
                second.start(replace(settings, **change)).result()
        ending = second.start(settings)
        assert wait_until(lambda: second.launched) == ("node", range(2, 4), ("127.0.0.1", 1234))
    second.terminate()
    wait_until(lambda: first.wants_drain)
    assert not (first.trouble or second.closed)
    first.close("")
    assert ending.result() == "" and second.closed


def test_a_host_that_starts_first_waits_and_reports_its_rank_over_tls(settings, second, tmp_path):
    (ca, _), (cert, key) = make_certificate(tmp_path, "ca"), make_certificate(tmp_path, "host", "ca")
    settings = replace(settings, tls_ca=str(ca), tls_cert=str(cert), tls_key=str(key))
    ending = second.start(settings)
    first = hosts.OtherHosts(settings, "node", 1234)
    second.trouble = "rank 3 is frozen"
    first.close(wait_until(lambda: first.trouble))
    assert ending.result() == "rank 3 is frozen" and second.closed


def test_a_host_gives_a_silent_one_up_and_both_end(settings, second, monkeypatch):
    monkeypatch.setattr(hosts, "SILENCE_TIMEOUT_S", 0.2)
    monkeypatch.setattr(hosts, "WATCH_INTERVAL_S", 0.6)
    first = hosts.OtherHosts(settings, "node", 1234)
    assert "the first host is lost" in second.start(settings).result() and second.closed
    assert "host 1 is lost" in wait_until(lambda: first.trouble)
    first.close(first.trouble)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nnodes": 3}, "--nnodes 3 must divide"),
        ({"node_rank": 2}, "--node-rank 2 must be less"),
        ({"nnodes": 1}, "need each other"),
        ({"dist_init_addr": None}, "need each other"),
        ({"dist_init_addr": "localhost"}, "not HOST:PORT"),
        ({"dist_init_addr": "localhost:0"}, "port from 1"),
        ({"dist_init_addr": "0.0.0.0:5000"}, "host that the others can reach"),
        ({"debug_tensor_dump_folder": "dump"}, "--debug-tensor-dump-folder"),
    ],
)
def test_flags_that_describe_no_node_are_refused(settings, change, cause):
    with pytest.raises(StartError, match=cause):
        Layout.of(replace(settings, **change))


def test_a_hosts_ranks_take_the_gpus_from_that_of_device_on(settings, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    second = replace(settings, node_rank=1, device="cuda:2")
    assert [peers.on_own_device(second, rank).device for rank in (2, 3)] == ["cuda:2", "cuda:3"]
    assert [peers.on_own_device(settings, rank).device for rank in (0, 1)] == ["cuda:0", "cuda:1"]
    with pytest.raises(StartError, match="2 ranks need a GPU each from cuda:3 on"):
        peers.on_own_device(replace(settings, device="cuda:3"), 0)
