"""What the tiers' flags mean, and which of them can be refused before a model loads."""

from baton.cluster.errors import StartError
from baton.cluster.sizes import size_in_bytes

DEFAULT_STORE_SIZE = "10GB"


def parse_size(text: str) -> int:
    return size_in_bytes("--kv-store-size", text)


def check_tier_flags(host_tokens: int, store: str | None, store_size: str | None, page_size: int) -> None:
    if 0 < host_tokens < page_size:
        raise StartError(f"--kv-host-tokens {host_tokens} is less than one page of {page_size} tokens")
    if store == "":
        raise StartError("--kv-store needs the name of a folder")
    if store_size is not None:
        parse_size(store_size)
        if store is None:
            raise StartError("--kv-store-size needs --kv-store")
