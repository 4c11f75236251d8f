"""Custom logit processors: functions that the operator installs, and that a request picks by name."""

import json
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from baton.cluster.errors import StartError

# Takes one position's float32 logits, the prompt, the reply so far and the request's parameters; returns new logits.
Processor = Callable[[Tensor, Sequence[int], Sequence[int], dict[str, Any]], Tensor]

MAX_ERROR_CHARACTERS = 200


class ProcessorError(Exception):
    """Fails one request."""


def load_processors(flag: str | None) -> dict[str, Processor]:
    processors = {}
    if flag and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that no file there shadows a package
    for entry in flag.split(",") if flag else ():
        if (match := re.fullmatch(r"([\w.-]+)=([\w.]+:[\w.]+)", entry.strip())) is None:
            raise StartError(f"--logit-processors: {entry!r} must have the form NAME=MODULE:ATTRIBUTE")
        name, path = match.groups()
        if name in processors:
            raise StartError(f"--logit-processors names {name!r} twice")
        try:
            processors[name] = pkgutil.resolve_name(path)
        except Exception as error:  # importing runs the operator's code
            raise StartError(f"--logit-processors: cannot load {path}: {_describe(error)}") from error
        if not callable(processors[name]):
            raise StartError(f"--logit-processors: {path} is not callable")
    return processors


def run_processor(
    processors: Mapping[str, Processor],
    name: str,
    params_json: str,
    logits: Tensor,
    prompt: Sequence[int],
    output: Sequence[int],
) -> Tensor:
    """Every argument that the processor gets is its own copy, so nothing that it changes outlasts the call."""
    if name not in processors:
        raise ProcessorError(f"the logit processor {name!r} is not installed on this node")
    try:
        scores = processors[name](logits.to(torch.float32, copy=True), prompt, output, json.loads(params_json or "{}"))
    except Exception as error:
        logging.getLogger(__name__).debug("the logit processor %r failed", name, exc_info=True)
        raise ProcessorError(f"the logit processor {name!r} raised {_describe(error)}") from error
    if not isinstance(scores, Tensor) or (scores.shape, scores.device) != (logits.shape, logits.device):
        raise ProcessorError(f"the logit processor {name!r} must return a tensor of its logits' shape and device")
    return scores.detach().to(torch.float32, copy=True)  # it may reuse its own tensor for the next row


def _describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARACTERS].split()).encode(errors="replace").decode()
