"""The cluster under test: its processes, and what they say about themselves."""

import asyncio
import contextlib
import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from baton.bench.chaos.network import HUB, Network
from baton.cluster.errors import StartError
from baton.cluster.membership import Membership, open_membership
from baton.cluster.process import spawn
from baton.cluster.run_directory import run_directory
from baton.cluster.settings import Settings
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL, STATE_READY, Member

POLL_S = 0.05
START_TIMEOUT_S = 600.0
RECOVERY_TIMEOUT_S = 120.0
RELEASE_TIMEOUT_S = 10.0
PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)

# The arguments and environment that start a command with these settings.
CommandLine = Callable[[str, Settings], tuple[list[str], dict[str, str]]]


class Stuck(Exception):
    """The cluster did not get where it should have, so the run cannot go on."""


@dataclass(eq=False)
class Part:
    name: str
    role: str
    settings: Settings
    process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        assert self.process is not None
        return self.process.pid

    def has_exited(self) -> bool:
        """Leaves the process unreaped, so that its group's id cannot be reused before `bury`."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def bury(self) -> int:
        """Kills what is left of the part, and returns its exit status."""
        assert self.process is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        status, self.process = self.process.wait(), None
        return status


@dataclass(frozen=True)
class Blueprint:
    parts: list[Part]
    command_line: CommandLine
    # Where the parts' output is kept, if anywhere.
    log_path: Path | None


class Cluster:
    def __init__(
        self,
        parts: list[Part],
        launch: Callable[[Part], None],
        membership: Membership,
        session: aiohttp.ClientSession,
        network: Network | None,
    ) -> None:
        self.parts = parts
        self.launch = launch
        self.session = session
        self.network = network
        self.url = ""
        # The part whose end is expected.
        self.victim: Part | None = None
        self._membership = membership
        self._leaks: dict[str, int] = {}

    def of_role(self, role: str) -> list[Part]:
        return [part for part in self.parts if part.role == role]

    def ready_member(self, part: Part) -> Member | None:
        members = self._membership.members.values()
        return next((each for each in members if each.pid == part.pid and each.state == STATE_READY), None)

    async def until(
        self, what: str, holds: Callable[[], bool | Awaitable[bool]], timeout_s: float = RECOVERY_TIMEOUT_S
    ) -> None:
        deadline = time.monotonic() + timeout_s
        while True:
            self.check_alive()
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                if result if isinstance(result := holds(), bool) else await result:
                    return
            if time.monotonic() > deadline:
                raise Stuck(f"waited {timeout_s:g} s in vain for {what}")
            await asyncio.sleep(POLL_S)

    def check_alive(self) -> None:
        for part in self.parts:
            if part is not self.victim and part.has_exited():
                raise Stuck(f"{part.name} ended by itself, with status {part.bury()}")

    async def until_healthy(self, parts: list[Part], timeout_s: float = RECOVERY_TIMEOUT_S) -> None:
        """Until `parts` are ready, and every router that is has a stream to every node."""

        async def healthy() -> bool:
            if not all(self.ready_member(part) for part in parts):
                return False
            nodes = sum(each.role in (ROLE_PREFILL, ROLE_DECODE) for each in self._membership.members.values())
            return all(router["baton_router_nodes"] >= nodes for router in (await self.router_metrics()).values())

        await self.until(f"{', '.join(part.name for part in parts)} to be healthy", healthy, timeout_s)

    async def metrics(self, member: Member) -> dict[str, float]:
        async with self.session.get(f"http://{member.metrics_address}/metrics", timeout=PROBE_TIMEOUT) as response:
            families = text_string_to_metric_families(await response.text())
        return {sample.name: sample.value for family in families for sample in family.samples if not sample.labels}

    async def router_metrics(self) -> dict[str, dict[str, float]]:
        """Of the routers that are ready, by id."""
        members = [member for part in self.of_role("router") if (member := self.ready_member(part))]
        return {member.id: await self.metrics(member) for member in members}

    async def router_counts(self, *names: str) -> Counter[str]:
        """The sum of these counters, by router id."""
        metrics = await self.router_metrics()
        return Counter({router: int(sum(each[name] for name in names)) for router, each in metrics.items()})

    async def get(self, path: str) -> Any:
        async with self.session.get(self.url + path, timeout=PROBE_TIMEOUT, raise_for_status=True) as response:
            return await response.json()

    async def count_leaks(self) -> int:
        """Call with no request open. Returns the pages that any node, dead since or not, has been found to keep."""
        deadline = time.monotonic() + RELEASE_TIMEOUT_S
        while True:
            held = {node["id"]: node["kv_pages"]["in_use"] for node in (await self.get("/cluster"))["nodes"]}
            if not any(held.values()) or time.monotonic() > deadline:
                self._leaks |= held
                return sum(self._leaks.values())
            await asyncio.sleep(POLL_S)


@contextlib.asynccontextmanager
async def running(blueprint: Blueprint, with_network: bool) -> AsyncIterator[Cluster]:
    """A cluster that is ready. However the block ends, no process, namespace or file stays but the log."""
    name, parts = f"chaos-{secrets.token_hex(4)}", blueprint.parts
    network = Network(part.name for part in parts if part.role != "gateway") if with_network else None
    async with contextlib.AsyncExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-"))
        log_path = blueprint.log_path or Path(scratch, "log")
        log = stack.enter_context(_new_log(log_path))
        if network:
            stack.enter_context(network.built())
        membership = await stack.enter_async_context(open_membership(Settings(cluster=name)))
        connector = aiohttp.TCPConnector(limit=0)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector, read_bufsize=1 << 20))
        shared_env = {
            "BATON_CLUSTER_SECRET": secrets.token_hex(32),
            "TMPDIR": scratch,  # a part that is killed cannot tidy up
            "XDG_RUNTIME_DIR": str(run_directory(name).parent),
        }

        def launch(part: Part) -> None:
            place = HUB if part.role == "gateway" else part.name
            host = network.hosts[place] if network else "127.0.0.1"
            settings = replace(part.settings, cluster=name, host=host, port=0, grpc_port=0)
            argv, env = blueprint.command_line(part.role, settings)
            with network.inside(place) if network else contextlib.nullcontext():
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                part.process = spawn(argv, env=env | shared_env, start_new_session=True, **streams)

        stack.callback(lambda: [part.bury() for part in parts if part.process])
        cluster = Cluster(parts, launch, membership, session, network)
        await _start(cluster, log_path)
        yield cluster


def _new_log(path: Path) -> IO[bytes]:
    try:
        path.write_bytes(b"")
        return path.open("ab")
    except OSError as error:
        raise StartError(f"cannot write --log {path}: {error.strerror}") from error


async def _start(cluster: Cluster, log_path: Path) -> None:
    async def serves() -> bool:
        return bool(await cluster.get("/ready"))

    for part in cluster.parts:
        cluster.launch(part)
    try:
        await cluster.until_healthy(cluster.parts, START_TIMEOUT_S)
        gateway = cluster.ready_member(cluster.of_role("gateway")[0])
        assert gateway is not None
        cluster.url = f"http://{gateway.address}"
        await cluster.until("the gateway to be ready", serves)
    except Stuck as error:
        lines = log_path.read_text(errors="replace").splitlines()
        last_words = [line.removeprefix("baton: ") for line in lines if line.startswith("baton: ")]
        raise StartError(f"{error}: {last_words[0]}" if last_words else f"{error}; --log keeps its output") from None
