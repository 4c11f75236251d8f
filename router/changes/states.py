"""What a change may ask for, the state that it leads to, and when a node has made it. No I/O happens here."""

import json
from collections.abc import Mapping

from baton.cluster.errors import RequestError
from baton.proto import cluster_pb2 as cluster
from baton.proto.cluster_pb2 import Capacity, Member, Memory, ModelState, Pause
from baton.proto.model_pb2 import ChangeModelRequest, JoinGroup, LoadAdapter, UpdateWeights
from baton.router.changes.wanted import LORA_IS_OFF, Wanted

# Names and paths ride in every process's record.
MAX_NAME_CHARS = 256
MAX_PATH_CHARS = 1024
# Of all names and paths, as JSON. A node's record has them twice, and must stay under a mebibyte.
MAX_LISTED_BYTES = 256 << 10
MAX_TENSORS = 65536
MAX_WORLD_SIZE = 4096
MAX_CALL_BYTES = 16 << 20


def check_change(change: ChangeModelRequest, model_name: str) -> None:
    """All that holds whatever the cluster's state."""
    kind = change.WhichOneof("change")
    if kind in (None, "data"):
        raise RequestError("the first message must name a change that this router knows", "change")
    if change.ByteSize() > MAX_CALL_BYTES:
        raise RequestError(f"{kind} is larger than {MAX_CALL_BYTES} bytes", kind)
    if kind == "update_weights":
        _check_update(change.update_weights)
    elif kind == "load_adapter":
        _check_adapter(change.load_adapter, model_name)
    elif kind == "unload_adapter":
        check_text("name", change.unload_adapter.name)
    elif kind == "pause_generation" and change.pause_generation.mode not in Pause.Mode.values():
        raise RequestError("mode must be abort, in_place or retract", "mode")
    elif kind == "join_group":
        _check_group(change.join_group)
    elif kind == "leave_group":
        check_text("group_name", change.leave_group.group_name)


def check_text(field: str, text: str, most_chars: int = MAX_NAME_CHARS) -> None:
    if not (0 < len(text) <= most_chars and text.isprintable()):
        raise RequestError(f"{field} must be 1 to {most_chars} printable characters", field)


def check_fits(change: ChangeModelRequest, wanted: Wanted, capacities: Mapping[str, Capacity]) -> None:
    """What depends on the wanted state, and on the nodes by id."""
    if change.HasField("unload_adapter") and change.unload_adapter.name not in wanted.adapters:
        raise wanted.unknown_adapter(change.unload_adapter.name, "name")
    has_aborted = wanted.state.HasField("pause") and wanted.state.pause.mode == Pause.MODE_ABORT
    if change.update_weights.running == cluster.RUNNING_FINISH and wanted.hold and not has_aborted:
        raise RequestError(f"running requests cannot finish while {wanted.hold}; ask for abort or continue", "running")
    if not change.HasField("load_adapter"):
        return
    load = change.load_adapter
    others = [adapter for adapter in wanted.state.adapters if adapter.name != load.name]
    listed = [adapter.name + adapter.path for adapter in others] + [load.name + load.path]
    if len(json.dumps(listed)) > MAX_LISTED_BYTES:
        raise RequestError(f"the adapters' names and paths would take more than {MAX_LISTED_BYTES} bytes", "path")
    pinned = len({adapter.digest for adapter in others if adapter.pinned})
    for node_id, capacity in capacities.items():
        if not capacity.max_adapters:
            raise RequestError(f"{node_id}: {LORA_IS_OFF}")
        if len(others) >= capacity.max_adapters:
            raise RequestError(f"{len(others)} adapters are loaded, the limit of {node_id} (--max-loaded-loras)")
        if load.pinned and pinned + 1 >= capacity.adapter_slots:
            slots = f"{capacity.adapter_slots} slots (--max-loras-per-batch)"
            raise RequestError(f"one of the {slots} must stay free, and pins hold {pinned}", "pinned")


def next_state(wanted: Wanted, change: ChangeModelRequest, author: str, change_id: str, digest: str) -> ModelState:
    """`digest` is of what was staged."""
    state = ModelState()
    state.CopyFrom(wanted.state)
    state.generation, state.author = state.generation + 1, author
    match change.WhichOneof("change"):
        case "update_weights":
            update, number = change.update_weights, state.weights.number + 1
            running = update.running or cluster.RUNNING_FINISH
            if wanted.hold and running == cluster.RUNNING_FINISH:
                running = cluster.RUNNING_CONTINUE
            version = update.weight_version or str(number)
            weights = cluster.WeightVersion(
                id=change_id, version=version, digest=digest, path=update.model_path, running=running, number=number
            )
            state.weights.CopyFrom(weights)
        case "load_adapter":
            load = change.load_adapter
            _remove_adapter(state, load.name)
            state.adapters.add(name=load.name, digest=digest, path=load.path, pinned=load.pinned)
        case "unload_adapter":
            _remove_adapter(state, change.unload_adapter.name)
        case "pause_generation":
            state.pause.CopyFrom(Pause(mode=change.pause_generation.mode, since=state.generation))
        case "continue_generation":
            state.ClearField("pause")
        case "release_memory":
            state.released.MergeFrom(_parts(change.release_memory))
        case "resume_memory":
            for field, _ in _parts(change.resume_memory).ListFields():
                state.released.ClearField(field.name)
    return state


def has_lost(change: ChangeModelRequest, made: ModelState, latest: ModelState) -> bool:
    """Whether `latest` does not follow from `made`, as when two routers have each reached only some of the nodes."""
    if latest.generation == made.generation:
        return latest.author != made.author
    is_other = latest.weights.id != made.weights.id and latest.weights.number <= made.weights.number
    return is_other and change.HasField("update_weights")


def has_made(node: Member, change: ChangeModelRequest, made: ModelState, wanted: Wanted) -> bool:
    """Whether the node is done with the change that led to `made`, or with a later one that undid it.

    Its generation alone would keep a pause waiting behind an unload, which waits for a request that the pause holds.
    """
    holdings = node.holdings
    if node.wanted.generation < made.generation:
        return False
    if holdings.generation >= made.generation:
        return True
    match change.WhichOneof("change"):
        case "update_weights":
            return holdings.weights.number >= made.weights.number and holdings.weights.id != ""
        case "load_adapter":
            adapter = wanted.adapters.get(change.load_adapter.name)
            return adapter is None or any(held.digest == adapter.digest for held in holdings.adapters)
        case "unload_adapter":
            name = change.unload_adapter.name
            return all(held.name != name or held.digest in wanted.digests for held in holdings.adapters)
        case "release_memory" | "resume_memory":
            return holdings.released.ListFields() == wanted.state.released.ListFields()
    return (node.state != cluster.STATE_READY) == bool(wanted.hold) or node.state == cluster.STATE_DRAINING


def agreed_digest(digests: Mapping[str, str]) -> str:
    """Of what the nodes, by id, have staged."""
    (first, digest), *others = digests.items()
    for node_id, other in others:
        if other != digest:
            raise RequestError(f"{first} and {node_id} have read different tensors, so nothing was changed")
    return digest


def _parts(memory: Memory) -> Memory:
    return memory if memory.kv_cache or memory.weights else Memory(kv_cache=True, weights=True)


def _remove_adapter(state: ModelState, name: str) -> None:
    for adapter in [adapter for adapter in state.adapters if adapter.name == name]:
        state.adapters.remove(adapter)


def _check_update(update: UpdateWeights) -> None:
    source = update.WhichOneof("source")
    if source is None:
        raise RequestError("update_weights needs a source: model_path, safetensors, cuda_ipc or broadcast", "source")
    if update.weight_version:
        check_text("weight_version", update.weight_version)
    if update.running not in cluster.Running.values():
        raise RequestError("running must be finish, abort or continue", "running")
    if source == "model_path":
        check_text("model_path", update.model_path, MAX_PATH_CHARS)
    if source == "broadcast":
        check_text("group_name", update.broadcast.group_name)
    if source in ("broadcast", "cuda_ipc") and not 0 < len(getattr(update, source).tensors) <= MAX_TENSORS:
        raise RequestError(f"an update must have 1 to {MAX_TENSORS} tensors", "tensors")


def _check_adapter(load: LoadAdapter, model_name: str) -> None:
    check_text("name", load.name)
    check_text("path", load.path, MAX_PATH_CHARS)
    if load.name == model_name or load.name.startswith(f"{model_name}:"):
        raise RequestError(f"an adapter's name may not be {model_name!r}, nor start with {model_name + ':'!r}", "name")


def _check_group(group: JoinGroup) -> None:
    check_text("group_name", group.group_name)
    check_text("master_address", group.master_address)
    if not 0 < group.master_port < 65536:
        raise RequestError("master_port must be from 1 to 65535", "master_port")
    if not 2 <= group.world_size <= MAX_WORLD_SIZE:
        raise RequestError(f"world_size must be from 2 to {MAX_WORLD_SIZE}", "world_size")
    if not 0 < group.rank_offset < group.world_size:
        raise RequestError("rank_offset must be above 0, which is the trainer's, and below world_size", "rank_offset")
