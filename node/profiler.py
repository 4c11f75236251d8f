"""torch's profiler around a node's steps, from the call that starts it to a trace in the profile folder."""

import gzip
import logging
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# torch.profiler wraps this one, and first imports torch's compiler, which would stop the steps for seconds.
from torch.autograd.profiler import profile

from baton.cluster.errors import RequestError
from baton.proto.admin_pb2 import StartProfile

LONGEST_S = 300.0
# A trace grows with steps times layers: on a CPU, each takes 25 kB of JSON and holds the node up for 1 ms at the end.
MOST_LAYER_STEPS = 8192
# Python's stacks make that several times as much.
STACK_FACTOR = 4
# A profile with no `num_steps` takes this part of the most.
DEFAULT_DIVISOR = 4
MAX_PATH_CHARS = 1024
PREFIX = re.compile(r"(\w[\w.-]{0,63})?", re.ASCII)

Json = dict[str, Any]

log = logging.getLogger(__name__)


@dataclass
class _Recording:
    profiler: profile
    path: Path
    first_step: int
    most_steps: int
    # None until it begins.
    deadline: float | None = None


class Profiler:
    """`on_step_thread` runs a function on the thread that computes the steps, since a profile covers only its own."""

    def __init__(
        self,
        node_id: str,
        folder: str | None,
        layers: int,
        on_gpu: bool,
        on_step_thread: Callable[[Callable[[], None]], None],
    ) -> None:
        self._node_id = node_id
        self._folder = Path(folder).expanduser().resolve() if folder else None
        self._layers = layers
        self._on_gpu = on_gpu
        self._on_step_thread = on_step_thread
        self._writer = ThreadPoolExecutor(1, "baton-trace")
        self._recording: _Recording | None = None
        # The last one's outcome, until `stop` has handed it out.
        self._written: Future[Json] | None = None
        self._writing: Future[Json] | None = None

    @property
    def active(self) -> bool:
        return self._recording is not None

    def start(self, call: StartProfile, step: int, now: float) -> Json:
        """`step` counts the steps that have been launched."""
        if self._recording:
            raise RequestError("it is profiling already; call stop_profile first")
        if self._writing and not self._writing.done():
            raise RequestError("it is still writing the last trace")
        most_steps = MOST_LAYER_STEPS // self._layers // (STACK_FACTOR if call.with_stack else 1)
        if call.num_steps > most_steps:
            raise RequestError(f"num_steps can be at most {most_steps} for this model and these options")
        profiler = self._new_profiler(call)
        steps = call.num_steps or max(1, most_steps // DEFAULT_DIVISOR)
        recording = _Recording(profiler, self._new_path(call), step + call.start_step, steps)
        self._recording, self._written = recording, None
        if not call.start_step:
            self._begin(recording, now)
        return {"path": str(recording.path), "num_steps": recording.most_steps}

    def follow(self, step: int, now: float) -> None:
        """Call it between steps, while `active`."""
        recording = self._recording
        assert recording is not None
        if recording.deadline is None:
            if step >= recording.first_step:
                try:
                    self._begin(recording, now)
                except RequestError as error:
                    self._written = Future()
                    self._written.set_exception(error)
        elif step >= recording.first_step + recording.most_steps:
            self._finish(recording, step, "num_steps")
        elif now >= recording.deadline:
            self._finish(recording, step, "time")

    def stop(self, step: int) -> Future[Json]:
        if self._recording and self._recording.deadline is None:
            self._recording = None
            raise RequestError("the profile had not reached its start_step, so there is no trace")
        if self._recording:
            self._finish(self._recording, step, "stop_profile")
        written, self._written = self._written, None
        if written is None:
            raise RequestError("it is not profiling; call start_profile first")
        return written

    def _begin(self, recording: _Recording, now: float) -> None:
        try:
            if self._writing is None:
                with profile(use_kineto=True):  # its first use must be on the thread that imported torch
                    pass
            self._on_step_thread(recording.profiler.__enter__)
        except RuntimeError as error:
            self._recording = None
            raise RequestError(f"torch's profiler cannot start: {error}") from error
        recording.deadline = now + LONGEST_S

    def _finish(self, recording: _Recording, step: int, stopped_by: str) -> None:
        self._recording = None
        self._on_step_thread(lambda: recording.profiler.__exit__(None, None, None))
        outcome = {"steps": step - recording.first_step, "stopped_by": stopped_by}
        self._written = self._writing = self._writer.submit(lambda: _write(recording) | outcome)

    def _new_profiler(self, call: StartProfile) -> profile:
        names = set(call.activities) or {"CPU", "GPU"}
        if others := names - {"CPU", "GPU", "MEM"}:
            raise RequestError(f"activities may hold CPU, GPU and MEM, but not {min(others)[:50]!r}")
        if names == {"GPU"} and not self._on_gpu:
            raise RequestError("activities holds only GPU, and the node computes on a CPU")
        return profile(
            use_kineto=True,
            use_cpu=bool(names - {"GPU"}),
            use_device="cuda" if "GPU" in names and self._on_gpu else None,
            profile_memory="MEM" in names,
            with_stack=call.with_stack,
            record_shapes=call.record_shapes,
        )

    def _new_path(self, call: StartProfile) -> Path:
        if not PREFIX.fullmatch(call.profile_prefix):
            raise RequestError("profile_prefix must be a letter or digit, and up to 63 of those, '.', '_' or '-'")
        if len(call.output_dir) > MAX_PATH_CHARS or not call.output_dir.isprintable():
            raise RequestError(f"output_dir must be at most {MAX_PATH_CHARS} printable characters")
        try:
            root = self._folder = self._folder or Path(tempfile.mkdtemp(prefix="baton-profiles-")).resolve()
            folder = (root / call.output_dir).resolve()  # through any link
            if not folder.is_relative_to(root):
                raise RequestError(f"output_dir must lie within the node's --profile-folder, {root}")
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()  # better to hear it now than after the recording
        except (OSError, RuntimeError) as error:  # the latter for a loop of links
            raise RequestError(f"cannot write to output_dir within --profile-folder: {error}") from error
        parts = (call.profile_prefix, self._node_id, time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2))
        return folder / f"{'-'.join(filter(None, parts))}.trace.json.gz"


def _write(recording: _Recording) -> Json:
    try:
        with tempfile.TemporaryDirectory(dir=recording.path.parent) as folder:
            plain, packed = Path(folder, "trace.json"), Path(folder, recording.path.name)
            recording.profiler.export_chrome_trace(str(plain))
            with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as target:
                shutil.copyfileobj(source, target)
            packed.rename(recording.path)  # so that whoever waits for the file never sees a part of it
        size_bytes = recording.path.stat().st_size
    except (OSError, RuntimeError) as error:
        log.error("cannot write the trace %s: %s", recording.path, error)
        raise RequestError(f"cannot write {recording.path}: {error}") from error
    log.info("wrote the trace %s", recording.path)
    return {"path": str(recording.path), "bytes": size_bytes}
