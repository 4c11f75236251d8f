"""Stands in for a trainer: holds all of a model's tensors, and sends them to a cluster in each way."""

import shutil
from pathlib import Path
from typing import Any

import httpx
import torch
from google.protobuf.json_format import MessageToDict
from safetensors.torch import load_file

from baton.client.trainer import cuda_tensors, safetensors_pieces
from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.engine.device import pick_device, pick_dtype
from baton.engine.planning import architecture_of, check_checkpoint
from baton.models.checkpoint import RandomWeights, weight_files

OPTIONS = {"running_requests": "continue"}


class Trainer:
    def __init__(self, settings: Settings, http: httpx.Client) -> None:
        check_checkpoint(settings)
        self.device = pick_device(settings.device)
        self._http = http
        self._folder = Path(settings.model).resolve()
        self._tensors: dict[str, torch.Tensor] = {}
        try:
            self._load(settings)
        except torch.OutOfMemoryError as error:
            raise StartError(
                f"{self.device} has no room for a trainer; start the nodes with fewer --kv-tokens"
            ) from error

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def save(self, folder: Path) -> None:
        """`from_disk` then names this folder."""
        shutil.copy(self._folder / "config.json", folder)
        with (folder / "model.safetensors").open("wb") as file:
            file.writelines(safetensors_pieces(self._tensors))
        self._folder = folder

    def by_cuda_ipc(self) -> None:
        self._post("tensor", json={"cuda_ipc": MessageToDict(cuda_tensors(self._tensors)), **OPTIONS})

    def from_disk(self) -> None:
        self._post("disk", json={"model_path": str(self._folder), **OPTIONS})

    def by_upload(self) -> None:
        headers = {"content-type": "application/octet-stream"}
        self._post("tensor", content=safetensors_pieces(self._tensors), params=OPTIONS, headers=headers)

    def _load(self, settings: Settings) -> None:
        if settings.load_format != "dummy":
            for path in weight_files(self._folder):
                self._tensors |= load_file(path, str(self.device))
            return
        dtype = pick_dtype(settings.dtype, self.device)
        for name, shape in architecture_of(settings).tensor_shapes().items():
            self._tensors[name] = torch.empty(shape, dtype=dtype, device=self.device)
            RandomWeights().fill(name, self._tensors[name])

    def _post(self, source: str, **request: Any) -> None:
        response = self._http.post(f"/update_weights_from_{source}", timeout=None, **request)
        if not response.is_success:
            raise StartError(f"{response.url.path} answered {response.status_code}: {response.text[:500]}")
