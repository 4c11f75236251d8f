"""A real etcd for tests, on free loopback ports."""

import contextlib
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import grpc
from aetcd.rpc import rpc_pb2, rpc_pb2_grpc

from baton.cluster.channels import open_etcd_channel
from tests.running import wait_until


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class EtcdServer:
    """One member. Its log is `folder/etcd.log`."""

    def __init__(self, folder: Path, port, peer_port, peers, flags, credentials):
        self.address = f"127.0.0.1:{port}"
        self.url = f"{'https' if credentials else 'http'}://{self.address}"
        self.process = None
        self._folder = folder
        self._credentials = credentials
        peer_url = f"http://127.0.0.1:{peer_port}"
        self._argv = [
            "etcd",
            f"--name={folder.name}",
            f"--data-dir={folder / 'data'}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster={peers}",
            "--heartbeat-interval=50",
            "--election-timeout=500",
            *flags,
        ]

    def start(self, empty=False):
        if empty:
            shutil.rmtree(self._folder / "data")
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "etcd.log").open("ab") as log:
            self.process = subprocess.Popen(self._argv, stdout=log, stderr=log)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def call(self, service, method, request, metadata=()):
        """Such as `call("KV", "Range", RangeRequest(...))`."""
        with open_etcd_channel(self.address, self._credentials) as channel:
            stub = getattr(rpc_pb2_grpc, f"{service}Stub")(channel)
            return getattr(stub, method)(request, timeout=10, metadata=metadata)

    def wait_until_ready(self):
        def has_leader():
            assert self.process.poll() is None, (self._folder / "etcd.log").read_text()
            with contextlib.suppress(grpc.RpcError):
                return self.call("Maintenance", "Status", rpc_pb2.StatusRequest()).leader

        wait_until(has_leader)


@contextlib.contextmanager
def etcd_servers(folder: Path, count=1, flags=(), credentials=None):
    """Yields the running members of one etcd cluster. With client `credentials`, and the flags for it, they use TLS."""
    ports = free_ports(2 * count)
    peers = ",".join(f"etcd{index}=http://127.0.0.1:{ports[count + index]}" for index in range(count))
    servers = [
        EtcdServer(folder / f"etcd{index}", ports[index], ports[count + index], peers, flags, credentials)
        for index in range(count)
    ]
    try:
        for server in servers:
            server.start()
        for server in servers:
            server.wait_until_ready()
        yield servers
    finally:
        for server in servers:
            server.kill()
