"""Llama 1 to 3, and the models that share its architecture, such as SmolLM2 and TinyLlama."""

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.cache import Cache, KeysAndValues
from greenroom.models.config import Count, Positive, SmallCount, parse_config
from greenroom.models.layers import Attention, GatedMlp, RmsNorm, Vocabulary
from greenroom.models.rope import RopeConfig, rope_frequencies
from greenroom.models.weights import Weights


class LlamaConfig(RopeConfig, frozen=True, kw_only=True):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: SmallCount
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: SmallCount | None = None
    max_position_embeddings: Count = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


class Block:
    def __init__(self, config: LlamaConfig, weights: Weights, kv: KeysAndValues, layer: int) -> None:
        name, width = f"model.layers.{layer}", config.hidden_size
        self.attention_norm = RmsNorm(weights, f"{name}.input_layernorm", width, config.rms_norm_eps)
        self.attention = Attention(
            weights,
            f"{name}.self_attn",
            kv=kv,
            width=width,
            heads=config.num_attention_heads,
            bias=config.attention_bias,
        )
        self.mlp_norm = RmsNorm(weights, f"{name}.post_attention_layernorm", width, config.rms_norm_eps)
        self.mlp = GatedMlp(
            weights,
            f"{name}.mlp",
            width=width,
            inner=config.intermediate_size,
            activation=config.hidden_act,
            bias=config.mlp_bias,
        )

    def __call__(self, ops: Operations, hidden: Tensor, angles: Tensor, *, last: bool) -> Tensor:
        attended = self.attention(ops, self.attention_norm(ops, hidden), angles)
        if last:  # The cache is written, and nothing will read the other rows.
            hidden, attended = ops.keep_sampled(hidden), ops.keep_sampled(attended)
        hidden = self.attention.output(ops, attended, add_to=hidden)
        return self.mlp(ops, self.mlp_norm(ops, hidden), add_to=hidden)


class Llama:
    def __init__(self, config_json: bytes, weights: Weights, cache: Cache) -> None:
        config = parse_config(config_json, LlamaConfig)
        width, heads = config.hidden_size, config.num_attention_heads
        kv_heads, head_dim = config.num_key_value_heads or heads, config.head_dim or width // heads
        self.vocab_size = config.vocab_size
        self.context_tokens = config.max_position_embeddings
        self.frequencies = rope_frequencies(config, head_dim)
        self.embedding = Vocabulary(weights, "model.embed_tokens", self.vocab_size, width)
        self.blocks = [
            Block(config, weights, cache.keys_and_values(layer, kv_heads, head_dim), layer)
            for layer in range(config.num_hidden_layers)
        ]
        self.norm = RmsNorm(weights, "model.norm", width, config.rms_norm_eps)
        tied = config.tie_word_embeddings
        self.head = self.embedding if tied else Vocabulary(weights, "lm_head", self.vocab_size, width)

    def __call__(self, ops: Operations) -> None:
        hidden, angles = self.embedding.look_up(ops), ops.rope_angles(self.frequencies)
        for block in self.blocks:
            hidden = block(ops, hidden, angles, last=block is self.blocks[-1])
        self.head.sample(ops, self.norm(ops, hidden))
