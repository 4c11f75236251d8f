"""What a model's processor is: the same results as Transformers' of that name, with neither it nor torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Protocol

import msgspec
import numpy as np

from baton.cluster.errors import StartError
from baton.cluster.model_files import read_json_object
from baton.proto.media_pb2 import MEDIA_KIND_IMAGE, MediaKind

if TYPE_CHECKING:
    from PIL.Image import Image

Positive = Annotated[int, msgspec.Meta(ge=1)]
Resampling = Annotated[int, msgspec.Meta(ge=0, le=5)]
PerChannel = float | tuple[float, float, float]


class BadFile(Exception):
    """The message goes on from the file's name, as in "is empty"."""


@dataclass(frozen=True)
class FileLimits:
    """The flags of the same names."""

    max_image_pixels: int
    max_audio_seconds: float


class Processed(NamedTuple):
    # For `Media.tensors` and `Media.grid`.
    tensors: dict[str, np.ndarray]
    grid: tuple[int, ...]
    # What takes the placeholder's place. The placeholders in it are the positions that the encoder fills.
    expansion: str


class Processor(Protocol):
    kind: ClassVar[MediaKind]
    placeholder: ClassVar[str]

    def process(self, data: bytes, limits: FileLimits, low_detail: bool) -> Processed:
        """Raises BadFile. Only a worker calls this, so only a worker imports the decoders."""


class ImageProcessor(msgspec.Struct, kw_only=True, frozen=True):
    """The fields are those of the processor's files."""

    kind: ClassVar[MediaKind] = MEDIA_KIND_IMAGE

    do_rescale: bool = True
    rescale_factor: Annotated[float, msgspec.Meta(gt=0)] = 1 / 255
    do_normalize: bool = True
    image_mean: PerChannel = 0.5
    image_std: PerChannel = 0.5

    def process(self, data: bytes, limits: FileLimits, low_detail: bool) -> Processed:
        from baton.router.media.images import read_image

        return self.process_image(read_image(data, limits.max_image_pixels), low_detail)

    def process_image(self, image: "Image", low_detail: bool) -> Processed:
        raise NotImplementedError

    def tensors(self, tiles: "list[Image]") -> dict[str, np.ndarray]:
        """The node normalises them, since bytes are a quarter of the size."""
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        scale = self.rescale_factor if self.do_rescale else 1.0
        return {
            "pixels": np.stack([np.asarray(tile) for tile in tiles]),
            "mean": (np.broadcast_to(mean, 3) / scale).astype(np.float32),
            "std": (np.broadcast_to(std, 3) / scale).astype(np.float32),
        }


def read_processor(folder: Path, form: type[Processor]) -> Processor | None:
    """None if the folder has no such files. Transformers 5 nests in one file what earlier releases kept in two."""

    def read(name: str) -> dict[str, Any]:
        return read_json_object(folder / name) if (folder / name).is_file() else {}

    outer = read("processor_config.json")
    inner = outer.get("image_processor") or outer.get("feature_extractor") or read("preprocessor_config.json")
    if not inner:
        return None
    try:
        fields = outer | msgspec.convert(inner, dict[str, Any])
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, form)
    except msgspec.ValidationError as error:
        raise StartError(f"the processor's config in {folder} cannot be served: {error}") from error
