"""A node that spans hosts. The first serves, and each other only keeps its ranks running.

The hosts' top processes hold no model, so no step can delay the beats that they exchange.
"""

import logging
import signal
import ssl
import threading
import time
from contextlib import closing, suppress

from baton.cluster.addresses import is_loopback, listen, split_address
from baton.cluster.errors import StartError
from baton.cluster.model_files import model_digest
from baton.cluster.secret import cluster_secret
from baton.cluster.settings import Settings
from baton.cluster.tls import mutual_tls
from baton.engine.lora_flags import lora_enabled
from baton.engine.parallel.channel import Channel, Door, shut
from baton.engine.parallel.layout import Layout
from baton.node.rank_processes import WATCH_INTERVAL_S, RankProcesses
from baton.proto.ranks_pb2 import HostBeat, RankHello, RankWelcome

SILENCE_TIMEOUT_S = 5.0
# The flags from which every rank builds its shard and its steps. Any other is the host's own, or rank 0's alone.
SHARED_FLAGS = (
    *("tp_size", "pp_size", "ep_size", "nnodes", "dtype", "quantization", "kv_cache_dtype", "load_format"),
    *("json_model_override_args", "is_embedding", "deterministic", "context_length", "page_size"),
    *("chunked_prefill_size", "max_running_requests", "speculative_algorithm"),
    *("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
    *("max_lora_rank", "lora_target_modules", "max_loras_per_batch"),
)

log = logging.getLogger(__name__)


class OtherHosts:
    """The first host's view of them. It sends each one's ranks to `meeting_port`."""

    def __init__(self, settings: Settings, node_id: str, meeting_port: int) -> None:
        assert settings.dist_init_addr
        # Why the node must end, and whether a host has been told to stop.
        self.trouble = ""
        self.wants_drain = False
        self._terms = _terms(settings)
        self._missing = set(range(1, settings.nnodes))
        self._count = settings.nnodes - 1
        self._farewell = HostBeat()
        self._ended = threading.Event()
        door = _door(settings)
        self._listener = listen(*split_address(settings.dist_init_addr))
        self._arrivals = door.admit(self._listener, RankWelcome(port=meeting_port, node_id=node_id), self._refusal)
        self._links: list[threading.Thread] = []
        for _ in range(self._count):
            threading.Thread(target=self._keep_link, name="baton-host", daemon=True).start()
        log.info("waiting at %s for the node's other hosts", settings.dist_init_addr)

    def close(self, failure: str) -> None:
        """`failure` is empty after a drain."""
        shut(self._listener)
        self._farewell = HostBeat(failure=failure, stop=True)
        self._ended.set()
        for link in self._links:
            link.join(WATCH_INTERVAL_S)

    def _refusal(self, hello: RankHello) -> str:
        for name, own in self._terms.items():
            if (theirs := hello.terms.get(name)) != own:
                return f"{name} is {theirs} on host {hello.number}, but {own} on the first"
        if hello.number not in self._missing:
            return f"a host with --node-rank {hello.number} has joined already"
        self._missing.remove(hello.number)
        return ""

    def _keep_link(self) -> None:
        hello, channel = self._arrivals.get()
        self._links.append(threading.current_thread())
        if len(self._links) == self._count:
            shut(self._listener)  # a host that starts again then waits for this one to do so too
        with channel.socket as sock:
            sock.settimeout(SILENCE_TIMEOUT_S)
            try:
                while not self._ended.wait(WATCH_INTERVAL_S):
                    channel.write(HostBeat())
                    answer = channel.read(HostBeat)
                    self.trouble = self.trouble or answer.failure
                    self.wants_drain |= answer.stop
                channel.write(self._farewell)
            except OSError as error:
                self.trouble = self.trouble or f"host {hello.number} is lost ({error})"


def serve_other_host(settings: Settings, layout: Layout) -> str:
    """Runs this host's ranks until the node ends, and says why it did, unless it drained. A signal drains the node."""
    assert settings.dist_init_addr
    host, port = split_address(settings.dist_init_addr)
    stop = threading.Event()

    def on_signal(number: int, _: object) -> None:
        if stop.is_set():
            raise SystemExit(128 + number)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    if (joined := _join(settings, (host, port), stop)) is None:
        return ""
    channel, welcome = joined
    own = layout.ranks_on_host(settings.node_rank)
    log.info("running ranks %d to %d of %s", own[0], own[-1], welcome.node_id)
    with channel.socket as sock, closing(RankProcesses(settings, welcome.node_id, own, (host, welcome.port))) as ranks:
        sock.settimeout(SILENCE_TIMEOUT_S)
        trouble = ""
        try:
            while not (beat := channel.read(HostBeat)).stop:
                trouble = trouble or ranks.trouble()
                channel.write(HostBeat(failure=trouble, stop=stop.is_set()))
        except OSError as error:
            return trouble or f"the first host is lost ({error})"
        return beat.failure and (trouble or ranks.trouble() or beat.failure)


def _join(settings: Settings, address: tuple[str, int], stop: threading.Event) -> tuple[Channel, RankWelcome] | None:
    door, hello = _door(settings), RankHello(number=settings.node_rank, terms=_terms(settings))
    log.info("waiting for the node's first host at %s", settings.dist_init_addr)
    while not stop.is_set():
        with suppress(OSError):  # it has not started, or its name is not known yet
            try:
                return door.knock(address, hello)
            except ssl.SSLError as error:
                raise StartError(f"cannot join the node's first host over TLS: {error}") from error
        time.sleep(WATCH_INTERVAL_S)
    return None


def _door(settings: Settings) -> Door:
    assert settings.dist_init_addr
    if settings.cluster_secret is None and not is_loopback(split_address(settings.dist_init_addr)[0]):
        raise StartError(
            f"--dist-init-addr {settings.dist_init_addr} is beyond loopback, which needs a --cluster-secret"
        )
    if tls := mutual_tls(settings):
        log.warning("activations cross between the node's hosts outside TLS, since NCCL and Gloo have none")
    return Door("hosts", cluster_secret(settings), tls)


def _terms(settings: Settings) -> dict[str, str]:
    flags = {f"--{name.replace('_', '-')}": str(getattr(settings, name)) for name in SHARED_FLAGS}
    return flags | {
        "--enable-lora": str(lora_enabled(settings)),
        "the digest of config.json": model_digest(settings.model),
    }
