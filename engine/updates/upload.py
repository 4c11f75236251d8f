"""Stages a safetensors file that arrives in pieces."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from baton.engine.updates.layout import Spec
from baton.engine.updates.safetensors_format import LENGTH_BYTES, header_length, read_header
from baton.engine.updates.staging import Staged, Staging
from baton.models.config import ModelError

SOURCE = "the upload"


class Upload:
    """A wrong name or shape is refused as soon as the header is in. After a refusal, every call repeats it."""

    def __init__(self, begin: Callable[[list[Spec]], Staging]) -> None:
        self._begin = begin
        self._header = bytearray()
        self._staging: Staging | None = None
        self._awaited: deque[Spec] = deque()
        self._buffer: Tensor | None = None
        self._filled_bytes = 0
        self._refusal: str | None = None

    def write(self, data: bytes) -> None:
        if self._refusal:
            raise ModelError(self._refusal)
        rest = memoryview(data)
        try:
            while rest:
                rest = self._take_tensor(self._staging, rest) if self._staging else self._take_header(rest)
        except ModelError as error:
            self._end(str(error))
            raise

    def finish(self) -> Staged:
        staging, refusal = self._staging, self._refusal
        self.close()
        if staging is None:
            raise ModelError(refusal or f"{SOURCE} is truncated or is not a safetensors file: it ends in its header")
        if self._awaited:
            raise ModelError(f"{SOURCE} is truncated: it ends in tensor {self._awaited[0].name!r}")
        return staging.finish()

    def close(self) -> None:
        """Frees what has arrived."""
        self._end(f"{SOURCE} has ended")

    def _end(self, refusal: str) -> None:
        self._staging, self._buffer, self._refusal = None, None, self._refusal or refusal

    def _header_bytes(self) -> int:
        known = len(self._header) >= LENGTH_BYTES
        return LENGTH_BYTES + (header_length(bytes(self._header[:LENGTH_BYTES]), SOURCE) if known else 0)

    def _take_header(self, data: memoryview) -> memoryview:
        count = self._header_bytes() - len(self._header)
        self._header += data[:count]
        if len(self._header) == self._header_bytes():
            specs = read_header(bytes(self._header[LENGTH_BYTES:]), SOURCE)
            self._staging = self._begin(specs)
            self._awaited.extend(spec for spec in specs if spec.size_bytes)
        return data[count:]

    def _take_tensor(self, staging: Staging, data: memoryview) -> memoryview:
        if not self._awaited:
            raise ModelError(f"{SOURCE} goes on after its last tensor")
        spec = self._awaited[0]
        if self._buffer is None and staging.wants(spec):
            self._buffer = staging.buffer(spec)
        count = min(len(data), spec.size_bytes - self._filled_bytes)
        if self._buffer is not None:
            self._buffer.numpy().data[self._filled_bytes : self._filled_bytes + count] = data[:count]
        self._filled_bytes += count
        if self._filled_bytes == spec.size_bytes:
            if self._buffer is not None:
                staging.add(spec, self._buffer)
            self._awaited.popleft()
            self._buffer, self._filled_bytes = None, 0
        return data[count:]
