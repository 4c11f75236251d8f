"""The tasks that end with the prompt: embeddings, label probabilities and a cross-encoder's logits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from baton.cluster.errors import RequestError, StartError
from baton.cluster.model_files import read_json_object, read_overrides
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import POOLING_CLASSIFIER, POOLING_FIRST, POOLING_LAST, Job, Output
from baton.router.embedding_files import Recipe, read_recipe

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")
MAX_LABELS = 1024
# By task, with "" for generation.
ABILITIES = {"": "generate text", "embed": "give embeddings", "score": "score labels", "classify": "rerank or classify"}
# These shape or describe a reply's tokens, and a task has none.
GENERATION_FIELDS = (
    *("return_logprob", "top_logprobs_num", "logprob_start_len", "token_ids_logprob", "return_entropy"),
    *("return_hidden_states", "echo", "suffix", "session_params"),
)


class Pooler:
    """Knows which tasks the model can do. Never changes once built, so any number of threads may use it."""

    def __init__(self, folder: str | Path, is_embedding: bool = False, overrides_json: str = "{}") -> None:
        config = read_json_object(Path(folder, "config.json")) | read_overrides(overrides_json)
        self._is_encoder = config.get("model_type") in ENCODER_TYPES
        self._tasks: tuple[str, ...]
        if self._is_encoder and "ForSequenceClassification" in str(config.get("architectures")):
            self._tasks, self._kind = ("classify",), "a cross-encoder"
        elif self._is_encoder or is_embedding:
            self._tasks, self._kind = ("embed",), "an embedding model"
        else:
            self._tasks, self._kind = ("", "score"), "a generating model"
        self.generates = "" in self._tasks
        if "embed" in self._tasks:
            default = Recipe(POOLING_FIRST if self._is_encoder else POOLING_LAST, normalise=True)
            self._recipe = read_recipe(Path(folder)) or default
            self._dimensions = _matryoshka_dimensions(config)

    def check(self, request: pb.GenerateRequest) -> None:
        """For every request, with a task or without."""
        task = request.WhichOneof("task") or ""
        if task not in self._tasks:
            hint = "; start it with --is-embedding" if task == "embed" and self.generates else ""
            raise RequestError(f"this cluster serves {self._kind}, which cannot {ABILITIES[task]}{hint}", "model")
        if not task:
            return
        _refuse_generation_fields(request, task)
        if self._is_encoder and request.HasField("input_embeds"):
            raise RequestError("an encoder takes text or token ids, not input_embeds", "input_embeds")
        if task == "score" and not 1 <= (labels := len(request.score.label_token_ids)) <= MAX_LABELS:
            raise RequestError(f"label_token_ids must have from 1 to {MAX_LABELS} ids, not {labels}", "label_token_ids")
        if request.embed.dimensions:
            self._check_dimensions(request.embed.dimensions)

    def apply(self, request: pb.GenerateRequest, job: Job, vocab_size: int) -> None:
        """Has the job report what the request's task needs."""
        if request.HasField("embed"):
            job.readout.pooling = self._recipe.pooling
        elif request.HasField("classify"):
            job.readout.pooling = POOLING_CLASSIFIER
        elif request.HasField("score"):
            for token in request.score.label_token_ids:
                if not 0 <= token < vocab_size:
                    message = f"label_token_ids holds {token}, outside the model's vocabulary, 0 to {vocab_size - 1}"
                    raise RequestError(message, "label_token_ids")
            job.sampling.logprobs = True
            job.sampling.listed_tokens[:] = request.score.label_token_ids

    def result(self, request: pb.GenerateRequest, output: Output) -> list[float]:
        """From the job's one output."""
        if request.HasField("score"):
            logprobs = np.array(output.listed_logprobs, np.float64)
            return np.exp(
                logprobs - np.logaddexp.reduce(logprobs) if request.score.apply_softmax else logprobs
            ).tolist()
        vector = np.array(output.prompt.pooled, np.float64)[: request.embed.dimensions or None]
        if request.HasField("embed") and self._recipe.normalise:
            vector /= max(np.sqrt(np.square(vector).sum()), 1e-12)
        return vector.tolist()

    def _check_dimensions(self, asked: int) -> None:
        allowed = self._dimensions
        if not allowed:
            raise RequestError(
                "dimensions needs a Matryoshka model, and this model's config has neither is_matryoshka nor "
                "matryoshka_dimensions; --json-model-override-args can set them",
                "dimensions",
            )
        if asked not in allowed:
            choices = f"at most {allowed[-1]}" if isinstance(allowed, range) else f"one of {allowed}"
            raise RequestError(f"dimensions must be {choices} for this model, not {asked}", "dimensions")


def _refuse_generation_fields(request: pb.GenerateRequest, task: str) -> None:
    names = [field.name for field, _ in request.ListFields() if field.name in GENERATION_FIELDS]
    for field, value in request.sampling_params.ListFields():
        if (field.name, value) not in (("max_new_tokens", 0), ("n", 1)):
            names.append(field.name)
    if names:
        raise RequestError(f"{names[0]} does not go with {task}, which generates no token", names[0])


def _matryoshka_dimensions(config: dict[str, Any]) -> Sequence[int]:
    """The lengths to which an embedding may be cut."""
    listed, flag, width = (config.get(key) for key in ("matryoshka_dimensions", "is_matryoshka", "hidden_size"))
    if not isinstance(flag, bool | None):
        raise StartError("is_matryoshka in the model's config must be true or false")
    if not (listed or flag):
        return ()
    if type(width) is not int:
        raise StartError("a Matryoshka model's config must give hidden_size")
    if not listed:
        return range(1, width + 1)
    if not isinstance(listed, list) or not all(type(size) is int and 1 <= size <= width for size in listed):
        raise StartError(f"matryoshka_dimensions in the model's config must be a list of integers from 1 to {width}")
    return sorted(listed)
