"""Pages between pools of other shapes than the plain one, and between nodes whose ranks differ."""

import socket

import pytest
import torch

from baton.bootstrap.choice import choose_transports
from baton.bootstrap.room import LinkDown
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.parallel.pages import Piece, RankPages, serve_pages
from tests.bootstrap.sides import Side, joined, pages_frame

PLAIN, LATENT = (2, 2, 16, 32), (1, 1, 16, 576)
# Sizes for tensor and pipeline parallelism. Four ranks outnumber the heads, and two stages do not divide the layers.
LAYOUTS = [(1, 1), (2, 1), (4, 1), (1, 2), (2, 3)]


def linked(sender_ranks, receiver_ranks, **pool):
    sender, receiver = Side("sender", pages=12, ranks=sender_ranks, **pool), Side("b", ranks=receiver_ranks, **pool)
    receiver.join(sender.peer)
    return sender, receiver, sender.next_event().link


def holds(side, expected):
    return side.ranks.hold(expected) if side.ranks else torch.equal(side.pool.view(torch.uint8), expected)


@pytest.mark.parametrize("page_shape", [PLAIN, LATENT])
@pytest.mark.parametrize("sender_ranks", LAYOUTS)
@pytest.mark.parametrize("receiver_ranks", LAYOUTS)
def test_each_rank_gets_its_piece_from_any_layout(sender_ranks, receiver_ranks, page_shape):
    sender, receiver, link = linked(sender_ranks, receiver_ranks, page_shape=page_shape)
    expected = receiver.pool.view(torch.uint8).clone()
    expected[:, [5, 0, 2]] = sender.pool.view(torch.uint8)[:, [11, 3, 4]]
    link.send(pages_frame(sender.leases.grant()))
    came_over_tcp = receiver.next_event().frame.pages.payload_bytes > 0
    assert came_over_tcp == bool(sender.ranks or receiver.ranks)
    assert holds(receiver, expected)


@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize(("first", "count"), [(0, 1), (1, 3), (4, 1)])
def test_some_layers_reach_only_the_stages_that_hold_them(first, count, pool_dtype):
    sender, receiver, link = linked((1, 2), (2, 3), layers=5, pool_dtype=pool_dtype)
    expected, layers = receiver.pool.view(torch.uint8).clone(), slice(first, first + count)
    expected[layers, [5, 0, 2]] = sender.pool.view(torch.uint8)[layers, [11, 3, 4]]
    link.send(pages_frame(sender.leases.grant(), first_layer=first, layer_count=count))
    assert receiver.next_event().frame.pages.layer_count == count
    assert holds(receiver, expected)


@pytest.mark.parametrize("transport", ["tcp", "ipc", "nixl"])
@pytest.mark.parametrize("page_shape", [PLAIN, LATENT])
def test_every_transport_carries_a_latent_pool_and_a_layer_that_follows_the_others(transport, page_shape):
    sender, receiver, link = joined(transport, layers=4, page_shape=page_shape)
    expected, lease = receiver.pool.clone(), sender.leases.grant()
    expected[:, [5, 0, 2]] = sender.pool[:, [11, 3, 4]]
    for first, count in ((0, 3), (3, 1)):
        link.send(pages_frame(lease, first_layer=first, layer_count=count))
        assert receiver.next_event().frame.pages.layer_count == count
    assert torch.equal(receiver.pool, expected)


@pytest.mark.parametrize("loser", [0, 1])
def test_pages_never_count_once_a_rank_at_either_end_is_gone(loser):
    sender, receiver, link = linked((2, 1), (1, 2))
    (sender, receiver)[loser].ranks.sockets[0][1].shutdown(socket.SHUT_RDWR)
    link.send(pages_frame(sender.leases.grant()))
    assert isinstance(receiver.next_event(), LinkDown)


@pytest.mark.parametrize("transport", ["ipc", "nixl"])
@pytest.mark.parametrize("flag", ["tp_size", "pp_size"])
def test_a_transport_that_needs_one_pool_is_refused_by_name(transport, flag):
    with pytest.raises(StartError, match=f"--transport {transport} needs a KV pool in one process.*over 2"):
        choose_transports(Settings(transport=transport, **{flag: 2}))


def test_a_receiver_that_insists_on_ipc_is_told_what_a_node_with_ranks_allows():
    sender, receiver = Side("sender", ranks=(2, 1)), Side("receiver", "ipc")
    receiver.join(sender.peer)
    assert "the peer allows only tcp" in receiver.next_event().message


@pytest.mark.parametrize(("pages", "layers", "fault"), [(5, range(1, 2), "5 pages"), (4, range(2, 3), "whole pages")])
def test_pools_that_do_not_fit_together_stop_the_start(pages, layers, fault):
    ours, theirs = socket.socketpair()
    serve_pages(theirs, torch.zeros(1, pages, *PLAIN), Piece(layers, range(2)))
    with ours, pytest.raises(StartError, match=fault):
        RankPages(torch.zeros(1, 4, *PLAIN), Piece(range(1), range(2)), [ours])
