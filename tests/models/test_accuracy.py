"""Logprobs against transformers."""

import random
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer

from greenroom.kernels.cpu.paths import PATH_VARIABLE, runnable_paths
from greenroom.messages.model import pages_for
from greenroom.models.runner import Chunk
from tests.checkpoints import TINY_CONFIG, real_checkpoint, tiny_checkpoint
from tests.models.arena import Arena

TEXT = """<|im_start|>user
Why do theatres have a green room? Answer, then write a Python function that counts the seats.<|im_end|>
<|im_start|>assistant
Actors wait there before they go on stage. Nobody is sure where the name comes from, though it was in use by 1700.

```python
def count_seats(rows: list[int]) -> int:
    return sum(rows)
```

With 12 rows of 25 seats, the function returns 300. Tell me if the balcony should be counted as well, and whether
wheelchair spaces are sold as seats, since the fire certificate usually lists them apart.<|im_end|>"""

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "plain": {},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied": {"tie_word_embeddings": True},
    "sharded": {"shards": 3},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "derived head sizes": {"hidden_size": 84, "head_dim": None, "num_key_value_heads": None},
    "theta": {"rope_theta": 500.0},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3 rope": {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "rope parameters": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 900.0, **LLAMA3}},
}


@cache
def theirs(folder, dtype, tokens):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0, :-1].double().log_softmax(-1)


def ours(folder, dtype, tokens, quantization=None):
    """For each position, the ids and logprobs of the token that follows it and of the 20 likeliest."""
    with Arena(folder, dtype, quantization=quantization) as arena:
        chunk = Chunk(tokens, 0, [range(pages_for(len(tokens)))], None, targets=tokens[1:], target_top=20)
        (pick,) = arena.runner().run([chunk])
    pairs = [[(token, score.chosen), *score.top] for token, score in zip(tokens[1:], pick.scores, strict=True)]
    ids, logprobs = torch.tensor(pairs, dtype=torch.float64).unbind(-1)
    return ids.long(), logprobs


def errors_of(folder, dtype, tokens):
    ids, logprobs = ours(folder, dtype, tokens)
    return (logprobs - theirs(folder, "float32", tokens).gather(1, ids)).abs()


def assert_bfloat16_is_no_further_than_theirs(folder, tokens):
    ids, logprobs = ours(folder, "bfloat16", tokens)
    exact, rounded = (theirs(folder, dtype, tokens).gather(1, ids) for dtype in ("float32", "bfloat16"))
    assert (logprobs - exact).abs().mean() <= (rounded - exact).abs().mean()
    assert (logprobs - exact).abs().max() <= (rounded - exact).abs().max()


@pytest.fixture(params=runnable_paths())
def each_path(request, monkeypatch):
    monkeypatch.setenv(PATH_VARIABLE, request.param)


@pytest.fixture(scope="module", params=VARIANTS.values(), ids=VARIANTS)
def variant(request, tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), **request.param)


@pytest.fixture(scope="module")
def random_tokens():
    return tuple(random.Random(0).choices(range(TINY_CONFIG["vocab_size"]), k=200))


@pytest.fixture(scope="module")
def real():
    folder = real_checkpoint()
    return folder, tuple(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids)


def test_each_variant_of_llama_matches_in_float32(each_path, variant, random_tokens):
    assert errors_of(variant, "float32", random_tokens).max() < 1e-4


def test_a_tiny_model_in_bfloat16_is_no_further_than_transformers_own(each_path, tmp_path, random_tokens):
    assert_bfloat16_is_no_further_than_theirs(tiny_checkpoint(tmp_path, attention_bias=True), random_tokens)


def test_a_real_model_in_float32_is_within_a_thousandth(each_path, real):
    folder, tokens = real
    assert errors_of(folder, "float32", tokens).max() < 1e-3


def test_a_real_model_in_bfloat16_is_no_further_than_transformers_own(each_path, real):
    assert_bfloat16_is_no_further_than_theirs(*real)


# The bounds are the divergences of llama.cpp's Q8_0 and Q4_0 on this model, from scripts/measure-quantization.
@pytest.mark.parametrize(("quantization", "bound"), [("int8", 0.0043), ("int4", 0.23)])
def test_a_quantized_real_model_stays_near_float32(each_path, real, quantization, bound):
    folder, tokens = real
    ids, logprobs = ours(folder, "auto", tokens, quantization)
    exact = theirs(folder, "float32", tokens).gather(1, ids)
    # The 20 likeliest tokens, and all the others as one.
    p, q = (
        torch.cat([x, (1 - x.sum(1, True)).clamp_min(1e-6)], 1) for x in (exact[:, 1:].exp(), logprobs[:, 1:].exp())
    )
    assert (p * (p / q).log()).sum(1).mean() < bound
