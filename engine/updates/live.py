"""The weights of a model that is serving.

Staging reads an update, checks it and turns it into what a start would have made of it. It raises ModelError with the
cause, and changes nothing. `apply` then only copies, and has no reason left to fail.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.engine.updates.cuda import stage_mapped
from baton.engine.updates.folder import check_config, stage_files
from baton.engine.updates.groups import Group
from baton.engine.updates.layout import Layout, Spec, read_spec
from baton.engine.updates.marks import RowSums, digest, mark
from baton.engine.updates.safetensors_format import write_header
from baton.engine.updates.staging import Staged, Staging, Workbench
from baton.engine.updates.upload import Upload
from baton.kernels.fp8 import FP8
from baton.models.bert import BertConfig
from baton.models.config import ModelError
from baton.models.places import Place, scale_of
from baton.models.registry import Architecture
from baton.models.weights import Weights
from baton.proto.model_pb2 import CudaTensors, GetWeightsResponse, TensorSpec

EXPORT_PIECE_BYTES = 2**20
DEFAULT_READ_ROWS = 100
MAX_READ_NUMBERS = 2**22


class LiveWeights:
    """`apply` belongs on the step thread. The rest may take seconds, and runs on any other."""

    def __init__(
        self,
        weights: Weights,
        places: Mapping[str, Place],
        architecture: Architecture | BertConfig,
        overrides: Mapping[str, Any],
        is_embedding: bool,
    ) -> None:
        """`places` are those of the whole model, whichever ranks hold it."""
        self.device = weights.device
        # Held while the model's tensors are read off the step thread, written or moved.
        self.lock = threading.RLock()
        self._fp8 = weights.fp8
        self._narrow_format = weights.narrow_format
        self._layout = Layout(places, weights.tied, architecture.tensor_name)
        self._bench = Workbench(self._layout, weights.dtype, weights.device)
        self._check_config = partial(
            check_config, architecture=architecture, overrides=overrides, is_embedding=is_embedding
        )
        # Taken when first needed, so that a start does not pay for them.
        self._marks: dict[str, bytes] = {}
        self._updates = 0

    def stage_folder(self, path: str | Path) -> Staged:
        folder = Path(path)
        try:
            if not (path and folder.is_dir()):
                raise ModelError(f"{str(path)!r} is not a folder on the node")
            self._check_config(folder)
            return stage_files(folder, self._layout, self._fp8, self._begin)
        except OSError as error:
            raise ModelError(f"cannot read {error.filename or folder}: {error.strerror}") from error

    def begin_upload(self) -> Upload:
        return Upload(self._begin)

    def stage_cuda(self, tensors: CudaTensors) -> Staged:
        """Raises OutOfReach if they are not on this node's GPU."""
        return stage_mapped(tensors, self.device, partial(self._begin, on_device=True))

    def stage_broadcast(self, group: Group, specs: Sequence[TensorSpec]) -> Staged:
        return group.stage([read_spec(spec.name, spec.dtype, spec.shape) for spec in specs], self._begin)

    @torch.inference_mode()
    def apply(self, staged: Staged) -> None:
        """Call it with no step in flight. It returns once the copies are done."""
        with self.lock:
            assert staged.tensors, "a closed update is never applied"
            for name, tensor in staged.tensors.items():
                place = self._layout.places[name]
                if tensor.dtype == place.dtype:
                    place.write(0, tensor)
                    continue
                for part, start, rows in self._bench.served(name, tensor):
                    self._layout.places[part].write(start, rows)
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()
            self._marks |= staged.marks
            self._updates += 1

    def digest(self) -> str:
        """Of the tensors that are served. Equal tensors give an equal digest, however and wherever they arrived."""
        return digest(self._marks_of(self._layout.places))

    def read(self, name: str, rows: int) -> GetWeightsResponse:
        """The first `rows` of a tensor, as the model computes with it."""
        if (own_name := self._layout.own_name(name)) is None:
            raise ModelError(f"the model does not keep tensor {name[:80]!r}")
        place = self._layout.place(own_name)
        shape = torch.Size((min(rows or DEFAULT_READ_ROWS, place.shape[0]), *place.shape[1:]))
        if shape.numel() > MAX_READ_NUMBERS:
            raise ModelError(f"truncate_size asks for {shape.numel()} numbers, and the most is {MAX_READ_NUMBERS}")
        with self.lock, self._bench.aside():
            values = place.read(0, shape[0]).cpu().float()
            if place.dtype == FP8:
                values *= self._layout.places[scale_of(own_name)].read(0, shape[0]).cpu()
            return GetWeightsResponse(shape=shape, data=values.numpy().tobytes())

    def export(self, staged: Staged | None, whole: bool = True) -> Iterator[bytes]:
        """The model as `staged` would leave it, as a safetensors file. Unless `whole`, only the staged tensors."""
        places, updates = self._layout.places, self._updates
        names = list(staged.marks if staged and not whole else places)
        yield write_header(Spec(name, places[name].dtype, places[name].shape) for name in names)
        for name in names:
            for start, stop in self._bench.cuts(places[name].shape):
                with self.lock, self._bench.aside():
                    if staged and staged.tensors and name in staged.marks:
                        rows = self._staged_rows(staged, name, start, stop)
                    elif (staged and not staged.tensors) or updates != self._updates:
                        raise ModelError("the weights changed while they were being sent")
                    else:
                        rows = places[name].read(start, stop)
                    data = rows.to("cpu", copy=True).view(torch.uint8).flatten().numpy()
                for offset in range(0, len(data), EXPORT_PIECE_BYTES):
                    yield data[offset : offset + EXPORT_PIECE_BYTES].tobytes()

    def _staged_rows(self, staged: Staged, name: str, start: int, stop: int) -> Tensor:
        # The scales of a trainer's wide tensor are worked out anew each time.
        source = name if name in staged.tensors else self._layout.scaled[name]
        rows = staged.tensors[source][start:stop]
        if source == name and rows.dtype == self._layout.places[name].dtype:
            return rows
        return torch.cat([piece for part, _, piece in self._bench.served(source, rows) if part == name])

    def _begin(self, specs: list[Spec], on_device: bool = False) -> Staging:
        if self._narrow_format:
            raise ModelError(f"weights in {self._narrow_format} cannot be updated; start the nodes from the new ones")
        return Staging(self._bench, self._marks_of, self.lock, specs, on_device)

    def _marks_of(self, names: Iterable[str]) -> dict[str, bytes]:
        names, row_sums = list(names), RowSums()
        for name in names:
            with self.lock:
                if name not in self._marks:
                    self._marks[name] = self._take_mark(name, row_sums)
        with self.lock:
            return {name: self._marks[name] for name in names}

    def _take_mark(self, name: str, row_sums: RowSums) -> bytes:
        place, bench = self._layout.places[name], self._bench
        with bench.aside():
            return mark(row_sums(place.read(start, stop)) for start, stop in bench.cuts(place.shape))
