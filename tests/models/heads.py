"""Tiny drafters, built from Transformers' layers and saved as such checkpoints are published."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig
from transformers.modeling_layers import MtpLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding


class Head(nn.Module):
    """`forward` maps the embeddings of tokens and the states before them to the next states."""

    def __init__(self, target):
        super().__init__()
        self.borrowed = (target,)  # in a tuple, so that it is no part of this module

    def states_of(self, tokens):
        return self.borrowed[0].model(tokens).last_hidden_state

    def logits(self, states):
        return self.borrowed[0].lm_head(states)

    def embed(self, tokens):
        return self.borrowed[0].model.embed_tokens(tokens)

    def randomise(self):
        generator = torch.Generator().manual_seed(5)
        for name, tensor in self.state_dict().items():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(0.2 * noise + ("norm" in name) if tensor.ndim == 1 else noise / noise.shape[-1] ** 0.5)
        return self.eval()

    @torch.inference_mode()
    def draft_logits(self, history, drafts):
        """For each of the `drafts`. Baton gives position 0, which follows no state, inputs of zero."""
        embedded = self.embed(torch.tensor([history + drafts[:-1]]))
        states = self.states_of(torch.tensor([history[:-1]]))
        embedded[:, 0], states = 0, torch.cat((0 * states[:, :1], states), dim=1)
        for length in range(len(history), len(history) + len(drafts)):
            states = torch.cat((states, self(embedded[:, :length], states)[:, -1:]), dim=1)
        return self.logits(states[0, len(history) :])


def causal(rotary, x):
    length = x.shape[1]
    positions, mask = torch.arange(length)[None], torch.full((1, 1, length, length), -torch.inf).triu(1)
    return {"position_embeddings": rotary(x, positions), "attention_mask": mask}


class Eagle(Head):
    def __init__(self, target, **overrides):
        super().__init__(target)
        keys = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
        values = {key: getattr(target.config, key) for key in keys} | overrides
        self.config = LlamaConfig(**values, num_hidden_layers=1, attn_implementation="sdpa")
        self.config.architectures = ["LlamaForCausalLM"]
        self.rotary = LlamaRotaryEmbedding(self.config)
        self.fc = nn.Linear(2 * self.config.hidden_size, self.config.hidden_size)
        self.layers = nn.ModuleList([LlamaDecoderLayer(self.config, 0)])
        self.layers[0].input_layernorm = nn.Identity()

    def forward(self, embedded, states):
        x = self.fc(torch.cat((embedded, states), dim=-1))
        return self.layers[0](x, **causal(self.rotary, x))

    def fit(self, steps):
        """As EAGLE is trained: on the target's own replies, to predict its next state and so its distribution."""
        target, generator = self.borrowed[0], torch.Generator().manual_seed(0)
        with torch.no_grad():
            prompts = torch.randint(self.config.vocab_size, (512, 12), generator=generator)
            tokens = target.generate(prompts, max_new_tokens=12, do_sample=False, eos_token_id=None)
            embedded, states = self.embed(tokens), self.states_of(tokens)
        optimiser = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps, pct_start=0.1)
        for _ in range(steps):
            rows = torch.randint(len(tokens), (16,), generator=generator)
            guessed, wanted = self(embedded[rows, 1:], states[rows, :-1]), states[rows, 1:]
            surprise = -(self.logits(wanted).softmax(-1) * self.logits(guessed).log_softmax(-1)).sum(-1).mean()
            optimiser.zero_grad()
            (nn.functional.smooth_l1_loss(guessed, wanted) + 0.1 * surprise).backward()
            optimiser.step()
            schedule.step()
        return self

    def tensors(self):
        return self.state_dict() | {"embed_tokens.weight": self.borrowed[0].model.embed_tokens.weight.detach()}

    def save(self, folder):
        self.config.save_pretrained(folder)
        save_file(self.tensors(), folder / "model.safetensors")
        return self


class Eagle3(Eagle):
    # The layers whose inputs it reads.
    taps = None
    norms_residual = False

    def __init__(self, target):
        super().__init__(target)
        config, hidden = self.config, target.config.hidden_size
        self.tokens = torch.arange(1, config.vocab_size, 3)
        config.draft_vocab_size = len(self.tokens)
        del self.layers
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.midlayer = layer = LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False))
        layer.hidden_norm, self.norm = LlamaRMSNorm(hidden), LlamaRMSNorm(hidden)
        self.lm_head = nn.Linear(hidden, len(self.tokens), bias=False)

    def states_of(self, tokens):
        *inputs, _ = self.borrowed[0].model(tokens, output_hidden_states=True).hidden_states
        return self.fc(torch.cat([inputs[tap] for tap in self.taps or (2, len(inputs) // 2, -3)], dim=-1))

    def forward(self, embedded, states):
        layer = self.midlayer
        both = torch.cat((layer.input_layernorm(embedded), normed := layer.hidden_norm(states)), dim=-1)
        x = (normed if self.norms_residual else states) + layer.self_attn(both, **causal(self.rotary, states))[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def logits(self, states):
        logits = torch.full((len(states), self.config.vocab_size), -torch.inf)
        logits[:, self.tokens] = self.lm_head(self.norm(states))
        return logits

    def tensors(self):
        is_drafted = torch.isin(torch.arange(self.config.vocab_size), self.tokens)
        return self.state_dict() | {"d2t": self.tokens - torch.arange(len(self.tokens)), "t2d": is_drafted}


class NestedEagle3(Eagle3):
    """As the `speculators` library writes one."""

    taps = (1, 3, 2)
    norms_residual = True

    def save(self, folder):
        folder.mkdir()
        layer = self.config.to_dict()
        config = {"architectures": ["Eagle3Speculator"], "draft_vocab_size": layer.pop("draft_vocab_size")}
        config |= {"eagle_aux_hidden_state_layer_ids": self.taps, "norm_before_residual": True, "norm_output": False}
        (folder / "config.json").write_text(json.dumps(config | {"transformer_layer_config": layer}))
        tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in self.tensors().items()}
        save_file(tensors, folder / "model.safetensors")
        return self


class Mtp(Head):
    def __init__(self, target):
        super().__init__(target)
        last, config = target.model.layers[-1], copy.deepcopy(target.config)
        self.layer = MtpLayer(config, type(last), type(last.input_layernorm), config.num_hidden_layers)

    def forward(self, embedded, states):
        arguments = causal(self.borrowed[0].model.rotary_emb, embedded)
        return self.layer(embedded, states, position_ids=None, cache=None, **arguments)

    def save(self, folder):
        """Into the target's own file."""
        target, own = self.borrowed[0], {}
        for name, tensor in self.layer.state_dict().items():
            own[name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")] = tensor
        gate, up = own.pop("mlp.experts.gate_up_proj").chunk(2, dim=1)
        for part, stack in (("gate", gate), ("up", up), ("down", own.pop("mlp.experts.down_proj"))):
            own |= {f"mlp.experts.{expert}.{part}_proj.weight": weight for expert, weight in enumerate(stack)}
        own |= {
            "embed_tokens.weight": target.model.embed_tokens.weight,
            "shared_head.head.weight": target.lm_head.weight,
        }
        prefix, path = f"model.layers.{target.config.num_hidden_layers}", folder / "model.safetensors"
        tensors = load_file(path) | {f"{prefix}.{name}": tensor for name, tensor in own.items()}
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
        return self


class Whole:
    """A draft model."""

    def __init__(self, model, vocab_size):
        self.model, self.vocab_size = model, vocab_size

    @torch.inference_mode()
    def draft_logits(self, history, drafts):
        tokens = torch.tensor([history + drafts[:-1]]).clamp(max=self.model.config.vocab_size - 1)
        return self.model(tokens).logits[0, len(history) - 1 :, : self.vocab_size]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
