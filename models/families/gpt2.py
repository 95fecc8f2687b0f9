"""GPT-2: learned positions, layer norms, biases everywhere, and matrices that are stored transposed."""

from functools import partial

from msgspec import field

from greenroom.models.cache import Cache
from greenroom.models.config import Count, DecoderConfig, Positive, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model
from greenroom.models.layers.attention import Attention, Projections
from greenroom.models.layers.decoder import Block, Decoder
from greenroom.models.layers.linear import Linear, table
from greenroom.models.layers.mlp import Mlp, find_activation
from greenroom.models.layers.norms import LayerNorm
from greenroom.models.weights import Weights


class Gpt2Config(DecoderConfig, frozen=True, kw_only=True):
    refused = ("add_cross_attention",)

    vocab_size: Count = 50_257
    hidden_size: Count = field(name="n_embd", default=768)
    num_hidden_layers: SmallCount = field(name="n_layer", default=12)
    max_position_embeddings: Count = field(name="n_positions", default=1024)
    tie_word_embeddings: bool = True
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False


def build(config: Gpt2Config, weights: Weights, cache: Cache) -> Model:
    width, inner = config.hidden_size, config.n_inner or 4 * config.hidden_size
    head_dim = width // config.n_head
    if width % (2 * config.n_head):
        raise ModelError(f"an n_embd of {width} can't be cut into {config.n_head} heads of an even size")
    heads, _ = weights.share.heads(config.n_head, config.n_head)
    mixed, inner = heads.times(head_dim), weights.share.cut(inner, "MLP columns")
    linear = partial(Linear, weights, bias=True, stored_transposed=True)
    norm = partial(LayerNorm, weights, width=width, epsilon=config.layer_norm_epsilon)

    def block(layer: int) -> Block:
        name = f"transformer.h.{layer}"
        qkv = linear({f"{name}.attn.c_attn": 3 * width}, width, least_bits=8, widths=[mixed] * 3)
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        attention = Attention(
            Projections(qkv, linear({f"{name}.attn.c_proj": width}, mixed)),
            cache.keys_and_values(layer, heads, head_dim),
            rope=None,
            scale=scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        )
        up, down = linear({f"{name}.mlp.c_fc": inner}, width), linear({f"{name}.mlp.c_proj": width}, inner)
        mlp = Mlp(up, find_activation(config.activation_function), down)
        return Block(norm(f"{name}.ln_1"), attention, norm(f"{name}.ln_2"), mlp)

    positions = table(weights, "transformer.wpe", config.max_position_embeddings, width)
    return Decoder(config, weights, block, norm("transformer.ln_f"), embedding="transformer.wte", positions=positions)


GPT2 = Family(("GPT2LMHeadModel",), Gpt2Config, build)
