"""Drafting heads in plain torch, on transformers' modules. scripts/train-draft-head trains these same ones.

Each takes the model's `hidden_states` in `read`. A call takes a state and the next token for each position, and gives
the next states and the logits of the tokens after those.
"""

import json
import shutil
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig, Qwen3Config
from transformers.modeling_layers import MtpLayer
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention


class Eagle3(nn.Module):
    """`layer` has the options of its block, and `options` those that only a head's config has."""

    def __init__(self, model, layer, token_ids, taps=None, *, own_embedding=False, **options):
        super().__init__()
        self.layer, self.taps, self.options, self.token_ids = layer, taps, options, token_ids
        qwen = layer.get("model_type") == "qwen3"
        config = (Qwen3Config if qwen else LlamaConfig)(**deepcopy(layer), mlp_bias=False, attn_implementation="eager")
        width, model_width, count = config.hidden_size, model.config.hidden_size, len(taps) if taps else 3

        def norm(width=width):
            return LlamaRMSNorm(width, config.rms_norm_eps)

        self.input_norm = norm(count * model_width) if options.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(
            norm(model_width) if options.get("fc_norm") else nn.Identity() for _ in range(count)
        )
        self.fc = nn.Linear(count * model_width, width, bias=False)
        self.embed_tokens = nn.Embedding(config.vocab_size, width) if own_embedding else None
        # A head shares the model's table, and not the factor that a Gemma puts on it.
        self.embed = lambda tokens: (self.embed_tokens or model.get_input_embeddings()).weight[tokens]
        self.midlayer = block = nn.Module()
        block.input_layernorm, block.hidden_norm, block.post_attention_layernorm = norm(), norm(), norm()
        block.self_attn, block.mlp = (Qwen3Attention if qwen else LlamaAttention)(config, 0), LlamaMLP(config)
        for name in "q_proj", "k_proj", "v_proj":
            outputs = getattr(block.self_attn, name).out_features
            setattr(block.self_attn, name, nn.Linear(2 * width, outputs, bias=config.attention_bias))
        self.rotary = LlamaRotaryEmbedding(config)
        self.norm, self.lm_head = norm(), nn.Linear(width, len(token_ids), bias=False)

    def tapped(self, hidden_states):
        layers = len(hidden_states) - 1
        return torch.cat([hidden_states[layer] for layer in self.taps or (2, layers // 2, layers - 3)], -1)

    def read(self, tapped):
        parts = self.input_norm(tapped).chunk(len(self.fc_norm), -1)
        return self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1))

    def forward(self, states, tokens, positions, mask, cache=None):
        block = self.midlayer
        normed = block.hidden_norm(states)
        both = torch.cat([block.input_layernorm(self.embed(tokens)), normed], -1)
        attended, _ = block.self_attn(both, self.rotary(normed, positions), mask, cache)
        hidden = attended + (normed if self.options.get("norm_before_residual") else states)
        hidden = hidden + block.mlp(block.post_attention_layernorm(hidden))
        return self.norm(hidden) if self.options.get("norm_output") else hidden, self.lm_head(self.norm(hidden))

    def save(self, folder, layout="eagle"):
        """As the EAGLE repository, SpecForge or speculators writes one."""
        tensors, config = self.state_dict(), {"draft_vocab_size": len(self.token_ids), **self.options}
        if len(self.token_ids) < self.layer["vocab_size"]:
            tensors["d2t"] = self.token_ids - torch.arange(len(self.token_ids))
            tensors["t2d"] = torch.isin(torch.arange(self.layer["vocab_size"]), self.token_ids)
        if layout == "speculators":
            tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
            config |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
            config |= {"transformer_layer_config": self.layer, "eagle_aux_hidden_state_layer_ids": self.taps}
        elif layout == "specforge":
            config |= {"architectures": ["LlamaForCausalLMEagle3"], **self.layer}
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in self.taps]}
        else:
            config |= {"architectures": ["LlamaForCausalLM"], **self.layer}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class MultiToken(nn.Module):
    """transformers' own layer, for a DeepSeek V3."""

    def __init__(self, model):
        super().__init__()
        config, body = model.config, model.model
        self.number, self.token_ids = config.num_hidden_layers, torch.arange(config.vocab_size)
        self.layer = MtpLayer(config, type(body.layers[-1]), type(body.norm), self.number)
        self.shared = body.embed_tokens, body.rotary_emb, model.lm_head

    def tapped(self, hidden_states):
        return hidden_states[-1]  # transformers gives it after the final norm.

    def read(self, tapped):
        return tapped

    def forward(self, states, tokens, positions, mask, cache=None):
        embed, rotary, lm_head = self.shared
        hidden = self.layer(embed(tokens), states, rotary(states, positions), mask, positions, cache)
        return hidden, lm_head(hidden)

    def save(self, folder, model_folder):
        """A copy of the model's checkpoint, with this as the layer after the last."""
        embed, _, lm_head = self.shared
        own = {"embed_tokens.weight": embed.weight, "shared_head.head.weight": lm_head.weight}
        for name, tensor in self.layer.state_dict().items():
            own[name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")] = tensor
        for expert, down in enumerate(own.pop("mlp.experts.down_proj")):
            gate, up = own["mlp.experts.gate_up_proj"][expert].chunk(2)
            own |= {f"mlp.experts.{expert}.{x}_proj.weight": y for x, y in (("gate", gate), ("up", up), ("down", down))}
        del own["mlp.experts.gate_up_proj"]
        tensors = {f"model.layers.{self.number}.{name}": tensor.detach().clone() for name, tensor in own.items()}
        shutil.copytree(model_folder, folder, dirs_exist_ok=True)
        save_file(load_file(model_folder / "model.safetensors") | tensors, folder / "model.safetensors")


def causal(rows):
    return torch.full((rows, rows), -torch.inf).triu(1)[None, None]


@torch.inference_mode()
def draft_logprobs(model, head, tokens, drafted):
    """[draft, the head's vocabulary]: what each of these drafts was chosen from. Each step starts from nothing."""
    hidden_states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
    states, rows = head.read(head.tapped(hidden_states)), []
    for step in range(len(drafted)):
        following = torch.tensor([[*tokens[1:], *drafted[:step]]])
        guessed, logits = head(states, following, torch.arange(states.shape[1])[None], causal(states.shape[1]))
        states = torch.cat([states, guessed[:, -1:]], 1)
        rows.append(logits[0, -1].double().log_softmax(-1))
    return torch.stack(rows)
