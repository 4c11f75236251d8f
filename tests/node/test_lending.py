from types import SimpleNamespace

import pytest
import torch

from baton.bootstrap.room import LinkDown
from baton.engine.core.page_pool import PagePool
from baton.node.lending import Lending
from baton.proto.cluster_pb2 import Memory
from tests.bootstrap.conftest import nixl_over_tcp  # noqa: F401
from tests.bootstrap.sides import joined, pages_frame

KV_CACHE = Memory(kv_cache=True)


def lending_of(side):
    side.transports = None
    model, scheduler = SimpleNamespace(pool=side.pool, loan=None), SimpleNamespace(pool=PagePool(8, 16))
    return Lending(model, side.memory, side.bootstrap, side.make_transports, scheduler, None)


@pytest.mark.parametrize("transport", ["tcp", "ipc", "nixl"])
@pytest.mark.parametrize("who", ["sender", "receiver"])
def test_a_released_pool_has_no_link_and_hands_off_again_once_resumed(transport, who):
    sender, receiver, link = joined(transport)
    link.send(pages_frame(sender.leases.grant()))
    receiver.next_event()
    side = sender if who == "sender" else receiver
    lending = lending_of(side)
    lending.release(KV_CACHE)
    assert lending.released == KV_CACHE and not side.pool.any()
    assert isinstance(sender.next_event(), LinkDown) and isinstance(receiver.next_event(), LinkDown)

    receiver.join(sender.peer)
    assert isinstance(receiver.next_event(), LinkDown)
    if who == "receiver":  # its Join may have got through before its lanes were refused
        while not isinstance(sender.next_event(), LinkDown):
            pass

    lending.resume(KV_CACHE)
    assert lending.released == Memory()
    sender.pool.normal_()
    receiver.join(sender.peer)
    sender.next_event().link.send(pages_frame(sender.leases.grant()))
    receiver.next_event()
    assert torch.equal(receiver.pool[:, [5, 0, 2]], sender.pool[:, [11, 3, 4]])
