"""GPTQModel and llm-compressor save some families under names that transformers never writes."""

import re
import shutil

import pytest
import torch

from tests.models.arena import Arena
from tests.models.families.scoring import random_tokens, score
from tests.models.quantized.cases import CASES
from tests.models.quantized.writers import read, write

PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def llmcompressors_mixtral(name, tensor):
    return {re.sub(r"\bw\d\b", lambda match: PROJECTIONS[match[0]], name): tensor}


def gptqmodels_mixtral(name, tensor):
    return llmcompressors_mixtral(name.replace("block_sparse_moe", "mlp"), tensor)


def gptqmodels_phi3(name, tensor):
    if "gate_up_proj" not in name:
        return {name: tensor}
    halves = zip(("gate_proj", "up_proj"), tensor.chunk(2), strict=True)
    return {name.replace("gate_up_proj", projection): half.clone() for projection, half in halves}


def logprobs(folder):
    with Arena(folder, "float32") as arena:
        return score(arena, arena.runner(threads=1, max_model_len=20), random_tokens(20))[1]


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("ct-w4a16-moe", llmcompressors_mixtral),
        ("ct-w4a16-moe", gptqmodels_mixtral),
        ("ct-w4a16-asymmetric", gptqmodels_phi3),
    ],
)
def test_another_spelling_gives_the_same_bits(save, name, respell, tmp_path):
    usual = save(CASES[name]).folder
    folder, tensors = shutil.copytree(usual, tmp_path / "respelled"), read(usual)
    respelled = {new: x for item in tensors.items() for new, x in respell(*item).items()}
    assert respelled.keys() != tensors.keys()
    write(folder, respelled)
    assert torch.equal(logprobs(folder), logprobs(usual))
