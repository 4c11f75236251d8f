"""Checks a request's files, fetches them and has workers encode them, within limits of time and size."""

import asyncio
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import msgspec

from baton.cluster.errors import RequestError
from baton.cluster.model_files import has_tokenizer, read_json_object
from baton.cluster.settings import Settings
from baton.proto import inference_pb2 as pb
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE, MediaInput
from baton.router.media.hosts import Hosts
from baton.router.media.inputs import KIND_NAMES, media_field, media_inputs
from baton.router.media.processor import BadFile, FileLimits, Processor, read_processor
from baton.router.media.registry import PROCESSORS
from baton.router.media.worker import Encoded, Setup
from baton.router.media.workers import Workers

MIB = 2**20
# Of one request. With the longest prompt, each of the two fits in a message.
MAX_FILES_BYTES = 32 * MIB
MAX_TENSORS_BYTES = 46 * MIB
# Of all open requests, whose journals keep them. A file of a hundred bytes may be scaled up to ten megabytes.
MAX_HELD_BYTES = 2048 * MIB
DECODERS = {MEDIA_KIND_IMAGE: ("PIL",), MEDIA_KIND_AUDIO: ("soundfile", "scipy")}

Request = pb.GenerateRequest | pb.TokenizeRequest


class MediaPreparer:
    """`check` may be called from any thread, and the rest on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._max_count, self._timeout_s = settings.max_media_count, settings.media_timeout
        self._hosts = Hosts(settings.media_hosts)
        self._turns = asyncio.Semaphore(settings.media_workers)
        self._held: dict[Hashable, int] = {}
        folder = Path(settings.model)
        model_type = str(read_json_object(folder / "config.json").get("model_type"))
        form = PROCESSORS.get(model_type)
        self.processor = read_processor(folder, form) if form else None
        # Why it takes no media, though it may well serve text.
        self.obstacle = _obstacle(folder, self.processor) if form else f"this model ({model_type}) takes only text"
        limits = FileLimits(settings.max_image_pixels, settings.max_audio_seconds)
        self._workers = Workers(Setup(model_type, msgspec.Raw(msgspec.json.encode(self.processor)), limits))

    def check(self, request: Request) -> None:
        """Refuses whatever can be refused without opening a file."""
        if not (inputs := media_inputs(request)):
            return
        field = media_field(request)
        if any(each.kind not in KIND_NAMES for each in inputs):
            raise RequestError("each of the media needs a kind, image or audio", field)
        if self.obstacle or self.processor is None:
            raise RequestError(f"{KIND_NAMES[inputs[0].kind]} input is not served: {self.obstacle}", field)
        if len(inputs) > self._max_count:
            limit = f"the limit is {self._max_count} (--max-media-count)"
            raise RequestError(f"the request has {len(inputs)} images and clips; {limit}", field)
        room = MAX_FILES_BYTES
        for index, each in enumerate(inputs):
            with _naming(each, index, field):
                if each.kind != self.processor.kind:
                    raise BadFile(f"is not served: this model takes text and {KIND_NAMES[self.processor.kind]} input")
                if each.HasField("url"):
                    self._hosts.check(each.url)
                else:
                    room = _room_after(each.data, room)

    async def prepare(self, request: Request) -> list[Encoded]:
        """For a request that has passed `check`. Its time runs from its turn on. Cancelling stops the work."""
        if not (inputs := media_inputs(request)):
            return []
        async with self._turns:
            try:
                async with asyncio.timeout(self._timeout_s):
                    return await self._encode(inputs, media_field(request))
            except TimeoutError:
                message = f"the media were not fetched and prepared within {self._timeout_s:g} s (--media-timeout)"
                raise RequestError(message, media_field(request), pb.ERROR_CODE_DEADLINE_EXCEEDED) from None

    def hold(self, holder: Hashable, encoded: Sequence[Encoded], copies: int) -> None:
        """Counts them against the router's memory until `release`."""
        size = copies * sum(len(each.tensors) for each in encoded)
        if self._held and sum(self._held.values()) + size > MAX_HELD_BYTES:
            message = f"this router's open requests hold their limit of {MAX_HELD_BYTES // MIB} MiB of images and audio"
            raise RequestError(message, code=pb.ERROR_CODE_OVERLOADED)
        self._held[holder] = size

    def release(self, holder: Hashable) -> None:
        self._held.pop(holder, None)

    def close(self) -> None:
        self._workers.close()

    async def _encode(self, inputs: Sequence[MediaInput], field: str) -> list[Encoded]:
        encoded: list[Encoded] = []
        room = MAX_FILES_BYTES
        for index, each in enumerate(inputs):
            with _naming(each, index, field):
                data = await self._hosts.fetch(each.url, room) if each.HasField("url") else each.data
                room = _room_after(data, room)
                encoded.append(await self._workers.encode(data))
                if fault := encoded[-1].fault:
                    raise BadFile(fault)
                if sum(len(done.tensors) for done in encoded) > MAX_TENSORS_BYTES:
                    raise BadFile(f"takes the request past {MAX_TENSORS_BYTES // MIB} MiB of media at the model's size")
        return encoded


def _obstacle(folder: Path, processor: Processor | None) -> str:
    if processor is None:
        return "the model's folder has no preprocessor_config.json"
    if not has_tokenizer(folder):
        return "the model's folder has no tokenizer"
    if not all(map(find_spec, DECODERS[processor.kind])):
        return "the router lacks the media extra: pip install 'baton-serve[media]'"
    return ""


def _room_after(data: bytes, room: int) -> int:
    if not data:
        raise BadFile("is empty")
    if len(data) > room:
        raise BadFile(f"takes the request's files past their limit of {MAX_FILES_BYTES // MIB} MiB")
    return room - len(data)


@contextmanager
def _naming(source: MediaInput, index: int, field: str) -> Iterator[None]:
    try:
        yield
    except BadFile as error:
        raise RequestError(f"{KIND_NAMES[source.kind]} {index + 1} {error}", field) from None
