"""A digest of tensors that is the same on every device, and fast on a GPU.

A row's words are each multiplied by their column's random odd number, and summed modulo 2**64. A tensor's *mark* is a
hash of those sums, and a model's digest is a hash of its marks. It guards against accidents, not against forgery.
"""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

_WORDS = {4: torch.int32, 2: torch.int16, 1: torch.int8}


class RowSums:
    def __init__(self) -> None:
        self._factors: dict[tuple[int, torch.device], Tensor] = {}

    def __call__(self, rows: Tensor) -> Tensor:
        """int64 [rows], on the same device, with no wait for it."""
        flat = rows.reshape(len(rows), -1)
        word_bytes = flat.itemsize if flat[0].nbytes % 4 else 4
        if flat.data_ptr() % word_bytes:
            flat = flat.clone()
        words = flat.view(_WORDS[word_bytes])
        key = (words.shape[1], words.device)
        if key not in self._factors:
            noise = hashlib.shake_128(b"baton").digest(8 * words.shape[1])
            self._factors[key] = torch.from_numpy(np.frombuffer(noise, "<i8") | 1).to(words.device)
        return (words * self._factors[key]).sum(dim=1)


def mark(sums: Iterable[Tensor]) -> bytes:
    """Of the sums of all of a tensor's rows, however they were cut up."""
    return hashlib.sha256(torch.cat(list(sums)).cpu().numpy().tobytes()).digest()


def digest(marks: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(name.encode() + marks[name] for name in sorted(marks))).hexdigest()[:32]
