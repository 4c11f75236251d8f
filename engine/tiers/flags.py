"""What the tiers' flags mean, and which of them can be refused before a model loads."""

import re
from decimal import Decimal

from baton.cluster.errors import StartError

DEFAULT_STORE_SIZE = "10GB"
MOST_STORE_BYTES = 2**63 - 1
_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(e[-+]?\d{1,2})?\s*(?:([kmgtp])(i)?)?b?", re.I | re.A)


def parse_size(text: str) -> int:
    """Bytes. k, M, G, T and P are powers of 1000, and Ki, Mi and so on of 1024, in either case, with or without B."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise StartError(f"--kv-store-size must be a size such as 500GB, 10GiB or 1e9, not {text[:80]!r}")
    number, exponent, prefix, binary = match.groups("")
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    size_bytes = int(Decimal(number + exponent) * (1024 if binary else 1000) ** power)
    if not 0 < size_bytes <= MOST_STORE_BYTES:
        raise StartError(f"--kv-store-size must be from 1 to {MOST_STORE_BYTES} bytes, not {text!r}")
    return size_bytes


def check_tier_flags(host_tokens: int, store: str | None, store_size: str | None, page_size: int) -> None:
    if 0 < host_tokens < page_size:
        raise StartError(f"--kv-host-tokens {host_tokens} is less than one page of {page_size} tokens")
    if store == "":
        raise StartError("--kv-store needs the name of a folder")
    if store_size is not None:
        parse_size(store_size)
        if store is None:
            raise StartError("--kv-store-size needs --kv-store")
