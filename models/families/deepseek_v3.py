"""DeepSeek V3 and R1, which are V2 with another router. The layers that predict further tokens are left unread."""

from typing import Literal

from greenroom.kernels.operations.experts import Routing
from greenroom.models.cache import Cache
from greenroom.models.config import Count, Natural, Positive, SmallCount
from greenroom.models.families.deepseek_v2 import DeepseekConfig, deepseek_decoder
from greenroom.models.family import Family, Model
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


def build(config: DeepseekV3Config, weights: Weights, cache: Cache) -> Model:
    routing = Routing(
        config.num_experts_per_tok,
        "sigmoid",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
        group_best=2,
    )
    return deepseek_decoder(config, weights, cache, routing, config.first_k_dense_replace, corrected=True)


DEEPSEEK_V3 = Family(("DeepseekV3ForCausalLM",), DeepseekV3Config, build)
