"""Checks a request's files, fetches them and has workers encode them, within limits of time and size."""

import asyncio
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

import msgspec

from baton.cluster.errors import RequestError
from baton.cluster.model_files import has_tokenizer, read_json_object
from baton.cluster.settings import Settings
from baton.proto import inference_pb2 as pb
from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE, MediaInput
from baton.router.job_sizes import MAX_MEDIA_COPIES_BYTES
from baton.router.media.hosts import Hosts
from baton.router.media.inputs import KIND_NAMES, media_field, media_inputs
from baton.router.media.processor import BadFile, FileLimits, Processor, read_processor
from baton.router.media.recent import Recent
from baton.router.media.registry import PROCESSORS
from baton.router.media.worker import Encoded, File, Setup
from baton.router.media.workers import Workers

MIB = 2**20
# Of one request. With the longest prompt, each of the two fits in a message.
MAX_FILES_BYTES = 32 * MIB
MAX_TENSORS_BYTES = 128 * MIB
# Of all open requests, whose journals keep them. A file of a hundred bytes may be scaled up to ten megabytes.
MAX_HELD_BYTES = 2048 * MIB
MAX_RECENT_BYTES = 256 * MIB
# Requests that hold fetched files at once.
MAX_FETCHES = 32
DECODERS = {MEDIA_KIND_IMAGE: ("PIL",), MEDIA_KIND_AUDIO: ("soundfile", "scipy")}

Request = pb.GenerateRequest | pb.TokenizeRequest


class MediaPreparer:
    """`check` may be called from any thread, and the rest on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._max_count, self._timeout_s = settings.max_media_count, settings.media_timeout
        self._hosts = Hosts(settings.media_hosts)
        self._turns = asyncio.Semaphore(settings.media_workers)
        self._fetches = asyncio.Semaphore(MAX_FETCHES)
        self._recent = Recent(MAX_RECENT_BYTES)
        self._held: dict[Hashable, int] = {}
        folder = Path(settings.model)
        model_type = str(read_json_object(folder / "config.json").get("model_type"))
        form = PROCESSORS.get(model_type)
        self.processor = read_processor(folder, form) if form else None
        # Why it takes no media, though it may well serve text.
        self.obstacle = _obstacle(folder, self.processor) if form else f"this model ({model_type}) takes only text"
        if not self._max_count:
            self.obstacle = "--max-media-count is 0"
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
                if each.low_detail and each.kind != MEDIA_KIND_IMAGE:
                    raise BadFile("asks for low detail, which only an image has")
                if each.HasField("url"):
                    self._hosts.check(each.url)
                else:
                    room = _room_after(each.data, room)

    async def prepare(self, request: Request) -> list[Encoded]:
        """For a request that has passed `check`. Waiting for a turn is not timed. Cancelling stops the work."""
        if not (inputs := media_inputs(request)):
            return []
        field, clock = media_field(request), asyncio.get_running_loop().time
        salt = request.cache_salt if isinstance(request, pb.GenerateRequest) else ""
        try:
            # A slow host must not hold a worker's turn.
            async with self._fetches if any(each.HasField("url") for each in inputs) else nullcontext():
                async with asyncio.timeout_at(deadline := clock() + self._timeout_s):
                    files = await self._read(inputs, field)
                left_s = deadline - clock()
                async with self._turns, asyncio.timeout(left_s):
                    return await self._encode(inputs, files, salt, field)
        except TimeoutError:
            message = f"the media were not fetched and prepared within {self._timeout_s:g} s (--media-timeout)"
            raise RequestError(message, field, pb.ERROR_CODE_DEADLINE_EXCEEDED) from None
        except ConnectionError:
            message = "the process that decoded the media ended; see the router's log"
            raise RequestError(message, field, pb.ERROR_CODE_INTERNAL) from None

    def hold(self, holder: Hashable, encoded: Sequence[Encoded], copies: int) -> None:
        """Counts them against the router's memory until `release`."""
        # A larger one is about to be refused for good, so it should not hear that it may try again.
        size = min(copies * sum(len(each.tensors) for each in encoded), MAX_MEDIA_COPIES_BYTES)
        if self._held and sum(self._held.values()) + size > MAX_HELD_BYTES:
            message = f"this router's open requests hold their limit of {MAX_HELD_BYTES // MIB} MiB of images and audio"
            raise RequestError(message, code=pb.ERROR_CODE_OVERLOADED)
        self._held[holder] = size

    def release(self, holder: Hashable) -> None:
        self._held.pop(holder, None)

    def close(self) -> None:
        self._workers.close()

    async def _read(self, inputs: Sequence[MediaInput], field: str) -> list[File]:
        files, room = [], MAX_FILES_BYTES
        for index, each in enumerate(inputs):
            with _naming(each, index, field):
                data = await self._hosts.fetch(each.url, room) if each.HasField("url") else each.data
                room = _room_after(data, room)
                files.append(File(data, each.low_detail))
        return files

    async def _encode(self, inputs: Sequence[MediaInput], files: list[File], salt: str, field: str) -> list[Encoded]:
        encoded, room = [], MAX_TENSORS_BYTES
        for index, (each, file) in enumerate(zip(inputs, files, strict=True)):
            # With the salt, or the time taken would tell one tenant what another has sent.
            key = (await asyncio.to_thread(sha256, file.data)).digest(), file.low_detail, salt
            encoded.append(done := self._recent.get(key) or await self._workers.encode(file))
            with _naming(each, index, field):
                if done.fault:
                    raise BadFile(done.fault)
                if (room := room - len(done.tensors)) < 0:
                    limit = f"{MAX_TENSORS_BYTES // MIB} MiB of media at the model's size"
                    raise BadFile(f"takes the request past {limit}; send fewer, or images at low detail")
            self._recent.add(key, done)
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
