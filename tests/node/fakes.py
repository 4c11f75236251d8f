"""A `ServedModel` whose weights are a dict of plain values, and whose folders and peers are entries of an `Outside`."""

import json
from dataclasses import dataclass, field

from baton.node.served_model import ChangeError
from baton.proto.cluster_pb2 import Memory
from baton.proto.model_pb2 import GetWeightsResponse


def digest_of(tensors):
    return json.dumps(tensors, sort_keys=True)


@dataclass
class Outside:
    """By path: a dict of tensors, or an adapter's digest. By node id: its `FakeModel`, while it can be reached."""

    folders: dict = field(default_factory=dict)
    models: dict = field(default_factory=dict)


@dataclass
class FakeAdapter:
    digest: str


class FakeStaged:
    def __init__(self, model, weights_id, tensors):
        if not tensors.keys() <= model.tensors.keys():
            raise ChangeError("no such tensor")
        self.tensors, self.closed = dict(tensors), False
        self.whole = tensors.keys() == model.tensors.keys()
        self.digest = digest_of(model.tensors | tensors)
        model.staged[weights_id] = self

    def close(self):
        self.closed = True


class FakeUpload:
    """Takes the JSON of some tensors."""

    def __init__(self, model, weights_id):
        self._model, self._weights_id, self._data = model, weights_id, b""

    def write(self, data):
        self._data += data

    def finish(self):
        try:
            return FakeStaged(self._model, self._weights_id, json.loads(self._data))
        except ValueError as error:
            raise ChangeError("the file is truncated") from error

    def close(self):
        self._data = b""


class FakeModel:
    """A `cuda_ipc` update reads the folder that its `gpu` names, and a broadcast the one that its group does."""

    serves_peers = False

    def __init__(self, outside, tensors, max_adapters=4, adapter_slots=3):
        self.outside, self.tensors, self.weights_id = outside, dict(tensors), ""
        self.max_adapters, self.adapter_slots = max_adapters, adapter_slots
        self.staged, self.adapters, self.pinned, self.groups = {}, set(), set(), set()
        self.released, self.memory_error = Memory(), ""

    def stage(self, weights_id, update):
        if update.HasField("broadcast") and update.broadcast.group_name not in self.groups:
            raise ChangeError("it is in no such group", out_of_reach=True)
        path = update.model_path or update.cuda_ipc.gpu or update.broadcast.group_name
        return FakeStaged(self, weights_id, self._read(path))

    def begin_upload(self, weights_id):
        return FakeUpload(self, weights_id)

    def fetch_weights(self, weights_id, peer, cancelled):
        other = self._reach(peer)
        if (staged := other.staged.get(weights_id)) and not staged.closed:
            return FakeStaged(self, weights_id, other.tensors | staged.tensors)
        if other.weights_id != weights_id:
            raise ChangeError("it does not hold them")
        return FakeStaged(self, weights_id, other.tensors)

    def read_adapter(self, path):
        return FakeAdapter(self._read(path))

    def fetch_adapter(self, digest, peer, cancelled):
        if digest not in self._reach(peer).adapters:
            raise ChangeError("it does not hold it")
        return FakeAdapter(digest)

    def read_weights(self, request):
        return GetWeightsResponse(data=str(self.tensors[request.name]).encode())

    def join_group(self, group):
        self.groups.add(group.group_name)

    def leave_group(self, name):
        self.groups.discard(name)

    def set_released(self, released):
        if self.memory_error:
            raise ChangeError(self.memory_error)
        self.released = Memory(kv_cache=released.kv_cache, weights=released.weights)

    def apply(self, weights_id, staged):
        assert not staged.closed
        self.tensors, self.weights_id = self.tensors | staged.tensors, weights_id

    def add_adapter(self, adapter):
        self.adapters.add(adapter.digest)

    def drop_adapter(self, digest):
        self.adapters.remove(digest)

    def pin_adapters(self, digests):
        assert digests <= self.adapters
        self.pinned = digests

    def _read(self, path):
        if path not in self.outside.folders:
            raise ChangeError(f"{path} does not exist")
        return self.outside.folders[path]

    def _reach(self, peer):
        if peer.id not in self.outside.models:
            raise ChangeError("connection refused")
        return self.outside.models[peer.id]
