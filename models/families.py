"""How the configs of Llama, Mistral, Qwen2 and Qwen3 map onto the dense decoder. Defaults are Transformers'."""

from dataclasses import replace

from baton.models.config import Config
from baton.models.decoder import DecoderConfig
from baton.models.quantisation import declares_fp8

MAX_LAYERS = 4096

# Keys that change the numbers in related models, with the values under which they change nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "compression_config": (),
    "per_layer_config": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
}
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def llama(config: Config) -> DecoderConfig:
    config = config.with_defaults(vocab_size=32000, intermediate_size=11008, max_position_embeddings=2048)
    config.require("sliding_window")
    bias = config.flag("attention_bias")
    return replace(read_decoder(config), qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))


def mistral(config: Config) -> DecoderConfig:
    config = config.with_defaults(
        vocab_size=32000,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
    )
    return read_decoder(config, _window(config))


def qwen2(config: Config) -> DecoderConfig:
    return replace(_qwen(config), qkv_bias=True)


def qwen3(config: Config) -> DecoderConfig:
    bias = config.flag("attention_bias")
    return replace(_qwen(config.with_defaults(head_dim=128)), qkv_bias=bias, output_bias=bias, qk_norm=True)


def _qwen(config: Config) -> DecoderConfig:
    config = config.with_defaults(**_QWEN_DEFAULTS)
    window = _window(config) if config.flag("use_sliding_window") else None
    return read_decoder(config, window, config.integer("max_window_layers", 28, least=0))


def _window(config: Config) -> int | None:
    return None if config.get("sliding_window") is None else config.integer("sliding_window")


def read_decoder(config: Config, window: int | None = None, first_sliding_layer: int = 0) -> DecoderConfig:
    for key, values in _NEUTRAL_VALUES.items():
        config.require(key, *values)
    hidden_size = config.integer("hidden_size", 4096)
    heads = config.integer("num_attention_heads", 32)
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"it must divide num_attention_heads, {heads}")
    head_dim = config.integer("head_dim", hidden_size // heads)
    if head_dim % 2:
        raise config.refusal("head_dim", f"heads of {head_dim} dimensions cannot be rotated in pairs")
    rope, max_positions = config.rope()
    return DecoderConfig(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_layer_windows(config, window, first_sliding_layer),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=max_positions,
        tied=config.flag("tie_word_embeddings"),
        fp8=declares_fp8(config),
    )


def _layer_windows(config: Config, window: int | None, first_sliding_layer: int) -> tuple[int | None, ...]:
    layers = config.integer("num_hidden_layers", 32, most=MAX_LAYERS)
    kinds = config.get("layer_types")
    if kinds is None:
        return tuple(window if layer >= first_sliding_layer else None for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise config.refusal("layer_types", f"it must have one entry for each of num_hidden_layers, {layers}")
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise config.refusal("layer_types", "each entry must be full_attention or sliding_attention")
    if window is None and "sliding_attention" in kinds:
        raise config.refusal("layer_types", "sliding_attention needs a sliding_window that is in use")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
