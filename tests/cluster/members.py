"""Members for tests. Run as a program, it is one: `members.py CLUSTER ETCD_URL LEASE_S`."""

import asyncio
import contextlib
import sys

from baton.cluster.etcd import EtcdStore, etcd_access
from baton.cluster.membership import Membership, new_member
from baton.cluster.process import follow_parent, run_service
from baton.cluster.run_directory import RunDirectoryStore
from baton.cluster.settings import Settings
from baton.proto.cluster_pb2 import ROLE_DECODE


def membership_of(settings, lease_s=8):
    """Like `open_membership`, but with a lease of choice and a quicker pace."""
    if settings.etcd:
        store = EtcdStore(etcd_access(settings), settings.cluster or "default", lease_s)
    else:
        store = RunDirectoryStore(settings.cluster or "default", lease_s)
    store.period_s = 0.1
    return Membership(store)


def decode_member():
    return new_member(ROLE_DECODE, "127.0.0.1", "127.0.0.1:1", "127.0.0.1:2")


@contextlib.asynccontextmanager
async def joined(settings, lease_s=8):
    async with membership_of(settings, lease_s) as membership:
        member = decode_member()
        membership.announce(member)
        yield membership, member


async def eventually(predicate, timeout_s=30):
    async with asyncio.timeout(timeout_s):
        while not predicate():
            await asyncio.sleep(0.02)


async def _serve(stop):
    cluster, etcd, lease_s = sys.argv[1:]
    async with joined(Settings(cluster=cluster, etcd=etcd or None), int(lease_s)):
        await stop.wait()


if __name__ == "__main__":
    follow_parent()
    run_service(_serve)
