"""DeepSeek V3 and R1, which are V2 with another router."""

from functools import partial
from typing import Literal

from greenroom.kernels.operations.experts import Routing
from greenroom.models.cache import Cache
from greenroom.models.config import Count, Natural, Positive, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.families.deepseek_v2 import DeepseekConfig, deepseek_layers
from greenroom.models.family import Family, Model
from greenroom.models.heads.head import Tables
from greenroom.models.heads.multi_token import MultiTokenLayer
from greenroom.models.layers.decoder import Decoder
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.standard import Layers, standard_block, standard_decoder, standard_norm
from greenroom.models.weights import Weights


class DeepseekV3Config(DeepseekConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 4096
    first_k_dense_replace: Natural = 3
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    n_group: SmallCount = 8
    topk_group: SmallCount = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    num_nextn_predict_layers: Natural | None = None
    num_mtp_layers: Natural = 1  # The same, as transformers spells it.


def _layers(config: DeepseekV3Config, weights: Weights, cache: Cache) -> Layers:
    routing = Routing(
        config.num_experts_per_tok,
        "sigmoid",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
        group_best=2,
    )
    return deepseek_layers(config, weights, cache, routing, config.first_k_dense_replace, corrected=True)


def build(config: DeepseekV3Config, weights: Weights, cache: Cache) -> Model:
    return standard_decoder(config, weights, _layers(config, weights, cache))


def build_multi_token(config: DeepseekV3Config, weights: Weights, cache: Cache, model: Decoder) -> MultiTokenLayer:
    """It is stored as the layer after the last, with copies of the embedding and the head, which aren't read."""
    if 0 in (config.num_nextn_predict_layers, config.num_mtp_layers):
        raise ModelError("config.json sets num_nextn_predict_layers to 0")
    layer, width, norm = config.num_hidden_layers, config.hidden_size, partial(standard_norm, config, weights)
    name = f"model.layers.{layer}"
    return MultiTokenLayer(
        model,
        Tables(model, weights),
        norm(f"{name}.enorm"),
        norm(f"{name}.hnorm"),
        Linear(weights, {f"{name}.eh_proj": width}, 2 * width, least_bits=8),
        standard_block(norm, name, *_layers(config, weights, cache)(layer, name)),
        norm(f"{name}.shared_head.norm"),
    )


DEEPSEEK_V3 = Family(("DeepseekV3ForCausalLM",), DeepseekV3Config, build, build_multi_token)
