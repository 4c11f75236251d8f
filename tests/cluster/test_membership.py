"""What both stores promise."""

import asyncio
import contextlib
import os
import secrets
import signal
import sys
import time
from dataclasses import replace

import pytest

from baton.cluster.errors import StartError
from baton.cluster.membership import check_membership, open_membership
from baton.cluster.process import spawn
from baton.cluster.records import RecordReader, decode_record, encode_record
from baton.cluster.run_directory import claim_if_empty, remove_abandoned, run_directory
from baton.cluster.settings import Settings
from baton.proto.cluster_pb2 import ROLE_PREFILL, STATE_READY, Member, Planning
from tests.cluster import members
from tests.cluster.etcd_server import etcd_servers
from tests.cluster.members import decode_member, eventually, joined, membership_of


@pytest.fixture(autouse=True)
def runtime_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with etcd_servers(tmp_path_factory.mktemp("etcd")) as (server,):
        yield server


@pytest.fixture(params=["run directory", "etcd"])
def settings(request):
    url = request.getfixturevalue("etcd").url if request.param == "etcd" else None
    return Settings(cluster=secrets.token_hex(4), etcd=url)


@contextlib.contextmanager
def member_process(settings, lease_s):
    process = spawn([sys.executable, "-P", members.__file__, settings.cluster, settings.etcd or "", str(lease_s)])
    try:
        yield process
    finally:
        process.kill()
        process.wait()


async def test_members_see_each_other_join_change_and_leave(settings, runtime_folder):
    async with open_membership(settings) as watcher:
        views = []
        watcher.subscribe(lambda: views.append(dict(watcher.members)))
        async with joined(settings, lease_s=300) as (membership, member):
            await eventually(lambda: watcher.members == membership.members == {member.id: member})
            member.state, member.load.running = STATE_READY, 3
            membership.announce(member)
            await eventually(lambda: watcher.members[member.id] == member)
        await eventually(lambda: not watcher.members)
    assert [len(view) for view in views] == [1, 1, 0]
    assert not list(runtime_folder.iterdir())


async def test_a_cluster_does_not_see_one_whose_name_extends_its_own(settings):
    async with joined(replace(settings, cluster=settings.cluster + "2")) as (other, _):
        await eventually(lambda: other.members)
        async with joined(settings) as (membership, member):
            await eventually(lambda: member.id in membership.members)
            assert list(membership.members) == [member.id]


async def test_load_reports_coalesce_and_a_change_of_state_role_or_planning_does_not_wait(settings):
    membership, member = membership_of(settings), decode_member()
    membership._store.period_s = 300
    async with membership_of(settings) as watcher, membership:
        membership.announce(member)
        await eventually(lambda: watcher.members)
        for member.load.running in range(1, 50):
            membership.announce(member)
            await asyncio.sleep(0.005)
        assert watcher.members[member.id].load.running == 0
        for change in ({"state": STATE_READY}, {"role": ROLE_PREFILL}, {"planning": Planning()}):
            member.MergeFrom(Member(**change))
            membership.announce(member)
            await eventually(lambda: watcher.members[member.id] == member)


async def test_a_large_record_is_not_written_for_its_load_alone(settings):
    member = decode_member()
    member.MergeFrom(Member(routers=["r"], holdings={"adapters": [{"path": "p" * 1000}] * 800}))
    async with membership_of(settings) as watcher:
        membership = membership_of(settings)
        membership.announce(member)
        async with membership:
            await eventually(lambda: watcher.members)
            for member.load.running in range(1, 6):
                membership.announce(member)
                await asyncio.sleep(0.1)
            assert watcher.members[member.id].load.running == 0
            member.holdings.ClearField("adapters")
            membership.announce(member)
            await eventually(lambda: watcher.members[member.id] == member)


async def test_a_blocked_event_loop_keeps_its_lease(settings):
    def ever_missing():
        async def watch():
            async with membership_of(settings, lease_s=2) as watcher:
                await eventually(lambda: watcher.members)
                views = []
                watcher.subscribe(lambda: views.append(watcher.members))
                await asyncio.sleep(3)
                return views

        return asyncio.run(watch())

    async with joined(settings, lease_s=2):
        views = asyncio.get_running_loop().run_in_executor(None, ever_missing)
        time.sleep(3.2)
        assert await views == []


async def test_a_frozen_member_expires_and_returns_when_it_wakes_and_a_killed_one_goes(settings):
    async with membership_of(settings, lease_s=2) as watcher:
        with member_process(settings, lease_s=2) as process:
            await eventually(lambda: watcher.members)
            before = dict(watcher.members)
            process.send_signal(signal.SIGSTOP)
            await eventually(lambda: not watcher.members)
            process.send_signal(signal.SIGCONT)
            await eventually(lambda: watcher.members == before)
        await eventually(lambda: not watcher.members)


async def test_the_run_directory_drops_a_killed_member_without_waiting_for_its_lease(runtime_folder):
    settings = Settings(cluster="killed")
    async with membership_of(settings, lease_s=300) as watcher:
        with member_process(settings, lease_s=300):
            await eventually(lambda: watcher.members)
        await eventually(lambda: not watcher.members)
    assert not list(runtime_folder.iterdir())


async def test_a_member_whose_run_directory_was_removed_registers_again():
    async with joined(Settings()) as (membership, member):
        await eventually(lambda: membership.members)
        run_directory("default").rename(run_directory("elsewhere"))
        await eventually((run_directory("default") / member.id).exists)
        assert run_directory("default").stat().st_mode & 0o777 == 0o700


def test_a_run_directory_that_others_can_enter_or_that_is_a_link_is_refused(runtime_folder):
    run_directory("open").mkdir()
    run_directory("open").chmod(0o755)
    (runtime_folder / "private").mkdir(mode=0o700)
    run_directory("link").symlink_to(runtime_folder / "private")
    for name in ("open", "link"):
        with pytest.raises(StartError, match="cannot use the run directory"):
            open_membership(Settings(cluster=name))


def test_a_run_directory_of_another_user_is_refused(monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    with pytest.raises(StartError, match="must belong to this user"):
        open_membership(Settings())


async def test_only_an_empty_and_unclaimed_cluster_can_be_claimed(runtime_folder):
    with claim_if_empty("default") as first, claim_if_empty("default") as second:
        assert (first, second) == (True, False)
    async with joined(Settings()) as (membership, _):
        await eventually(lambda: membership.members)
        with claim_if_empty("default") as claimed:
            assert not claimed
    assert not list(runtime_folder.iterdir())


def test_the_directory_of_a_killed_cluster_is_removed(runtime_folder):
    run_directory("dead").mkdir(mode=0o700)
    (run_directory("dead") / "decode-1").write_bytes(encode_record(decode_member()))
    os.utime(run_directory("dead"), (0, 0))
    remove_abandoned()
    assert not list(runtime_folder.iterdir())


@pytest.mark.parametrize("name", ["", "a/b", "a b", "x" * 129])
def test_a_cluster_name_that_is_no_file_name_is_refused(name):
    with pytest.raises(StartError, match="--cluster"):
        check_membership(Settings(cluster=name))


def test_a_record_of_version_1_reads_even_with_fields_from_the_future():
    member = decode_record(b'{"version": 1, "member": {"id": "decode-1", "state": "STATE_READY", "colour": 3}}')
    assert (member.id, member.state) == ("decode-1", STATE_READY)


@pytest.mark.parametrize(
    "record", [b"", b"\xff", b"[]", b'{"version": 2, "member": {}}', b'{"version": 1, "member": 3}', b"[" * 9999]
)
def test_an_unreadable_record_is_skipped_with_one_warning(record, caplog):
    reader, member = RecordReader(), decode_member()
    for _ in range(2):
        assert reader.read({"bad": record, member.id: encode_record(member)}) == {member.id: member}
    assert len(caplog.records) == 1
