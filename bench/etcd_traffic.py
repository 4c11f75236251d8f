"""What a large cluster's membership costs etcd: `python -m baton.bench.etcd_traffic URL`.

Some of the nodes are real membership clients whose load changes all the time. The others are records that only give the
cluster its size, and the rates are scaled up as if all were real. Use an etcd that nobody else writes to.
"""

import asyncio
import contextlib
import secrets
import time

import click
from aetcd.rpc import rpc_pb2, rpc_pb2_grpc

from baton.cluster.channels import open_etcd_channel
from baton.cluster.costs import STEP_FIELDS
from baton.cluster.etcd import etcd_access
from baton.cluster.membership import new_member, open_membership
from baton.cluster.records import encode_record
from baton.cluster.settings import Settings
from baton.proto.cluster_pb2 import ROLE_DECODE, STATE_READY, Member

WARM_UP_S = 5.0
CALL_TIMEOUT_S = 10.0


def _node() -> Member:
    member = new_member(ROLE_DECODE, "127.0.0.1", "127.0.0.1:40001", "127.0.0.1:40002")
    member.state = STATE_READY
    member.routers.extend(f"router-{secrets.token_hex(4)}" for _ in range(4))
    for digest in ("model", "weights"):
        setattr(member.capacity.fingerprint, digest, secrets.token_hex(32))
    for name in STEP_FIELDS:
        setattr(member.load.costs, name, 1 / 3000)
    return member


async def _measure(settings: Settings, nodes: int, clients: int, duration_s: float) -> float:
    """Writes a second by each client."""
    async with contextlib.AsyncExitStack() as stack:
        channel = stack.enter_context(open_etcd_channel(etcd_access(settings).addresses[0], None))
        kv, leases = rpc_pb2_grpc.KVStub(channel), rpc_pb2_grpc.LeaseStub(channel)
        lease = leases.LeaseGrant(rpc_pb2.LeaseGrantRequest(TTL=int(duration_s) + 600), CALL_TIMEOUT_S).ID
        stack.callback(leases.LeaseRevoke, rpc_pb2.LeaseRevokeRequest(ID=lease), CALL_TIMEOUT_S)
        for member in (_node() for _ in range(nodes - clients)):
            key = f"/baton/{settings.cluster}/members/{member.id}".encode()
            kv.Put(rpc_pb2.PutRequest(key=key, value=encode_record(member), lease=lease), CALL_TIMEOUT_S)
        live = [(await stack.enter_async_context(open_membership(settings, False)), _node()) for _ in range(clients)]

        async def revision_after(seconds: float) -> int:
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                for membership, member in live:
                    member.load.tokens_generated += 1
                    membership.announce(member)
                await asyncio.sleep(0.5)
            return kv.Range(rpc_pb2.RangeRequest(key=b"/"), CALL_TIMEOUT_S).header.revision

        first, began = await revision_after(WARM_UP_S), time.monotonic()
        return (await revision_after(duration_s) - first) / (time.monotonic() - began) / clients


@click.command(help=__doc__)
@click.argument("url")
@click.option("--nodes", type=click.IntRange(1), default=1000, show_default=True, help="The cluster's size.")
@click.option("--clients", type=click.IntRange(1), default=100, show_default=True, help="How many of them are real.")
@click.option("--duration", type=click.FloatRange(1), default=120.0, show_default=True, help="Seconds to count for.")
def main(url: str, nodes: int, clients: int, duration: float) -> None:
    settings = Settings(etcd=url, cluster=f"bench-{secrets.token_hex(4)}")
    each = asyncio.run(_measure(settings, nodes, min(clients, nodes), duration))
    click.echo(f"{each:.3f} writes/s by each real node, so {each * nodes:.1f} writes/s by {nodes}")


if __name__ == "__main__":
    main()
