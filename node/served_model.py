"""What a node's decisions ask of its model."""

from threading import Event
from typing import Protocol

from baton.proto.cluster_pb2 import Memory
from baton.proto.model_pb2 import GetWeightsRequest, GetWeightsResponse, JoinGroup, UpdateWeights
from baton.proto.node_pb2 import Peer


class ChangeError(Exception):
    """Something could not be staged, fetched or changed. The node serves what it did before."""

    def __init__(self, message: str, out_of_reach: bool = False) -> None:
        super().__init__(message)
        # As in `NodeAnswer`.
        self.out_of_reach = out_of_reach


class Staged(Protocol):
    """Weights that have been read and checked. Peers can fetch them until they are closed."""

    @property
    def digest(self) -> str: ...

    @property
    def whole(self) -> bool:
        """If not, the other tensors are those that the node held when it staged these."""

    def close(self) -> None: ...


class Upload(Protocol):
    def write(self, data: bytes) -> None: ...

    def finish(self) -> Staged: ...

    def close(self) -> None:
        """Gives up. After `finish`, it does nothing."""


class ReadAdapter(Protocol):
    @property
    def digest(self) -> str: ...


class ServedModel(Protocol):
    """Any call may raise `ChangeError`, but for those that say so."""

    # As in `Capacity`.
    max_adapters: int
    adapter_slots: int

    # These may be slow, and are called off the step loop, as are those of `Staged` and `Upload`.

    def stage(self, weights_id: str, update: UpdateWeights) -> Staged:
        """From any source but an upload."""

    def begin_upload(self, weights_id: str) -> Upload: ...

    def fetch_weights(self, weights_id: str, peer: Peer, cancelled: Event) -> Staged:
        """What the peer has staged or serves under this id."""

    def read_adapter(self, path: str) -> ReadAdapter: ...

    def fetch_adapter(self, digest: str, peer: Peer, cancelled: Event) -> ReadAdapter: ...

    def read_weights(self, request: GetWeightsRequest) -> GetWeightsResponse:
        """With no `weight_version`."""

    def join_group(self, group: JoinGroup) -> None: ...

    def leave_group(self, name: str) -> None: ...

    # These are called on the step loop.

    @property
    def serves_peers(self) -> bool:
        """Whether a peer is fetching weights or an adapter from here."""

    @property
    def released(self) -> Memory: ...

    def set_released(self, released: Memory) -> None:
        """With no job, room or step left."""

    def apply(self, weights_id: str, staged: Staged) -> None:
        """With no job or step left. An error here ends the node, whose weights would be a mixture."""

    def add_adapter(self, adapter: ReadAdapter) -> None:
        """This and the next two cannot fail."""

    def drop_adapter(self, digest: str) -> None: ...

    def pin_adapters(self, digests: set[str]) -> None: ...
