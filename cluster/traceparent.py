"""W3C's `traceparent`, which names a request's trace and the span that it continues."""

import re

HEADER = "traceparent"
# A later version may add fields, and ff is no version. Neither id may be all zeros.
FORM = re.compile(r"(?!ff)([0-9a-f]{2})-((?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-|\Z)")


def checked(traceparent: str) -> str:
    """In version 00's form, or empty if it is malformed."""
    match = FORM.match(traceparent)
    return f"00-{match[2]}" if match and not (match[1] == "00" and match[3]) else ""


def trace_id(traceparent: str) -> str:
    return checked(traceparent)[3:35]
