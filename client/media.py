"""An image or a clip as callers spell it. Neither this nor a router ever opens a path."""

import base64
import re

from baton.cluster.errors import RequestError
from baton.proto.media_pb2 import MediaInput, MediaKind

DATA_URL = re.compile(r"data:[^,]{0,200};\s*base64,", re.IGNORECASE)
WEB_URL = re.compile(r"https?://", re.IGNORECASE)
FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# All but `low` give an image all the detail that the model's processor keeps.
DETAILS = ("auto", "low", "high", "original")


def media_input(kind: MediaKind, source: bytes | str, field: str, detail: str | None = None) -> MediaInput:
    """`source` is the file, or its base64, a `data:` URL or an http or https URL."""
    if detail is not None and detail not in DETAILS:
        raise RequestError(f"The detail of {field} must be one of {', '.join(DETAILS)}.", field)
    if isinstance(source, str) and WEB_URL.match(source := source.strip()):
        return MediaInput(kind=kind, url=source, low_detail=detail == "low")
    data = source if isinstance(source, bytes) else _decoded(source, field)
    return MediaInput(kind=kind, data=data, low_detail=detail == "low")


def _decoded(source: str, field: str) -> bytes:
    prefix = DATA_URL.match(source)
    try:
        # As bytes: translating a long string with one letter outside ASCII would hold the interpreter for seconds.
        digits = source[prefix.end() if prefix else 0 :].encode("ascii").translate(FROM_URL_SAFE, b" \t\r\n")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        message = f"{field} must be base64, a base64 data: URL, or an http or https URL. A path is never read."
        raise RequestError(message, field) from None
