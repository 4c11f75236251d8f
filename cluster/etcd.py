"""Membership in etcd: a leased key for each member under /baton/<cluster>/members/, and a watch on them all.

A node watches only its own key, or the traffic would grow with the square of the cluster's size.

We talk to one endpoint at a time. Any failure ends that connection, and the next one, to the next endpoint, starts
from nothing: log in, renew or replace the lease, put our record, list, and watch from the list's revision.
"""

import contextlib
import logging
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from aetcd.rpc import kv_pb2, rpc_pb2, rpc_pb2_grpc

from baton.cluster.channels import open_etcd_channel
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

LEASE_S = 8
CALL_TIMEOUT_S = 2.0
# All members together write their loads about this often at most.
LOAD_WRITES_PER_S = 50
DEFAULT_PORT = 2379
URL = re.compile(r"(?:(?P<scheme>https?)://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>[0-9]{1,5}))?/?")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EtcdAccess:
    addresses: tuple[str, ...]
    credentials: grpc.ChannelCredentials | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)


def etcd_access(settings: Settings) -> EtcdAccess:
    """Checks the --etcd flags and reads their files."""
    urls = []
    for number, text in enumerate((settings.etcd or "").split(","), 1):
        if not (url := URL.fullmatch(text.strip())) or int(url["port"] or 0) > 65535:
            # Not quoted, since it may hold a password.
            raise StartError(f"--etcd: URL {number} is not http://HOST[:PORT] or https://HOST[:PORT]")
        urls.append(url)
    secure = {url["scheme"] == "https" for url in urls}
    files = {"--etcd-ca": settings.etcd_ca, "--etcd-key": settings.etcd_key, "--etcd-cert": settings.etcd_cert}
    if len(secure) > 1:
        raise StartError("--etcd mixes http and https URLs")
    if secure == {False} and any(files.values()):
        raise StartError("--etcd-ca, --etcd-cert and --etcd-key need https URLs in --etcd")
    if bool(settings.etcd_cert) != bool(settings.etcd_key):
        raise StartError("--etcd-cert and --etcd-key go together")
    if bool(settings.etcd_user) != bool(settings.etcd_password):
        raise StartError("--etcd-user and --etcd-password go together")
    pems = [_read_pem(flag, path) if path else None for flag, path in files.items()]
    return EtcdAccess(
        tuple(f"{url['host']}:{url['port'] or DEFAULT_PORT}" for url in urls),
        grpc.ssl_channel_credentials(*pems) if secure == {True} else None,
        settings.etcd_user,
        settings.etcd_password,
    )


def _read_pem(flag: str, path: str) -> bytes:
    try:
        pem = Path(path).read_bytes()
    except OSError as error:
        raise StartError(f"{flag}: cannot read {path!r}: {error.strerror}") from error
    if b"-----BEGIN " not in pem:
        raise StartError(f"{flag}: {path!r} is not a PEM file")
    return pem


class _Connection:
    """The calls that we make to one endpoint. All but the watch have a deadline."""

    def __init__(self, address: str, access: EtcdAccess) -> None:
        self._channel = open_etcd_channel(address, access.credentials)
        self._kv = rpc_pb2_grpc.KVStub(self._channel)
        self._leases = rpc_pb2_grpc.LeaseStub(self._channel)
        # Without this, a member that has lost its quorum keeps a watch open and silent.
        self._metadata = [("hasleader", "true")]

    def _call(self, method: Callable[..., Any], request: Any) -> Any:
        return method(request, timeout=CALL_TIMEOUT_S, metadata=self._metadata)

    def log_in(self, user: str, password: str | None) -> None:
        request = rpc_pb2.AuthenticateRequest(name=user, password=password)
        self._metadata.append(("token", self._call(rpc_pb2_grpc.AuthStub(self._channel).Authenticate, request).token))

    def grant(self, lease_s: int) -> int:
        # Our own id: an etcd that restarts empty must never give one member the lease that another remembers.
        request = rpc_pb2.LeaseGrantRequest(TTL=lease_s, ID=secrets.randbits(62) + 1)
        return self._call(self._leases.LeaseGrant, request).ID

    def renew(self, lease: int) -> bool:
        """False if the lease is gone, which etcd reports as a TTL of 0 and no error."""
        replies = self._call(self._leases.LeaseKeepAlive, iter([rpc_pb2.LeaseKeepAliveRequest(ID=lease)]))
        return any(reply.TTL > 0 for reply in list(replies))

    def revoke(self, lease: int) -> None:
        self._call(self._leases.LeaseRevoke, rpc_pb2.LeaseRevokeRequest(ID=lease))

    def put(self, key: bytes, value: bytes, lease: int) -> None:
        self._call(self._kv.Put, rpc_pb2.PutRequest(key=key, value=value, lease=lease))

    def list_prefix(self, prefix: bytes) -> Any:
        return self._call(self._kv.Range, rpc_pb2.RangeRequest(key=prefix, range_end=_prefix_end(prefix)))

    def count_prefix(self, prefix: bytes) -> int:
        request = rpc_pb2.RangeRequest(key=prefix, range_end=_prefix_end(prefix), count_only=True, serializable=True)
        return self._call(self._kv.Range, request).count

    def watch_prefix(self, prefix: bytes, revision: int) -> Iterator[Any]:
        """etcd keeps sending after our side of the stream has ended."""
        create = rpc_pb2.WatchCreateRequest(key=prefix, range_end=_prefix_end(prefix), start_revision=revision)
        requests = iter([rpc_pb2.WatchRequest(create_request=create)])
        return rpc_pb2_grpc.WatchStub(self._channel).Watch(requests, metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()


def _prefix_end(prefix: bytes) -> bytes:
    return prefix[:-1] + bytes([prefix[-1] + 1])


class EtcdStore:
    period_s = 1.0

    def __init__(self, access: EtcdAccess, cluster: str, lease_s: int = LEASE_S, sees_others: bool = True) -> None:
        self.load_period_s = 0.0
        self._access = access
        self._sees_others = sees_others
        self._prefix = f"/baton/{cluster}/members/".encode()
        self._lease_s = lease_s
        self._endpoint = 0
        self._connection: _Connection | None = None
        self._watcher: threading.Thread | None = None
        self._lease: int | None = None
        self._stored: tuple[str, bytes] | None = None
        self._lock = threading.Lock()  # the watcher shares the two tables below
        self._records: dict[str, bytes] = {}
        # Members that vanished while we could not watch, and when we give up on each. After an empty restart they
        # are alive and about to register again, and dropping them at once would stop the cluster from serving.
        self._missing_until: dict[str, float] = {}

    def sync(self, own: tuple[str, bytes] | None, on_view: Callable[[dict[str, bytes]], None]) -> None:
        if own is None and not self._sees_others:
            return on_view({})
        failures = {}
        # A connection that worked until now gets a second chance: its token may just have expired.
        for _ in range(len(self._access.addresses) + (self._connection is not None)):
            address = self._access.addresses[self._endpoint]
            try:
                return self._sync_with(address, own, on_view)
            except grpc.RpcError as error:
                failures[address] = f"{address} ({' '.join(str(error.details()).split())})"
                self._disconnect()
                self._endpoint = (self._endpoint + 1) % len(self._access.addresses)
        raise ConnectionError(f"cannot use etcd at {', '.join(failures.values())}")

    def close(self) -> None:
        for _ in range(2 if self._lease is not None else 0):  # the second try has a new login
            with contextlib.suppress(grpc.RpcError):  # failing that, the lease runs out
                self._connect(self._access.addresses[self._endpoint]).revoke(self._lease or 0)
                break
            self._disconnect()
        self._disconnect()

    def _sync_with(
        self, address: str, own: tuple[str, bytes] | None, on_view: Callable[[dict[str, bytes]], None]
    ) -> None:
        if self._watcher is not None and not self._watcher.is_alive():
            self._disconnect()
        connection = self._connect(address)
        if own is not None:
            self._publish(connection, own)
        if self._watcher is None:
            prefix = self._prefix + (own[0].encode() if own and not self._sees_others else b"")
            replies = connection.watch_prefix(prefix, self._list(connection, prefix, on_view) + 1)
            self._watcher = threading.Thread(target=self._watch, args=(replies, on_view), name="etcd", daemon=True)
            self._watcher.start()
        elif own is None:
            connection.list_prefix(self._prefix + b"/")  # with no lease to renew, only a call finds a frozen member
        self._drop_missing(on_view)

    def _connect(self, address: str) -> _Connection:
        if self._connection is None:
            self._connection = _Connection(address, self._access)
            if self._access.user:
                self._connection.log_in(self._access.user, self._access.password)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        if self._watcher is not None:
            self._watcher.join()
        self._connection = self._watcher = self._stored = None

    def _publish(self, connection: _Connection, own: tuple[str, bytes]) -> None:
        if self._lease is not None and not connection.renew(self._lease):
            log.warning("our lease in etcd is gone; registering again")
            self._lease = None
        if self._lease is None:
            self._lease, self._stored = connection.grant(self._lease_s), None
        name, record = own
        if own != self._stored or name not in self._records:
            connection.put(self._prefix + name.encode(), record, self._lease)
            self._stored = own
            self.load_period_s = connection.count_prefix(self._prefix) / LOAD_WRITES_PER_S

    def _list(self, connection: _Connection, prefix: bytes, on_view: Callable[[dict[str, bytes]], None]) -> int:
        listing = connection.list_prefix(prefix)
        listed = {self._name(entry.key): entry.value for entry in listing.kvs}
        with self._lock:
            deadline = time.monotonic() + self._lease_s
            missing = self._records.keys() - listed.keys()
            self._missing_until = {name: self._missing_until.get(name, deadline) for name in missing}
            self._records |= listed
            on_view(dict(self._records))
        return listing.header.revision

    def _watch(self, replies: Iterator[Any], on_view: Callable[[dict[str, bytes]], None]) -> None:
        """Ends at any break, a compaction included, and the next sync lists again."""
        with contextlib.suppress(grpc.RpcError):
            for reply in replies:
                if reply.canceled or reply.compact_revision:
                    return
                with self._lock:
                    for event in reply.events:
                        name = self._name(event.kv.key)
                        self._missing_until.pop(name, None)
                        if event.type == kv_pb2.Event.DELETE:
                            self._records.pop(name, None)
                        else:
                            self._records[name] = event.kv.value
                    on_view(dict(self._records))

    def _drop_missing(self, on_view: Callable[[dict[str, bytes]], None]) -> None:
        with self._lock:
            overdue = [name for name, deadline in self._missing_until.items() if deadline < time.monotonic()]
            for name in overdue:
                del self._missing_until[name], self._records[name]
            if overdue:
                on_view(dict(self._records))

    def _name(self, key: bytes) -> str:
        return key.removeprefix(self._prefix).decode(errors="replace")
