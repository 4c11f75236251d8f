"""The architectures that Baton serves, and what the engine needs of one. A new one is a file and a row here."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from baton.kernels.batch import Batch
from baton.models import bert, deepseek, families, mixtral, qwen2_audio, qwen3_moe, qwen_vl, smolvlm
from baton.models.config import Config, ModelError
from baton.models.weights import Shapes, Weights


class Model(Protocol):
    # Bytes of weights that one decode step reads.
    weight_bytes: int

    def forward(
        self,
        token_ids: torch.Tensor,
        batch: Batch,
        pool: Iterable[torch.Tensor],
        stored: Callable[[int], None] | None = None,
        rows: torch.Tensor | None = None,
        given: Iterable[tuple[int, torch.Tensor]] = (),
        tap: Callable[[str, torch.Tensor], None] | None = None,
    ) -> torch.Tensor:
        """Writes the tokens' KV into the pool's first layers. Returns the final states of `rows`, or of every token.

        `stored(layer)` is called as soon as the write of that layer's KV is queued. Each of `given` is a first
        row, and the embeddings that replace the tokens' own from there on. `tap` is shown each layer's name and
        output, which may be overwritten once it returns. A batch with adapters takes no `rows`.
        """

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """[rows, hidden] -> [rows, vocab]"""


class Architecture(Protocol):
    """A checked config, from which memory can be planned before any weight is read."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def max_positions(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def shortest_window(self) -> int | None: ...
    @property
    def fp8(self) -> bool:
        """Whether the config says that the checkpoint is in FP8."""

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        """Of one layer: [keys and values, heads, page_size, width]."""

    def tensor_shapes(self) -> Shapes:
        """Every tensor of a checkpoint."""

    def joined_projections(self) -> list[tuple[str, ...]]:
        """What adapters may change: for each product, the projections whose outputs it puts side by side."""

    def tied_tensors(self) -> dict[str, str]:
        """Tensors that a checkpoint may hold besides, each with the one that otherwise stands in for it."""

    def tensor_name(self, stored: str) -> str | None:
        """The name in `tensor_shapes` of a checkpoint's tensor, or None if it is of no use."""

    def without_head(self) -> "Architecture":
        """The same for embeddings alone. Its logits mean nothing."""

    def activations_per_token(self) -> int:
        """About the most numbers that a token keeps alive during a forward pass."""

    def build(self, weights: Weights, context_length: int, exact: bool) -> Model: ...


# By model_type: the class that Transformers names in `architectures`, and the reader of its config.
ARCHITECTURES: dict[str, tuple[str, Callable[[Config], Architecture]]] = {
    "llama": ("LlamaForCausalLM", families.llama),
    "mistral": ("MistralForCausalLM", families.mistral),
    "qwen2": ("Qwen2ForCausalLM", families.qwen2),
    "qwen3": ("Qwen3ForCausalLM", families.qwen3),
    "mixtral": ("MixtralForCausalLM", mixtral.mixtral),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen3_moe.qwen3_moe),
    "deepseek_v2": ("DeepseekV2ForCausalLM", deepseek.deepseek_v2),
    "deepseek_v3": ("DeepseekV3ForCausalLM", deepseek.deepseek_v3),
    "idefics3": ("Idefics3ForConditionalGeneration", smolvlm.smolvlm),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", qwen_vl.qwen2_5_vl),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", qwen_vl.qwen3_vl),
    "qwen2_audio": ("Qwen2AudioForConditionalGeneration", qwen2_audio.qwen2_audio),
}
# The same for encoders, with what the names of their classes start with.
ENCODERS: dict[str, tuple[str, Callable[[Config, bool], bert.BertConfig]]] = {
    "bert": ("Bert", bert.bert),
    "roberta": ("Roberta", bert.roberta),
    "xlm-roberta": ("XLMRoberta", bert.roberta),
}
ENCODER_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")


def read_architecture(config: Config, is_embedding: bool = False) -> Architecture:
    """Of a decoder."""
    if is_encoder(config):
        raise config.refusal("model_type", "an encoder generates nothing")
    model_types = {name: model_type for model_type, (name, _) in ARCHITECTURES.items()}
    headless = {name.replace("ForCausalLM", "Model"): model_type for name, model_type in model_types.items()}
    if is_embedding:
        model_types |= headless
    elif _named(config, headless) and not _named(config, model_types):
        raise config.refusal("architectures", "a model with no output layer needs --is-embedding")
    known = [model_types[name] for name in _named(config, model_types)]
    if config.get("architectures") and not known:
        raise config.refusal("architectures", f"Baton serves {', '.join(model_types)} and the BERT family")
    model_type = config.get("model_type", known[0] if known else None)
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise config.refusal("model_type", f"Baton serves {', '.join([*ARCHITECTURES, *ENCODERS])}")
    architecture = ARCHITECTURES[model_type][1](config)
    _check_overrides(config, is_embedding)
    return architecture.without_head() if is_embedding else architecture


def is_encoder(config: Config) -> bool:
    return config.get("model_type") in list(ENCODERS)


def read_encoder(config: Config) -> bert.BertConfig:
    family, read = ENCODERS[config.get("model_type")]
    classes = [family + head for head in ENCODER_HEADS]
    named = _named(config, classes)
    if config.get("architectures") and not named:
        raise config.refusal("architectures", f"of this model_type, Baton serves {', '.join(classes)}")
    encoder = read(config, f"{family}ForSequenceClassification" in named)
    _check_overrides(config, is_embedding=not encoder.labels)
    return encoder


def _named(config: Config, classes: Iterable[str]) -> list[str]:
    named = config.get("architectures")
    return [name for name in classes if isinstance(named, list) and name in named]


def _check_overrides(config: Config, is_embedding: bool) -> None:
    read_by_routers = {"is_matryoshka", "matryoshka_dimensions"} if is_embedding else set()
    if unread := config.unread_overrides - read_by_routers:
        raise ModelError(f"--json-model-override-args sets {min(unread)!r}, which would change nothing")
