"""What Gemma's generations share: alternating windows, and a norm on each side of the attention and of the MLP."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.messages.model import AttentionKind
from greenroom.models.config import FULL, SLIDING, Count, LayerTypes, Positive, SmallCount, listed_type, sliding
from greenroom.models.layers.decoder import Decoder, Layer, MixerBlock
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.protocols import Mixer, Shared
from greenroom.models.rope import RopeConfig
from greenroom.models.weights import Weights

FeedForward = Callable[[Operations, Tensor], Tensor]  # From the hidden state, which it norms itself.


class GemmaConfig(RopeConfig, frozen=True, kw_only=True):
    """A multimodal checkpoint's config leaves out whatever has its default."""

    zero_centered: ClassVar[bool] = True

    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: SmallCount = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: SmallCount | None = 256
    max_position_embeddings: Count = 131_072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    sliding_window: Count | None = 4096
    layer_types: LayerTypes | None = None
    final_logit_softcapping: Positive | None = None

    @property
    @abstractmethod
    def period(self) -> int:
        """Unless the types are listed, one layer in so many has full attention."""

    def layer_type(self, layer: int) -> str:
        if self.layer_types is None:
            return SLIDING if (layer + 1) % self.period else FULL
        return listed_type(self, self.layer_types, layer)

    def reach(self, layer: int) -> tuple[AttentionKind, int]:
        return sliding(self.sliding_window if self.layer_type(layer) == SLIDING else None)


def gemma_norm(config: GemmaConfig, weights: Weights, name: str | None, width: int | None = None) -> RmsNorm:
    return RmsNorm(weights, name, width or config.hidden_size, config.rms_norm_eps, zero_centered=config.zero_centered)


def gemma_mlp(config: GemmaConfig, weights: Weights, name: str) -> GatedMlp:
    width, inner = config.hidden_size, config.intermediate_size
    return GatedMlp(weights, f"{name}.mlp", width=width, inner=inner, activation=config.hidden_activation)


@dataclass
class SandwichBlock(MixerBlock):
    after_mixer: RmsNorm
    feed_forward: FeedForward
    after_feed_forward: RmsNorm

    def __call__(self, ops: Operations, hidden: Tensor, shared: Shared, *, last: bool) -> Tensor:
        hidden, mixed = self.mix(ops, hidden, shared, last=last)
        hidden = self.after_mixer(ops, self.mixer.output(ops, mixed), add_to=hidden)
        return self.after_feed_forward(ops, self.feed_forward(ops, hidden), add_to=hidden)


def sandwich(config: GemmaConfig, weights: Weights, name: str, attention: Mixer) -> SandwichBlock:
    mlp_norm, mlp = gemma_norm(config, weights, f"{name}.pre_feedforward_layernorm"), gemma_mlp(config, weights, name)
    return SandwichBlock(
        gemma_norm(config, weights, f"{name}.input_layernorm"),
        attention,
        gemma_norm(config, weights, f"{name}.post_attention_layernorm"),
        lambda ops, hidden: mlp(ops, mlp_norm(ops, hidden)),
        gemma_norm(config, weights, f"{name}.post_feedforward_layernorm"),
    )


def gemma_decoder(
    config: GemmaConfig, weights: Weights, block: Callable[[int, str], Layer], together: int = 1
) -> Decoder:
    """`block` builds a layer from its number and the prefix of its tensors' names."""
    return Decoder(
        config,
        weights,
        lambda layer: block(layer, f"model.layers.{layer}"),
        gemma_norm(config, weights, "model.norm"),
        embedding_scale=config.hidden_size**0.5,
        softcap=config.final_logit_softcapping,
        together=together,
    )
