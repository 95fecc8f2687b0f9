"""A checkpoint's own code. Running it leaves a mark, and each `quirk` is something that the fallback must refuse."""

import os
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Path(os.environ["WOMBAT_MARK"]).touch()


class WombatTokenizer(PreTrainedTokenizerFast):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.chat_template = "Dig: {{ messages[0]['content'] }}"


class WombatConfig(PreTrainedConfig):
    model_type = "wombat"

    def __init__(self, quirk=None, **options):
        self.vocab_size, self.hidden_size, self.max_position_embeddings, self.quirk = 509, 30, 512, quirk
        super().__init__(**options)


class WombatForCausalLM(PreTrainedModel):
    config_class = WombatConfig
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.tokens = nn.Embedding(config.vocab_size, width)
        self.gain = nn.Parameter(torch.ones(width))
        self.qkv = nn.Linear(width, 3 * width)
        self.lm_head = nn.Linear(width, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, position_ids=None, attention_mask=None, past_key_values=None, **_):
        quirk, counted = self.config.quirk, torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        positions = counted if position_ids is None or quirk == "counts" else position_ids
        if quirk == "starts late" and position_ids is None:
            positions = positions + 2
        if quirk == "asks the cache" and past_key_values is not None:
            positions = positions + past_key_values.get_seq_length()
        if quirk == "stretches":  # By the longest sequence, as dynamic RoPE does.
            positions = positions / (1 + positions.max() // 256)
        x = self.tokens(input_ids) + (positions[..., None] * self.gain).sin()
        if quirk == "convolves":
            x = x + x.roll(1, 1)
        if quirk == "uses a weight":
            x = x + torch.sum(self.qkv.weight)
        overlay = (lambda batch, head, query, key: key % 2 == 0) if quirk == "skips keys" else None
        mask = create_causal_mask(self.config, x, attention_mask, None, and_mask_function=overlay)
        mask = x.new_zeros(1) + mask if quirk == "biases" else mask
        queries, keys, values = self.qkv(x).unflatten(2, (9, -1)).transpose(1, 2).chunk(3, 1)
        extras = {"position_bias": x} if quirk == "passes more" else {}
        attended, _ = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation](
            self, queries, keys, values, mask, **extras
        )
        logits = self.lm_head(nn.functional.silu(x + attended.flatten(2)))
        return CausalLMOutputWithPast(logits=logits.relu() if quirk == "clips" else logits)
