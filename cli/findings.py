"""What `baton doctor` has to say about one thing."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "fault", "skipped"]
    detail: str
    # What to do about it, unless it is ok.
    fix: str = ""
