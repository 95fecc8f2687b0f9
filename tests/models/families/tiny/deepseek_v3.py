from tests.models.families.cases import Case
from tests.models.families.tiny.deepseek_v2 import DEEPSEEK, YARN

NO_EFFECT = {"pretraining_tp"}  # How training sliced the matmuls.

CASES = [
    Case(
        "yarn",
        "DeepseekV3ForCausalLM",
        DEEPSEEK
        | {
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "num_nextn_predict_layers": 1,
            "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.6},
        },
    ),
    Case(
        "one-group-in-halves",
        "DeepseekV3ForCausalLM",
        DEEPSEEK | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "rope_interleave": False},
    ),
]
