"""A real cluster for tests: `baton up` on free ports, under a name of its own."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

BATON = (sys.executable, "-P", "-m", "baton")
READY_LINE = re.compile(r"Baton is ready at (\S+) \(gRPC at (\S+)\)")

# A new client costs 30 ms, which a poll would pay each time. No connection is kept, since tests replace gateways.
http = httpx.Client(
    timeout=240, trust_env=False, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0)
)


def wait_until(predicate, timeout_s=60.0):
    """Returns the first true result of `predicate()`."""
    deadline = time.monotonic() + timeout_s
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {predicate}"
        time.sleep(0.05)
    return result


def is_gone(process: psutil.Process):
    """An orphan stays a zombie in a container whose first process reaps nothing."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class RunningCluster:
    """`url` and `grpc_address` are set once it is ready. `process` is the supervisor."""

    def __init__(self, model, log_path, env, baton):
        self.model = str(model)
        self.name = f"test-{secrets.token_hex(4)}"
        self.url = self.grpc_address = self.process = None
        self.log_path = log_path
        # Tests run side by side, and threads that wait for each other waste a shared core.
        self._env = os.environ | {"BATON_THREADS": "1", "BATON_LOCAL_PREFILL": "fallback"} | (env or {})
        self._baton = baton
        self._started = []

    def log(self):
        return self.log_path.read_text(errors="replace")

    def cluster(self):
        return http.get(f"{self.url}/cluster", timeout=30).raise_for_status().json()

    def metric_families(self, kind):
        """Of the live "nodes" or "routers". The dead are targets too, until their leases end."""
        alive = {member["id"] for member in self.cluster()[kind]}
        groups = [
            group for group in http.get(f"{self.url}/metrics/targets").json() if group["labels"]["member"] in alive
        ]
        pages = [http.get(f"http://{group['targets'][0]}/metrics").text for group in groups]
        return [family for page in pages for family in text_string_to_metric_families(page)]

    def nodes(self, role=None):
        return [node for node in self.cluster()["nodes"] if role in (None, node["role"])]

    def wait_until(self, predicate, timeout_s=120.0):
        """Returns the first true result of `predicate()`. An HTTP failure inside it counts as false."""

        def attempt():
            assert self.process.poll() is None, "baton up has exited"
            with contextlib.suppress(httpx.HTTPError):
                return predicate()

        return wait_until(attempt, timeout_s)

    def wait_until_ready(self):
        self.url, self.grpc_address = self.wait_until(lambda: READY_LINE.search(self.log()), 280).groups()

    def start_part(self, command, *args):
        """Starts `baton COMMAND` in this cluster, with its MODEL and on a free port, and returns the process."""
        ports = {"gateway": ["--port=0"], "router": ["--grpc-port=0"], "up": ["--port=0", "--grpc-port=0"]}
        model = [] if command == "gateway" else [self.model]
        names = [f"--cluster={self.name}"] if self.name else []
        argv = [*self._baton, command, *model, *names, *ports.get(command, []), *map(str, args)]
        with self.log_path.open("ab") as log:
            process = subprocess.Popen(argv, env=self._env, cwd=self.log_path.parent, stdout=log, stderr=log)
        self._started.append(process)
        return process

    def stop(self):
        for process in reversed(self._started):  # the supervisor last, so that it tidies the run directory
            process.terminate()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextlib.contextmanager
def running_cluster(model, *flags, env=None, baton=BATON, named=True, wait=True):
    """`env` adds to the environment. With `named=False`, `baton up` picks the cluster's name itself."""
    with tempfile.TemporaryDirectory() as folder:
        cluster = RunningCluster(model, Path(folder, "cluster.log"), env, baton)
        if not named:
            cluster.name = None
        try:
            cluster.process = cluster.start_part("up", *flags)
            if wait:
                cluster.wait_until_ready()
            yield cluster
        finally:
            cluster.stop()
            print(cluster.log())  # pytest shows it if the test fails
