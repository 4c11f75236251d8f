"""What the dump flags mean, and the settings as a dump may show them."""

import re
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings
from baton.cluster.sizes import size_in_bytes

DEFAULT_SIZE = "1GB"
LEAST_BYTES = 10_000
URL_SETTINGS = ("etcd", "otlp_traces_endpoint")
_USER_AND_PASSWORD = re.compile(r"(^|://)(?:(?!://).)*@", re.S)
_QUERY = re.compile(r"\?.*", re.S)


def limit_bytes(settings: Settings) -> int:
    size = DEFAULT_SIZE if settings.dump_requests_size is None else settings.dump_requests_size
    return size_in_bytes("--dump-requests-size", size, LEAST_BYTES)


def check_dump_flags(settings: Settings) -> None:
    """Makes the folders, since a crash is too late to learn that one cannot be written."""
    limit_bytes(settings)
    if settings.dump_requests_size is not None and settings.dump_requests_folder is None:
        raise StartError("--dump-requests-size needs --dump-requests-folder")
    folders = {
        "--dump-requests-folder": settings.dump_requests_folder,
        "--crash-dump-folder": settings.crash_dump_folder,
    }
    for flag, folder in folders.items():
        if folder == "":
            raise StartError(f"{flag} needs the name of a folder")
        if folder is not None:
            try:
                Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise StartError(f"{flag} {folder!r} is not a folder that can be written: {error.strerror}") from None


def public_settings(settings: Settings) -> dict[str, Any]:
    shown: dict[str, Any] = {"model": settings.model}
    for field in fields(Settings):
        if "router" in field.metadata.get("commands", ()) and not field.metadata.get("secret"):
            value = getattr(settings, field.name)
            if isinstance(value, str) and (field.name in URL_SETTINGS or "://" in value):
                value = _QUERY.sub("", _USER_AND_PASSWORD.sub(r"\1", value))
            shown[field.name] = value
    return shown
