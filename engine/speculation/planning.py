"""What a drafter that is a model takes of a node, worked out before any weight is read; and its loading."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from baton.cluster.errors import StartError
from baton.cluster.model_files import read_json_object
from baton.cluster.settings import Settings
from baton.engine.graphs import MOST_MIXED_ROWS
from baton.engine.speculation.flags import check_speculation_flags, drafts_with_model
from baton.engine.speculation.lodging import KvLodging, StateLodging
from baton.engine.speculation.shadows import HeadShadow, ModelShadow, Quarters, Shadow
from baton.kernels.batch import BatchBuilder
from baton.kernels.fp8 import FP8
from baton.kernels.rope import rope_table
from baton.models.checkpoint import open_weights
from baton.models.config import Config, ModelError
from baton.models.cuts import HEAD
from baton.models.decoder import Decoder, DecoderConfig
from baton.models.draft_head import HeadConfig
from baton.models.eagle import read_eagle
from baton.models.media import MediaConfig
from baton.models.mtp import read_mtp
from baton.models.registry import Architecture, Model, read_architecture
from baton.models.shard import Shard
from baton.models.spare_heads import padded, with_kv_heads
from baton.models.weights import Weights


@dataclass(frozen=True)
class ShadowPlan:
    settings: Settings
    target: Architecture
    # As it is stored.
    config: DecoderConfig | HeadConfig
    kv: KvLodging
    # For a head.
    states: StateLodging | None
    dtype: torch.dtype

    @property
    def pool_layers(self) -> int:
        return self.kv.pool_layers + (self.states.pool_layers if self.states else 0)

    def size_bytes(self, device: torch.device, max_tokens: int) -> int:
        """Of its weights, and of what it keeps and uses for a step. Raises StartError if its files are at fault."""
        config = self.config
        numbers = 2 * _stack(config).activations_per_token()
        numbers += (len(config.tapped_layers) + 4) * self.target.hidden_size if isinstance(config, HeadConfig) else 0
        with _as_refusal(self.settings):
            return self._weights(device).size_bytes + max_tokens * numbers * self.dtype.itemsize

    def load(self, target: Model, pool: torch.Tensor, context_length: int, max_tokens: int) -> Shadow:
        """`pool` has its `pool_layers`, of whole pages."""
        settings, config = self.settings, self._lodged()
        with _as_refusal(settings):
            builder, weights = self._builder(pool, context_length), self._weights(pool.device)
            quarters = Quarters(self.kv, pool, builder, settings.max_running_requests, max_tokens)
            if isinstance(config, DecoderConfig):
                model = config.build(weights, context_length, exact=False)
                name = f"draft {weights.digest()}"
                return ModelShadow(name, quarters, model, config.vocab_size, self.target.vocab_size)
            assert isinstance(target, Decoder) and self.states
            # Only its weights show that a model has an output layer of its own, though its config ties it.
            _check_last_stage(config, self.target, settings.pp_size, has_embedding=hasattr(target, "embedding"))
            rotations = rope_table(config.layer.rotary_dim, context_length, config.layer.rope, pool.device)
            head = config.build(weights, rotations, target)
        name = f"{settings.speculative_algorithm} {weights.digest()}, {self.states.cells} states a page"
        return HeadShadow(name, quarters, head, self.states, config.tapped_layers)

    def _lodged(self) -> DecoderConfig | HeadConfig:
        """With as many KV heads as its pages have."""
        stack = with_kv_heads(_stack(self.config), self.kv.page_shape[1])
        return replace(self.config, layer=stack) if isinstance(self.config, HeadConfig) else stack

    def _weights(self, device: torch.device) -> Weights:
        config, folder = self.config, _folder(self.settings)
        tied = config.tied_tensors() if isinstance(config, DecoderConfig) else {}
        shapes, rename = config.tensor_shapes(), config.tensor_name
        weights = open_weights(folder, shapes, tied, self.dtype, device, lambda _: None, rename=rename)
        is_whole = _stack(config).kv_heads == self.kv.page_shape[1]
        return weights if is_whole else padded(weights, self._lodged().tensor_shapes())

    def _builder(self, pool: torch.Tensor, context_length: int) -> BatchBuilder:
        stack = _stack(self._lodged())
        return BatchBuilder(
            heads=stack.heads,
            kv_heads=stack.kv_heads,
            head_dim=stack.head_dim,
            page_size=self.settings.page_size,
            dtype=self.dtype,
            device=pool.device,
            context_length=context_length,
            graph_rows=self.settings.max_running_requests if pool.is_cuda else 0,
            # A head attends only while it drafts.
            graph_tokens=MOST_MIXED_ROWS if pool.is_cuda and not self.states else 0,
            fp8_cache=pool.dtype == FP8,
            latent=self.kv.page_shape[0] == 1,
        )


def plan_shadow(settings: Settings, target: Architecture, dtype: torch.dtype) -> ShadowPlan | None:
    """None unless the drafter is a model. Raises StartError if it cannot work."""
    check_speculation_flags(settings)
    if not drafts_with_model(settings):
        return None
    with _as_refusal(settings):
        config, page_size = _read(settings, target), settings.page_size
        if isinstance(config, HeadConfig) and settings.pp_size > 1:
            _check_last_stage(config, target, settings.pp_size, has_embedding=HEAD not in target.tensor_shapes())
        page, is_head = target.page_shape(page_size), isinstance(config, HeadConfig)
        kv = KvLodging.within(page, 1 if is_head else _stack(config).layers, _stack(config).page_shape(page_size))
    numbers = math.prod(page) // (1 if settings.kv_cache_dtype == "auto" else dtype.itemsize)
    states = StateLodging.within(numbers, page_size, target.hidden_size, settings.speculative_num_draft_tokens)
    return ShadowPlan(settings, target, config, kv, states if is_head else None, dtype)


def _check_last_stage(head: HeadConfig, target: Architecture, stages: int, has_embedding: bool) -> None:
    layers = Shard(pp_rank=stages - 1, pp_size=stages).layers(target.layers)
    lacking = [f"layer {layer}" for layer in head.tapped_layers if layer not in layers]
    lacking += [] if has_embedding else ["embedding"]
    if lacking:
        raise ModelError(
            f"it runs in the last stage of --pp-size {stages}, which lacks the model's {' and '.join(lacking)}; "
            "use --tp-size, or draft or ngram"
        )


def _read(settings: Settings, target: Architecture) -> DecoderConfig | HeadConfig:
    if settings.speculative_draft_model_path is None:
        return read_mtp(target, _folder(settings))
    folder = Path(settings.speculative_draft_model_path)
    config = Config.read(folder, {})
    if settings.speculative_algorithm == "eagle":
        return read_eagle(config, target, _folder(settings))
    draft = read_architecture(config)
    if not isinstance(draft, DecoderConfig) or isinstance(draft, MediaConfig):
        raise config.refusal("model_type", "a draft model reads text alone")
    ours, theirs = _vocabulary(folder), _vocabulary(Path(settings.model))
    if any(theirs.get(token, number) != number for token, number in ours.items()):
        raise ModelError("its tokenizer numbers the tokens otherwise than the model's")
    return draft


def _vocabulary(folder: Path) -> dict[str, int]:
    """Empty if the folder does not say."""
    model = read_json_object(path).get("model") if (path := folder / "tokenizer.json").is_file() else None
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    return vocabulary if isinstance(vocabulary, dict) else {}


def _folder(settings: Settings) -> Path | None:
    return None if settings.load_format == "dummy" else Path(settings.speculative_draft_model_path or settings.model)


def _stack(config: DecoderConfig | HeadConfig) -> DecoderConfig:
    return config.layer if isinstance(config, HeadConfig) else config


@contextmanager
def _as_refusal(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (ModelError, ValueError) as error:
        path = settings.speculative_draft_model_path
        chosen = f"--speculative-algorithm {settings.speculative_algorithm}" + (f" with {path}" if path else "")
        raise StartError(f"cannot use {chosen}: {error}") from error
