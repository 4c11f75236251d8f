"""Gives each image or clip its positions in a prompt."""

import hashlib
from collections.abc import Sequence

import numpy as np

from baton.cluster.errors import RequestError, StartError
from baton.proto.media_pb2 import Media
from baton.router.media.inputs import KIND_NAMES
from baton.router.media.processor import Processor
from baton.router.media.worker import Encoded
from baton.router.tokenizer import Tokenizer


class Placeholders:
    """Never changes once built, so any number of threads may use it."""

    def __init__(self, processor: Processor, tokenizer: Tokenizer) -> None:
        self._processor, self._tokenizer = processor, tokenizer
        ids = tokenizer.encode(processor.placeholder, add_special_tokens=False)
        if len(ids) != 1:
            raise StartError(f"the model's tokenizer does not read {processor.placeholder} as one token")
        self._id = ids[0]

    def expand(self, tokens: Sequence[int], encoded: Sequence[Encoded], field: str) -> tuple[list[int], list[Media]]:
        """Token ids may also come with every placeholder expanded already, as a processor or `Tokenize` gives them."""
        given = list(tokens)
        found = np.flatnonzero(np.asarray(given) == self._id).tolist()
        expansions = [self._tokenizer.encode(each.expansion, add_special_tokens=False) for each in encoded]
        if field == "input_ids" and (starts := self._starts_of(expansions, given, found)):
            return given, self._describe(encoded, expansions, starts)
        if len(found) != len(encoded):
            raise self._mismatch(len(found), len(encoded), field)
        expanded, starts, read = [], [], 0
        for position, expansion in zip(found, expansions, strict=True):
            expanded += given[read:position]
            starts.append(len(expanded))
            expanded += expansion
            read = position + 1
        return expanded + given[read:], self._describe(encoded, expansions, starts)

    def _starts_of(self, expansions: list[list[int]], tokens: list[int], found: list[int]) -> list[int]:
        """Empty unless the placeholders at `found` are just those of these expansions."""
        if len(found) != sum(expansion.count(self._id) for expansion in expansions):
            return []
        starts, seen = [], 0
        for expansion in expansions:
            starts.append(start := found[seen] - expansion.index(self._id))
            if start < 0 or tokens[start : start + len(expansion)] != expansion:
                return []
            seen += expansion.count(self._id)
        return starts

    def _describe(self, encoded: Sequence[Encoded], expansions: list[list[int]], starts: list[int]) -> list[Media]:
        described = []
        for each, expansion, start in zip(encoded, expansions, starts, strict=True):
            edges = np.flatnonzero(np.diff(np.asarray(expansion) == self._id, prepend=False, append=False))
            runs = [Media.Run(start=start + first, length=end - first) for first, end in edges.reshape(-1, 2).tolist()]
            kind = self._processor.kind
            described.append(Media(kind=kind, digest=each.digest, runs=runs, grid=each.grid, tensors=each.tensors))
        return described

    def _mismatch(self, found: int, count: int, field: str) -> RequestError:
        name, kind = self._processor.placeholder, KIND_NAMES[self._processor.kind]
        if field != "messages":
            advice = f"write one {name} where each belongs"
        elif found > count:
            advice = f"the chat template writes them, so a message's own text must not hold {name}"
        else:
            advice = f"the chat template leaves {kind} parts out of messages like these"
        return RequestError(f"the prompt has {found} of {name} for {count} {kind} inputs; {advice}", field)


def digest_of_all(media: Sequence[Media]) -> str:
    return hashlib.sha256(b"".join(each.digest for each in media)).hexdigest()[:32] if media else ""
