"""Images and audio in a body: OpenAI's content parts, and SGLang's `image_data` and `audio_data`."""

from collections.abc import Callable
from typing import Any, ClassVar

from baton.client.media import media_input
from baton.cluster.errors import RequestError
from baton.gateway.fields import Fields, Neutral
from baton.gateway.reply import Json
from baton.proto.inference_pb2 import Chat
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE, MediaInput, MediaKind

Source = str | dict[str, Any]


class Url(Fields):
    url: str
    detail: str | None = None


class Clip(Fields):
    data: str

    # The file says what it is.
    ignored: ClassVar[frozenset[str]] = frozenset({"format"})


class Part(Fields):
    # vLLM's `uuid` stands in for a hash of the file, and here the hash is always taken.
    ignored: ClassVar[frozenset[str]] = frozenset({"type", "cache_control", "prompt_cache_breakpoint", "uuid"})


class ImagePart(Part):
    image_url: Source
    detail: str | None = None

    unsupported: ClassVar[Neutral] = {"file_id": (), "modalities": ("image", "multi-images")}


class AudioUrlPart(Part):
    audio_url: Source


class AudioPart(Part):
    input_audio: dict[str, Any]


def read_source(kind: MediaKind, source: Any, path: str, detail: str | None = None) -> MediaInput:
    if not isinstance(source, str | dict):
        raise RequestError(f"{path} must hold strings, or objects with a url.", path)
    given = Url(url=source) if isinstance(source, str) else Url.parse(source, path)
    return media_input(kind, given.url, path, given.detail or detail)


def refuse_processor_options(chat: Chat, options: Any) -> None:
    """vLLM's `mm_processor_kwargs` mean nothing to a chat of text."""
    if options and any(message.media for message in chat.messages):
        advice = "the model's own processor files decide, and an image's detail may be low"
        raise RequestError(f"mm_processor_kwargs is not supported: {advice}.", "mm_processor_kwargs")


def _image(part: Json, path: str) -> MediaInput:
    image = ImagePart.parse(part, path)
    return read_source(MEDIA_KIND_IMAGE, image.image_url, f"{path}.image_url", image.detail)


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
