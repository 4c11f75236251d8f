"""The loaded model as a `ServedModel`: its weights, adapters and memory, and their way to and from peers."""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from threading import Event

from baton.bootstrap import model_transfer
from baton.bootstrap.greeter import Greeter
from baton.bootstrap.room import PairingError, TransferError
from baton.cluster.errors import StartError
from baton.engine.adapters import Adapters, HostAdapter
from baton.engine.lending import LendingError
from baton.engine.loading import LoadedModel
from baton.engine.updates import staging, upload
from baton.engine.updates.cuda import OutOfReach
from baton.engine.updates.groups import Groups
from baton.models.config import ModelError
from baton.node.lending import Lending
from baton.node.served_model import ChangeError, ReadAdapter, Staged, Upload
from baton.proto.bootstrap_pb2 import ModelRequest
from baton.proto.cluster_pb2 import Adapter, Memory
from baton.proto.model_pb2 import GetWeightsRequest, GetWeightsResponse, JoinGroup, UpdateWeights
from baton.proto.node_pb2 import Peer

log = logging.getLogger(__name__)


@contextmanager
def _as_change_error() -> Iterator[None]:
    try:
        yield
    except (ModelError, LendingError, OSError, PairingError, TransferError) as error:
        raise ChangeError(str(error), out_of_reach=isinstance(error, OutOfReach)) from error


@dataclass(eq=False)
class _Offer:
    """Staged weights, which peers find in `offers` until they are closed."""

    staged: staging.Staged
    offers: "dict[_Offer, str]"

    @property
    def digest(self) -> str:
        return self.staged.digest

    @property
    def whole(self) -> bool:
        return self.staged.whole

    def close(self) -> None:
        self.offers.pop(self, None)
        self.staged.close()


@dataclass
class _Upload:
    upload: upload.Upload
    offer: Callable[[staging.Staged], Staged]

    @_as_change_error()
    def write(self, data: bytes) -> None:
        self.upload.write(data)

    @_as_change_error()
    def finish(self) -> Staged:
        return self.offer(self.upload.finish())

    def close(self) -> None:
        self.upload.close()


class LiveModel:
    def __init__(
        self, model: LoadedModel, lending: Lending, greeter: Greeter, max_adapters: int, excuse: Callable[[str], None]
    ) -> None:
        """`excuse` hears what is about to hold the step loop up."""
        self.max_adapters = max_adapters if model.adapters else 0
        self.adapter_slots = model.adapters.slots.count if model.adapters else 0
        self._model = model
        self._weights = model.weights
        self._groups = Groups(model.weights.device)
        self._lending = lending
        self._greeter = greeter
        self._excuse = excuse
        self._weights_id = ""
        # Each with its id.
        self._offers: dict[_Offer, str] = {}
        # One entry for each peer that is being served.
        self._exports: list[None] = []

    def load_adapters(self, names_and_paths: list[tuple[str, str]]) -> list[Adapter]:
        """Those that a node starts with. Raises `StartError`."""
        records = []
        for name, path in names_and_paths:
            try:
                self.add_adapter(adapter := self.read_adapter(path))
            except ChangeError as error:
                raise StartError(f"cannot load adapter {name!r} of --lora-paths: {error}") from error
            records.append(Adapter(name=name, digest=adapter.digest, path=path))
        return records

    @_as_change_error()
    def stage(self, weights_id: str, update: UpdateWeights) -> Staged:
        match update.WhichOneof("source"):
            case "model_path":
                return self._offer(weights_id, self._weights.stage_folder(update.model_path))
            case "cuda_ipc":
                return self._offer(weights_id, self._weights.stage_cuda(update.cuda_ipc))
            case "broadcast":
                group = self._groups.get(update.broadcast.group_name)
                return self._offer(weights_id, self._weights.stage_broadcast(group, update.broadcast.tensors))
        raise ChangeError("the update names no source that it knows")

    def begin_upload(self, weights_id: str) -> Upload:
        return _Upload(self._weights.begin_upload(), partial(self._offer, weights_id))

    def fetch_weights(self, weights_id: str, peer: Peer, cancelled: Event) -> Staged:
        with closing(self.begin_upload(weights_id)) as arriving:
            self._fetch(peer, ModelRequest(weights=weights_id, base=self._fingerprint), cancelled, arriving.write)
            return arriving.finish()

    @_as_change_error()
    def read_adapter(self, path: str) -> ReadAdapter:
        return self._adapters.read(path)

    @_as_change_error()
    def fetch_adapter(self, digest: str, peer: Peer, cancelled: Event) -> ReadAdapter:
        adapters, pieces = self._adapters, list[bytes]()
        self._fetch(peer, ModelRequest(adapter=digest), cancelled, pieces.append)
        return adapters.read_bytes(b"".join(pieces))

    @_as_change_error()
    def read_weights(self, request: GetWeightsRequest) -> GetWeightsResponse:
        return self._weights.read(request.name, request.truncate_size)

    @_as_change_error()
    def join_group(self, group: JoinGroup) -> None:
        self._groups.join(group)

    def leave_group(self, name: str) -> None:
        if not self._groups.leave(name):
            raise ChangeError(f"it is in no group {name[:80]!r}", out_of_reach=True)

    def export(self, request: ModelRequest) -> Generator[bytes, None, None]:
        """As `model_transfer.Export`, for the thread of a peer's connection."""
        self._exports.append(None)
        try:
            yield from [self._held_adapter(request.adapter).to_bytes()] if request.adapter else self._export(request)
        except (ModelError, ChangeError) as error:
            raise TransferError(str(error)) from error
        finally:
            self._exports.pop()

    @property
    def serves_peers(self) -> bool:
        return bool(self._exports)

    @property
    def released(self) -> Memory:
        return self._lending.released

    @_as_change_error()
    def set_released(self, released: Memory) -> None:
        self._excuse("releasing or resuming memory")
        with self._weights.lock:  # a peer may be reading them
            self._lending.release(released)
            self._lending.resume(Memory(kv_cache=not released.kv_cache, weights=not released.weights))

    def apply(self, weights_id: str, staged: Staged) -> None:
        assert isinstance(staged, _Offer)
        self._excuse("applying new weights")
        start = time.monotonic()
        self._model.on_step_thread(partial(self._weights.apply, staged.staged))
        self._weights_id = weights_id
        log.info("copying the new weights into place took %.3f s", time.monotonic() - start)

    def add_adapter(self, adapter: ReadAdapter) -> None:
        assert isinstance(adapter, HostAdapter)
        self._adapters.add(adapter)

    def drop_adapter(self, digest: str) -> None:
        self._adapters.drop(digest)

    def pin_adapters(self, digests: set[str]) -> None:
        self._adapters.set_pinned(digests)

    @property
    def _adapters(self) -> Adapters:
        if self._model.adapters is None:
            raise ChangeError("it was started without --enable-lora")
        return self._model.adapters

    @property
    def _fingerprint(self) -> str:
        return self._weights_id or self._model.weights_digest

    def _offer(self, weights_id: str, staged: staging.Staged) -> Staged:
        offer = _Offer(staged, self._offers)
        self._offers[offer] = weights_id
        return offer

    def _held_adapter(self, digest: str) -> HostAdapter:
        try:
            return self._adapters.get(digest)
        except KeyError:
            raise ChangeError("it does not hold the adapter") from None

    def _export(self, request: ModelRequest) -> Iterator[bytes]:
        if request.weights == self._weights_id:
            return self._weights.export(None)
        for offer, weights_id in self._offers.copy().items():
            if weights_id == request.weights:
                return self._weights.export(offer.staged, whole=request.base != self._fingerprint)
        raise ChangeError("it does not hold the weights")

    @_as_change_error()
    def _fetch(self, peer: Peer, request: ModelRequest, cancelled: Event, take: Callable[[bytes], None]) -> None:
        with closing(model_transfer.fetch(self._greeter, peer, request)) as pieces:
            for data in pieces:
                if cancelled.is_set():
                    raise ChangeError("it is no longer wanted")
                take(data)
