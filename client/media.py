"""An image or a clip as callers spell it. Neither this nor a router ever opens a path."""

import base64
import re

from baton.cluster.errors import RequestError
from baton.proto.media_pb2 import MediaInput, MediaKind

DATA_URL = re.compile(r"data:[^,]{0,200};\s*base64,", re.IGNORECASE)
WEB_URL = re.compile(r"https?://", re.IGNORECASE)
FROM_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


def media_input(kind: MediaKind, source: bytes | str, field: str) -> MediaInput:
    """`source` is the file, or its base64, a `data:` URL or an http or https URL."""
    if isinstance(source, bytes):
        return MediaInput(kind=kind, data=source)
    source = source.strip()
    if WEB_URL.match(source):
        return MediaInput(kind=kind, url=source)
    prefix = DATA_URL.match(source)
    digits = source[prefix.end() if prefix else 0 :].translate(FROM_URL_SAFE)
    try:
        return MediaInput(kind=kind, data=base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True))
    except ValueError:
        message = f"{field} must be base64, a base64 data: URL, or an http or https URL. A path is never read."
        raise RequestError(message, field) from None
