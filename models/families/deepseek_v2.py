"""DeepSeek V2 and V2-Lite: latent attention, and experts after the first few layers."""

from typing import Literal

from greenroom.kernels.operations.experts import Routing
from greenroom.models.cache import Cache
from greenroom.models.config import Count, Natural, Positive, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.family import Family, Model
from greenroom.models.layers.experts import Experts, Mixture, Router
from greenroom.models.layers.latent import LatentAttention, LatentConfig
from greenroom.models.layers.mlp import GatedMlp
from greenroom.models.layers.protocols import Residual
from greenroom.models.layers.standard import Layers, standard_decoder, standard_mlp
from greenroom.models.weights import Weights


class DeepseekConfig(LatentConfig, frozen=True, kw_only=True):
    """What V2 and V3 both have."""

    moe_intermediate_size: Count
    n_routed_experts: SmallCount
    n_shared_experts: Natural
    num_experts_per_tok: SmallCount
    moe_layer_freq: Literal[1] = 1


class DeepseekV2Config(DeepseekConfig, frozen=True, kw_only=True):
    refused = ("norm_topk_prob",)  # transformers ignores it, and DeepSeek's own code doesn't.

    mlp_bias: bool = False
    first_k_dense_replace: Natural = 0
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    n_group: SmallCount | None = None
    topk_group: SmallCount | None = None
    routed_scaling_factor: Positive = 1.0


def deepseek_layers(
    config: DeepseekConfig,
    weights: Weights,
    cache: Cache,
    routing: Routing,
    dense_layers: int,
    *,
    mlp_bias: bool = False,
    corrected: bool = False,
) -> Layers:
    width, inner, activation = config.hidden_size, config.moe_intermediate_size, config.hidden_act
    count, shared_inner = config.n_routed_experts, inner * config.n_shared_experts

    def mixture(name: str) -> Mixture:
        correction = f"{name}.gate.e_score_correction_bias" if corrected else None
        return Mixture(
            Router(weights, f"{name}.gate", routing, width=width, experts=count, correction=correction),
            Experts(weights, f"{name}.experts", experts=count, width=width, inner=inner, activation=activation),
            shared_experts(f"{name}.shared_experts") if shared_inner else None,
        )

    def shared_experts(name: str) -> GatedMlp:
        return GatedMlp(weights, name, width=width, inner=shared_inner, activation=activation, bias=mlp_bias)

    def layers(layer: int, name: str) -> tuple[LatentAttention, Residual]:
        attention = LatentAttention(config, weights, f"{name}.self_attn", cache, layer)
        if layer < dense_layers:
            return attention, standard_mlp(config, weights, f"{name}.mlp", bias=mlp_bias)
        return attention, mixture(f"{name}.mlp")

    return layers


def build(config: DeepseekV2Config, weights: Weights, cache: Cache) -> Model:
    routing = Routing(config.num_experts_per_tok, normalize=False, scale=config.routed_scaling_factor)
    if config.topk_method == "group_limited_greedy":
        if not (config.n_group and config.topk_group):
            raise ModelError("config.json's topk_method needs n_group and topk_group")
        routing = routing._replace(groups=config.n_group, top_groups=config.topk_group)
    if not config.rope_interleave:
        raise ModelError("config.json turns rope_interleave off, which only DeepSeek V3 supports")
    layers = deepseek_layers(config, weights, cache, routing, config.first_k_dense_replace, mlp_bias=config.mlp_bias)
    return standard_decoder(config, weights, layers)


DEEPSEEK_V2 = Family(("DeepseekV2ForCausalLM",), DeepseekV2Config, build)
