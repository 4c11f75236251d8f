"""The encoder of BERT, RoBERTa and XLM-RoBERTa: learned positions, attention both ways, and a norm after each sum."""

import re
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import gelu, layer_norm

from baton.kernels.encoder_attention import MAX_HEAD_DIM, Packing, encoder_attention
from baton.kernels.linear import Linear
from baton.models.config import Config
from baton.models.families import MAX_LAYERS
from baton.models.projection import dense_linear
from baton.models.weights import Shapes, Weights

TABLES = ("word_embeddings", "position_embeddings", "token_type_embeddings")
# cuBLAS gives a narrow product to kernels whose sums depend on the number of rows.
LABEL_MULTIPLE = 64


@dataclass(frozen=True)
class BertConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    norm_eps: float
    position_rows: int
    segments: int
    # RoBERTa's: positions count on from this id, and the token itself takes none.
    pad_token: int | None
    # The two layers of a classification head and its outputs, if there is one.
    head: tuple[str, ...]
    labels: int

    @property
    def max_positions(self) -> int:
        return self.position_rows - (0 if self.pad_token is None else self.pad_token + 1)

    def tensor_shapes(self) -> Shapes:
        hidden, inner = self.hidden_size, self.intermediate_size
        layer: dict[str, tuple[int, ...]] = {
            **{f"attention.{n}": (hidden, hidden) for n in ("self.query", "self.key", "self.value", "output.dense")},
            "attention.output.LayerNorm": (hidden,),
            "intermediate.dense": (inner, hidden),
            "output.dense": (hidden, inner),
            "output.LayerNorm": (hidden,),
        }
        biased = {f"encoder.layer.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}
        biased |= {"embeddings.LayerNorm": (hidden,)}
        biased |= zip(self.head, [(hidden, hidden), (self.labels, hidden)], strict=False)
        rows = zip(TABLES, (self.vocab_size, self.position_rows, self.segments), strict=True)
        return {
            **{f"embeddings.{table}.weight": (count, hidden) for table, count in rows},
            **{f"{name}.weight": shape for name, shape in biased.items()},
            **{f"{name}.bias": shape[:1] for name, shape in biased.items()},
        }

    def tensor_name(self, stored: str) -> str | None:
        """Our name for a checkpoint's tensor, or None for a buffer or a head that only training uses."""
        name = re.sub(r"^(bert|roberta)\.", "", stored).replace(".gamma", ".weight").replace(".beta", ".bias")
        unused_pooler = name.startswith("pooler.") and "pooler.dense" not in self.head
        return None if unused_pooler or name.startswith(("cls.", "lm_head.")) or name.endswith("_ids") else name

    def table_rows(self, tokens: NDArray[np.int32], second_segment: int) -> NDArray[np.int32]:
        """[3, tokens]: what one sequence takes from each of TABLES."""
        positions = np.arange(len(tokens))
        segments = positions >= (second_segment if second_segment and self.segments > 1 else len(tokens))
        if self.pad_token is not None:
            counts = tokens != self.pad_token
            positions = counts.cumsum() * counts + self.pad_token
        return np.stack((tokens, positions, segments), dtype=np.int32)


def bert(config: Config, classifies: bool) -> BertConfig:
    head = ("pooler.dense", "classifier") if classifies else ()
    return _encoder(config.with_defaults(vocab_size=30522), None, head)


def roberta(config: Config, classifies: bool) -> BertConfig:
    head = ("classifier.dense", "classifier.out_proj") if classifies else ()
    return _encoder(config.with_defaults(vocab_size=50265), config.integer("pad_token_id", 1, least=0), head)


def _encoder(config: Config, pad_token: int | None, head: tuple[str, ...]) -> BertConfig:
    config.require("hidden_act", "gelu")
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("quantization_config")
    hidden_size, heads = config.integer("hidden_size", 768), config.integer("num_attention_heads", 12)
    if hidden_size % heads or hidden_size // heads > MAX_HEAD_DIM:
        raise config.refusal("num_attention_heads", f"it must divide hidden_size into heads of at most {MAX_HEAD_DIM}")
    names = config.get("id2label")
    return BertConfig(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.integer("intermediate_size", 3072),
        layers=config.integer("num_hidden_layers", 12, most=MAX_LAYERS),
        heads=heads,
        norm_eps=config.number("layer_norm_eps", 1e-12),
        position_rows=config.integer("max_position_embeddings", 512, least=(pad_token or 0) + 2),
        segments=config.integer("type_vocab_size", 2),
        pad_token=pad_token,
        head=head,
        labels=config.integer("num_labels", len(names) if isinstance(names, dict) else 2) if head else 0,
    )


class Bert:
    def __init__(self, config: BertConfig, weights: Weights, exact: bool) -> None:
        self.config = config
        self.tables = [weights.load(f"embeddings.{table}.weight") for table in TABLES]
        self.norm = Norm(weights, "embeddings.LayerNorm", config.norm_eps)
        self.blocks = [Block(config, weights, f"encoder.layer.{layer}", exact) for layer in range(config.layers)]
        if config.head:
            self.pooler = _linear(weights, exact, config.head[0])
            weight, bias = (weights.load(f"{config.head[1]}.{kind}") for kind in ("weight", "bias"))
            self.classifier = dense_linear(weights, weight, bias, exact, spare_rows=-config.labels % LABEL_MULTIPLE)
        # A step reads only its own tokens' rows of the tables.
        self.weight_bytes = weights.size_bytes - weights.spared_bytes - sum(table.nbytes for table in self.tables)

    def forward(self, table_rows: Tensor, packing: Packing) -> Tensor:
        """[3, tokens] -> [tokens, hidden]"""
        words, positions, segments = map(torch.embedding, self.tables, table_rows)
        x = self.norm(words + segments + positions)
        for block in self.blocks:
            x = block(x, packing)
        return x

    def classify(self, first: Tensor) -> Tensor:
        """The hidden states of first tokens -> [sequences, labels]"""
        return self.classifier(self.pooler(first).tanh())[:, : self.config.labels]


class Block:
    def __init__(self, config: BertConfig, weights: Weights, prefix: str, exact: bool) -> None:
        self.heads = config.heads
        self.qkv = _linear(weights, exact, *(f"{prefix}.attention.self.{name}" for name in ("query", "key", "value")))
        self.output = _linear(weights, exact, f"{prefix}.attention.output.dense")
        self.attention_norm = Norm(weights, f"{prefix}.attention.output.LayerNorm", config.norm_eps)
        self.up = _linear(weights, exact, f"{prefix}.intermediate.dense")
        self.down = _linear(weights, exact, f"{prefix}.output.dense")
        self.mlp_norm = Norm(weights, f"{prefix}.output.LayerNorm", config.norm_eps)

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        attended = encoder_attention(self.qkv(x).view(len(x), 3, self.heads, -1), packing)
        x = self.attention_norm(self.output(attended.flatten(1)).add_(x))
        return self.mlp_norm(self.down(gelu(self.up(x))).add_(x))


class Norm:
    def __init__(self, weights: Weights, name: str, eps: float) -> None:
        self.weight, self.bias, self.eps = weights.load(f"{name}.weight"), weights.load(f"{name}.bias"), eps

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def _linear(weights: Weights, exact: bool, *names: str) -> Linear:
    weight, bias = (weights.load(*(f"{name}.{kind}" for name in names)) for kind in ("weight", "bias"))
    return dense_linear(weights, weight, bias, exact)
