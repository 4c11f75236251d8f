"""Membership through the ways in which etcd fails."""

import asyncio
import json
from dataclasses import replace

import grpc
import pytest
from aetcd.rpc import rpc_pb2 as etcd_pb

from baton.cluster import etcd as etcd_store
from baton.cluster.errors import StartError
from baton.cluster.membership import check_membership, open_membership
from baton.cluster.settings import Settings
from tests.cluster.certificates import make_certificate
from tests.cluster.etcd_server import etcd_servers
from tests.cluster.members import decode_member, eventually, joined, membership_of

EVERY_KEY = etcd_pb.RangeRequest(key=b"\0", range_end=b"\0")


@pytest.fixture
def etcd(tmp_path):
    with etcd_servers(tmp_path) as (server,):
        yield server


def views_of(membership):
    views = []
    membership.subscribe(lambda: views.append(set(membership.members)))
    return views


async def report_reaches(watcher, membership, member):
    member.load.running += 1
    membership.announce(member)
    await eventually(lambda: watcher.members.get(member.id) == member)


async def test_a_record_is_leased_versioned_json_under_the_clusters_prefix(etcd):
    async with joined(Settings(etcd=etcd.url, cluster="blue")) as (membership, member):
        await eventually(lambda: membership.members)
        (entry,) = etcd.call("KV", "Range", EVERY_KEY).kvs
    assert entry.key.decode() == f"/baton/blue/members/{member.id}"
    assert entry.lease and json.loads(entry.value)["version"] == 1
    assert not etcd.call("KV", "Range", EVERY_KEY).kvs


async def test_etcd_that_is_down_at_the_start_is_logged_once_and_retried(etcd, caplog):
    etcd.kill()
    async with joined(Settings(etcd=etcd.url)) as (membership, member):
        await eventually(lambda: f"cannot use etcd at {etcd.address}" in caplog.text)
        etcd.start()
        await eventually(lambda: member.id in membership.members)
    assert caplog.text.count("cannot use etcd") == 1


@pytest.mark.parametrize("empty", [False, True], ids=["with its data", "empty"])
async def test_no_live_member_leaves_the_view_through_an_outage_and_a_restart(etcd, empty, caplog):
    settings = Settings(etcd=etcd.url)
    async with membership_of(settings, lease_s=3) as watcher, joined(settings, lease_s=3) as (membership, member):
        async with joined(settings, lease_s=3) as (_, leaver):
            await eventually(lambda: len(watcher.members) == 2)
            views = views_of(watcher)
            etcd.kill()
            await eventually(lambda: "cannot use etcd" in caplog.text)
        await asyncio.sleep(0 if empty else 3.5)  # longer than any lease
        assert set(watcher.members) == {member.id, leaver.id}
        etcd.start(empty=empty)
        await report_reaches(watcher, membership, member)
        await eventually(lambda: set(watcher.members) == {member.id})
        assert all(member.id in view for view in views)


async def test_a_member_whose_lease_or_key_was_taken_away_registers_again(etcd):
    def stored():
        return etcd.call("KV", "Range", EVERY_KEY).kvs

    async with joined(Settings(etcd=etcd.url)):
        await eventually(stored)
        (first,) = stored()
        etcd.call("Lease", "LeaseRevoke", etcd_pb.LeaseRevokeRequest(ID=first.lease))
        await eventually(stored)
        assert stored()[0].lease != first.lease
        etcd.call("KV", "DeleteRange", etcd_pb.DeleteRangeRequest(key=first.key))
        await eventually(stored)
        assert stored()[0].value == first.value


async def test_in_a_large_cluster_a_node_sees_only_itself_and_writes_its_load_only_for_want_of_routers(
    etcd, monkeypatch
):
    monkeypatch.setattr(etcd_store, "LOAD_WRITES_PER_S", 0.001)
    monkeypatch.setattr(etcd_store.EtcdStore, "period_s", 0.02)
    settings, member = Settings(etcd=etcd.url), decode_member()
    async with joined(settings) as (watcher, _), open_membership(settings, sees_others=False) as node:
        member.routers.append("router-1")
        for _ in range(2):  # by the second record it knows the cluster's size
            member.progress += "."
            await report_reaches(watcher, node, member)
        member.load.running = 99
        node.announce(member)
        await asyncio.sleep(0.3)
        assert watcher.members[member.id].load.running == 2
        member.ClearField("routers")
        await report_reaches(watcher, node, member)
        assert list(node.members) == [member.id]
        etcd.call("KV", "DeleteRange", etcd_pb.DeleteRangeRequest(key=b"\0", range_end=b"\0"))
        await eventually(lambda: len(etcd.call("KV", "Range", EVERY_KEY).kvs) == 2)


async def test_a_compaction_between_the_list_and_the_watch_makes_it_list_again(etcd, monkeypatch):
    watch_prefix, revisions = etcd_store._Connection.watch_prefix, []

    def compact_first(connection, prefix, revision):
        if not revisions:
            for _ in range(3):
                latest = etcd.call("KV", "Put", etcd_pb.PutRequest(key=b"other")).header.revision
            etcd.call("KV", "Compact", etcd_pb.CompactionRequest(revision=latest, physical=True))
        revisions.append(revision)
        return watch_prefix(connection, prefix, revision)

    monkeypatch.setattr(etcd_store._Connection, "watch_prefix", compact_first)
    async with membership_of(Settings(etcd=etcd.url)) as watcher:
        await eventually(lambda: len(revisions) == 2)
        async with joined(Settings(etcd=etcd.url)) as (membership, member):
            await report_reaches(watcher, membership, member)


async def test_a_frozen_member_of_three_is_left_for_another_and_nobody_expires(tmp_path):
    with etcd_servers(tmp_path, count=3) as servers:
        settings = Settings(etcd=",".join(server.url for server in servers))
        async with membership_of(settings) as watcher, joined(settings) as (membership, member):
            await report_reaches(watcher, membership, member)
            views = views_of(watcher)
            servers[0].freeze()
            await report_reaches(watcher, membership, member)
            assert all(member.id in view for view in views)
            async with joined(settings) as (latecomer, _):  # its first endpoint accepts, and never answers
                await eventually(lambda: len(latecomer.members) == len(watcher.members) == 2)


async def test_mutual_tls_works_and_a_server_of_another_authority_is_refused(tmp_path, caplog):
    (ca, _), (other_ca, _) = make_certificate(tmp_path, "ca"), make_certificate(tmp_path, "other")
    (server_cert, server_key), (cert, key) = (make_certificate(tmp_path, name, "ca") for name in ("server", "client"))
    flags = [f"--cert-file={server_cert}", f"--key-file={server_key}", f"--trusted-ca-file={ca}", "--client-cert-auth"]
    credentials = grpc.ssl_channel_credentials(ca.read_bytes(), key.read_bytes(), cert.read_bytes())
    with etcd_servers(tmp_path, flags=flags, credentials=credentials) as (server,):
        settings = Settings(etcd=server.url, etcd_ca=str(ca), etcd_cert=str(cert), etcd_key=str(key))
        async with joined(settings) as (membership, member):
            await report_reaches(membership, membership, member)
            async with membership_of(replace(settings, etcd_ca=str(other_ca))) as doubter:
                await eventually(lambda: "cannot use etcd" in caplog.text)
                assert not doubter.members


async def test_a_user_logs_in_again_when_its_token_is_refused(tmp_path, caplog):
    with etcd_servers(tmp_path, flags=["--bcrypt-cost=4"]) as (etcd,):
        etcd.call("Auth", "UserAdd", etcd_pb.AuthUserAddRequest(name="root", password="sesame"))
        etcd.call("Auth", "RoleAdd", etcd_pb.AuthRoleAddRequest(name="root"))
        etcd.call("Auth", "UserGrantRole", etcd_pb.AuthUserGrantRoleRequest(user="root", role="root"))
        etcd.call("Auth", "AuthEnable", etcd_pb.AuthEnableRequest())
        settings = Settings(etcd=etcd.url, etcd_user="root", etcd_password="sesame")
        async with membership_of(settings) as watcher, joined(settings) as (membership, member):
            await report_reaches(watcher, membership, member)
            token = etcd.call("Auth", "Authenticate", etcd_pb.AuthenticateRequest(name="root", password="sesame")).token
            same_password = etcd_pb.AuthUserChangePasswordRequest(name="root", password="sesame")
            etcd.call("Auth", "UserChangePassword", same_password, [("token", token)])  # which voids every token
            with pytest.raises(grpc.RpcError, match="invalid auth token"):
                etcd.call("KV", "Range", EVERY_KEY, [("token", token)])
            await report_reaches(watcher, membership, member)
        async with membership_of(replace(settings, etcd_password="barley")):
            await eventually(lambda: "invalid user ID or password" in caplog.text)
    assert "sesame" not in caplog.text and "barley" not in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"etcd": "ftp://127.0.0.1"}, "URL 1 is not"),
        ({"etcd": "http://127.0.0.1,http://me:sesame@127.0.0.1"}, "URL 2 is not"),
        ({"etcd": "http://127.0.0.1:99999"}, "URL 1 is not"),
        ({"etcd": "http://127.0.0.1,https://[::1]:2379"}, "mixes"),
        ({"etcd": "http://127.0.0.1", "etcd_ca": "ca.pem"}, "need https"),
        ({"etcd": "https://127.0.0.1", "etcd_cert": "cert.pem"}, "go together"),
        ({"etcd": "https://127.0.0.1", "etcd_ca": "missing.pem"}, "--etcd-ca: cannot read"),
        ({"etcd": "http://127.0.0.1", "etcd_user": "me"}, "go together"),
        ({"etcd_user": "me"}, "--etcd-user needs --etcd"),
    ],
)
def test_etcd_flags_that_cannot_work_are_refused_by_name(flags, message):
    with pytest.raises(StartError, match=message) as refusal:
        check_membership(Settings(**flags))
    assert "sesame" not in str(refusal.value)
