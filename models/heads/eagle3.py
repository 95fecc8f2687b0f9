"""An EAGLE-3 head: one Llama block that attends to tokens and states side by side, with a vocabulary of its own."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.cache import Cache
from greenroom.models.errors import ModelError
from greenroom.models.heads.eagle3_config import Eagle3Config
from greenroom.models.heads.head import Tables
from greenroom.models.layers.attention import Attention, keys_and_values, projections
from greenroom.models.layers.decoder import Decoder
from greenroom.models.layers.linear import Linear, table
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.protocols import sharing
from greenroom.models.layers.standard import standard_mlp
from greenroom.models.parts import Part
from greenroom.models.weights import Vector, Weights


class Eagle3:
    def __init__(self, config: Eagle3Config, weights: Weights, cache: Cache, model: Decoder) -> None:
        layers, model_width = len(model.blocks), model.embedding.row_elements
        self.taps = config.eagle_aux_hidden_state_layer_ids or (2, layers // 2, layers - 3)
        _check_fit(config, model, self.taps)
        name, width, fused_width = config.layer_name, config.hidden_size, len(self.taps) * model_width
        vocab, guessed = config.vocab_size, config.draft_vocab_size or config.vocab_size

        def norm(name: str, width: int = width) -> RmsNorm:
            return RmsNorm(weights, name, width, config.rms_norm_eps)

        self.config, tables = config, Tables(model, weights)
        self.fused_norm = norm("input_norm", fused_width) if config.norm_before_fc else None
        self.tap_norms = [norm(f"fc_norm.{tap}", model_width) for tap in range(len(self.taps)) if config.fc_norm]
        self.fuse = Linear(weights, {"fc": width}, fused_width, bias=config.has_fc_bias, least_bits=8)
        self.embedding = table(weights, "embed_tokens", vocab, width) if config.has_embedding else tables.embedding()
        self.token_norm, self.state_norm = norm(f"{name}.input_layernorm"), norm(f"{name}.hidden_norm")
        projected = projections(config, weights, f"{name}.self_attn", bias=config.attention_bias, inputs=2 * width)
        self.attention = Attention(projected, keys_and_values(config, cache, layers), config.rope())
        if config.has_qk_norms:
            self.attention.query_norm = norm(f"{name}.self_attn.q_norm", config.head_size)
            self.attention.key_norm = norm(f"{name}.self_attn.k_norm", config.head_size)
        self.mlp_norm = norm(f"{name}.post_attention_layernorm")
        self.mlp = standard_mlp(config, weights, f"{name}.mlp", bias=config.mlp_bias)
        self.norm = norm("norm")
        shares_head = guessed == vocab and not config.has_lm_head
        self.head = tables.head() if shares_head else table(weights, "lm_head", guessed, width)
        offsets = Part("d2t", (guessed,), view=partial(_token_ids, model.vocab_size), dtypes=("I64", "I32"))
        self.token_ids = Vector(weights, [offsets]) if guessed < vocab else None

    def read(self, ops: Operations, tapped: Sequence[Tensor]) -> Tensor:
        fused = ops.concatenate(tapped)
        fused = self.fused_norm(ops, fused) if self.fused_norm else fused
        if self.tap_norms:
            each = zip(self.tap_norms, fused.chunk(len(tapped), 1), strict=True)
            fused = ops.concatenate([norm(ops, part) for norm, part in each])
        return self.fuse(ops, fused)

    def __call__(self, ops: Operations, embedded: Tensor, states: Tensor) -> Tensor:
        normed = self.state_norm(ops, states)
        both = ops.concatenate([self.token_norm(ops, embedded), normed])
        mixed = ops.keep_sampled(self.attention(ops, both, sharing(ops)))
        hidden = ops.keep_sampled(normed if self.config.norm_before_residual else states)
        hidden = self.attention.output(ops, mixed, add_to=hidden)
        hidden = self.mlp(ops, self.mlp_norm(ops, hidden), add_to=hidden)
        normed = self.norm(ops, hidden)
        ops.guess(normed, self.head.packed, self.token_ids.data if self.token_ids else None)
        return normed if self.config.norm_output else hidden


def _check_fit(config: Eagle3Config, model: Decoder, taps: tuple[int, ...]) -> None:
    layers, width = len(model.blocks), model.embedding.row_elements
    if config.num_hidden_layers != 1:
        raise ModelError(f"it has {config.num_hidden_layers} layers, and only heads of one are supported")
    if (expected := config.target_hidden_size or config.hidden_size) != width:
        raise ModelError(f"it reads hidden states of size {expected}, and the model's have {width}")
    if config.vocab_size != model.vocab_size:
        raise ModelError(f"it is for a vocabulary of {config.vocab_size} tokens, and the model has {model.vocab_size}")
    if (config.draft_vocab_size or 0) > config.vocab_size:
        raise ModelError(f"its draft_vocab_size of {config.draft_vocab_size} is larger than its vocab_size")
    if not 0 <= min(taps) <= max(taps) <= layers:
        raise ModelError(f"it reads the inputs of layers {list(taps)}, and the model has {layers} layers")
    if config.hidden_size != width and not (config.has_embedding and config.has_lm_head):
        raise ModelError(
            f"it lacks an embed_tokens or an lm_head, and the model's have a width of {width}, not its own"
        )


def _token_ids(vocab_size: int, offsets: Tensor) -> Tensor:
    """d2t holds what to add to each of the head's ids. t2d says the same the other way round, and isn't read."""
    ids = offsets + torch.arange(len(offsets))
    if not 0 <= ids.min() <= ids.max() < vocab_size:
        raise ModelError(f"d2t leads outside the model's {vocab_size} tokens")
    return ids
