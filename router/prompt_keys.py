"""The short keys of a request's pages, each hashed once however often the request is placed."""

from array import array

import numpy as np

from baton.cluster.page_keys import extend_keys, media_marks, model_of
from baton.proto.node_pb2 import POOLING_FIRST, POOLING_MEAN, Job

# A short key is the first of a digest's 64-bit words.
WORDS_PER_KEY = 4


def reusable_tokens(job: Job) -> int:
    """The leading tokens that may come from a cache. The last is always computed, and so is what is reported on."""
    length, readout = len(job.tokens), job.readout
    if length > job.prompt_length:
        return length - 1
    if readout.hidden_states or readout.pooling in (POOLING_MEAN, POOLING_FIRST):
        return 0
    return max(0, min(readout.logprobs_from or length, length) - 1)


class PromptKeys:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._page_size = 0
        self._model = ""
        self._short = array("Q")
        self._last: list[bytes] = []

    def reusable(self, page_size: int) -> "array[int]":
        """Of the pages that may come from a cache, as the job's tokens and weights are now."""
        model = model_of(self._job)
        if page_size != self._page_size or model != self._model:
            self._page_size, self._model, self._short, self._last = page_size, model, array("Q"), []
        page_count = reusable_tokens(self._job) // page_size
        if page_count > len(self._short):
            # The chain goes on from the last key, as if that page were the first.
            keys, known = self._last, len(self._last)
            first = len(self._short) - known
            tokens = array("i", np.asarray(self._job.tokens, np.uint32)[first * page_size :].tobytes())
            marks = media_marks(self._job, page_size, first)
            extend_keys(keys, tokens, self._job.cache_namespace, page_size, page_count - first, model, marks)
            self._short += array("Q", b"".join(keys[known:]))[::WORDS_PER_KEY]
            self._last = keys[-1:]
        return self._short
