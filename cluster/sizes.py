"""Sizes in bytes, as flags spell them."""

import re
from decimal import Decimal

from baton.cluster.errors import StartError

MOST_BYTES = 2**63 - 1
_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(e[-+]?\d{1,2})?\s*(?:([kmgtp])(i)?)?b?", re.I | re.A)


def size_in_bytes(flag: str, text: str, least_bytes: int = 1) -> int:
    """k, M, G, T and P are powers of 1000, and Ki, Mi and so on of 1024, in either case, with or without B."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise StartError(f"{flag} must be a size such as 500GB, 10GiB or 1e9, not {text[:80]!r}")
    number, exponent, prefix, binary = match.groups("")
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    size_bytes = int(Decimal(number + exponent) * (1024 if binary else 1000) ** power)
    if not least_bytes <= size_bytes <= MOST_BYTES:
        raise StartError(f"{flag} must be from {least_bytes} to {MOST_BYTES} bytes, not {text!r}")
    return size_bytes
