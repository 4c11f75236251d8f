"""Images and audio in a body: OpenAI's content parts, and SGLang's `image_data` and `audio_data`."""

from collections.abc import Callable
from typing import Any, ClassVar

from baton.client.media import media_input
from baton.gateway.fields import Fields, Neutral, convert
from baton.gateway.reply import Json
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE, MediaInput, MediaKind

# The model sees every image in all the detail that its processor keeps.
DETAILS = ("auto", "high", "original")

Source = str | dict[str, Any]


class Url(Fields):
    url: str

    unsupported: ClassVar[Neutral] = {"detail": DETAILS}


class Clip(Fields):
    data: str

    # The file says what it is.
    ignored: ClassVar[frozenset[str]] = frozenset({"format"})


class Part(Fields):
    # vLLM's `uuid` stands in for a hash of the file, and here the hash is always taken.
    ignored: ClassVar[frozenset[str]] = frozenset({"type", "cache_control", "prompt_cache_breakpoint", "uuid"})


class ImagePart(Part):
    image_url: Source

    unsupported: ClassVar[Neutral] = {"detail": DETAILS, "file_id": (), "modalities": ("image", "multi-images")}


class AudioUrlPart(Part):
    audio_url: Source


class AudioPart(Part):
    input_audio: dict[str, Any]


def read_source(kind: MediaKind, source: Any, path: str) -> MediaInput:
    source = convert(source, Source, path)
    return media_input(kind, source if isinstance(source, str) else Url.parse(source, path).url, path)


def _image(part: Json, path: str) -> MediaInput:
    return read_source(MEDIA_KIND_IMAGE, ImagePart.parse(part, path).image_url, f"{path}.image_url")


def _audio_url(part: Json, path: str) -> MediaInput:
    return read_source(MEDIA_KIND_AUDIO, AudioUrlPart.parse(part, path).audio_url, f"{path}.audio_url")


def _audio(part: Json, path: str) -> MediaInput:
    clip = Clip.parse(AudioPart.parse(part, path).input_audio, f"{path}.input_audio")
    return media_input(MEDIA_KIND_AUDIO, clip.data, f"{path}.input_audio.data")


# By a part's `type`.
PART_READERS: dict[str, Callable[[Json, str], MediaInput]] = {
    "image_url": _image,
    "input_image": _image,
    "audio_url": _audio_url,
    "input_audio": _audio,
}
