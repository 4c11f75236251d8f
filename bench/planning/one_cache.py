"""The yardstick for routing: one cache that sees every prompt."""

from array import array
from collections.abc import Sequence

import numpy as np

from baton.bench.planning.prompts import prompt_of
from baton.bench.workload import Request
from baton.cluster.page_keys import extend_keys
from baton.engine.core.page_pool import PagePool


def one_cache_hits(requests: Sequence[Request], kv_tokens: int, page_size: int) -> int:
    """The tokens that a node's pool of this size would find, if each prompt came and went before the next."""
    if not any(request.block_ids for request in requests):
        return 0
    pool, hit_pages = PagePool(kv_tokens // page_size, page_size), 0
    for index, request in enumerate(requests):
        tokens = array("i", np.frombuffer(prompt_of(request, index), np.uint8).astype(np.intc).tobytes())
        keys: list[bytes] = []
        extend_keys(keys, tokens, "", page_size, len(tokens) // page_size)
        pages = pool.cache.match(keys[: (len(tokens) - 1) // page_size])
        hit_pages += len(pages)
        pool.retain(pages)
        for key in keys[len(pages) :]:
            pages.append(pool.allocate())
            pool.cache.insert(key, pages[-1])
        pool.release(pages)
    return hit_pages * page_size
