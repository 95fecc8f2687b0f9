from collections import Counter
from math import exp

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from tests.calls import CAT, EOS, call, complete, force
from tests.servers import serve

PROMPT = [40, 41, 42, 41]


@pytest.fixture(scope="module")
def exact_server(tiny_model):
    with serve(tiny_model, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def reference(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)


def logits(reference, ids):
    with torch.no_grad():
        return reference(torch.tensor([ids])).logits[0, -1].double()


def tokens(server, **body):
    return complete(server, **{"prompt": PROMPT, "return_token_ids": True} | body)["token_ids"]


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 0.3},
        {"repetition_penalty": 1.8, "logit_bias": {"41": 4, "50": 3}},
        {"frequency_penalty": -0.7},
        {"frequency_penalty": 0.5, "presence_penalty": 1.5, "logit_bias": {"41": 5, "50": 5}},
        {"allowed_token_ids": [7, 41, 300], "presence_penalty": 2, "frequency_penalty": 0.2},
    ],
)
def test_greedy_picks_follow_the_documented_edits_of_the_reference_logits(exact_server, reference, fields):
    output, own_logprobs = [], []
    for _ in range(24):
        scores = logits(reference, PROMPT + output)
        own = scores.log_softmax(0)
        for token, bias in fields.get("logit_bias", {}).items():
            scores[int(token)] += bias
        for token in set(PROMPT + output):
            scores[token] *= fields.get("repetition_penalty", 1) ** (-1 if scores[token] > 0 else 1)
        for token, count in Counter(output).items():
            scores[token] -= count * fields.get("frequency_penalty", 0) + fields.get("presence_penalty", 0)
        output.append(max(fields.get("allowed_token_ids", range(len(scores))), key=scores.tolist().__getitem__))
        own_logprobs.append(own[output[-1]].item())
    choice = complete(
        exact_server, prompt=PROMPT, max_tokens=24, ignore_eos=True, return_token_ids=True, logprobs=0, **fields
    )
    assert choice["token_ids"] == output != tokens(exact_server, max_tokens=24, ignore_eos=True)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(own_logprobs, abs=1e-3)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1, "top_k": 12},
        {"temperature": 0.5, "top_p": 0.7},
        {"temperature": 1.3, "min_p": 0.3},
        {"temperature": 0.8, "top_k": 10, "top_p": 0.8, "min_p": 0.05},
    ],
)
def test_samples_follow_the_reference_distribution(exact_server, reference, fields):
    scores = sorted(enumerate(logits(reference, PROMPT).tolist()), key=lambda pair: -pair[1])
    weights = [(token, exp((score - scores[0][1]) / fields["temperature"])) for token, score in scores]
    weights = [pair for pair in weights if pair[1] >= fields.get("min_p", 0)][: fields.get("top_k")]
    kept, total = {}, sum(weight for _, weight in weights)
    for token, weight in weights:
        if sum(kept.values()) < fields.get("top_p", 1) * total:
            kept[token] = weight
    body = {"prompt": PROMPT, "max_tokens": 1, "n": 128, "return_token_ids": True, **fields}
    replies = [call(exact_server, "/v1/completions", {**body, "seed": seed}).json for seed in range(12)]
    drawn = Counter(choice["token_ids"][0] for reply in replies for choice in reply["choices"])
    assert drawn.keys() == kept.keys()
    expected = [weight / sum(kept.values()) * drawn.total() for weight in kept.values()]
    assert chisquare([drawn[token] for token in kept], expected).pvalue > 0.001


@pytest.mark.parametrize("fields", [{"temperature": 1e-6}, {"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-6}])
def test_settings_next_to_greedy_give_the_greedy_text(real_server, fields):
    assert complete(real_server, max_tokens=6, **fields)["text"] == complete(real_server, max_tokens=6)["text"]


def test_min_tokens_holds_back_even_a_forced_end(tiny_server):
    assert tokens(tiny_server, logit_bias=force(EOS), min_tokens=3)[3:] == [EOS]
    assert EOS not in tokens(tiny_server, logit_bias=force(EOS), min_tokens=3)[:3]


def test_a_bad_word_is_never_completed_however_it_is_pushed(real_server):
    assert "cat" not in complete(real_server, logit_bias=force(CAT), bad_words=["cat"], max_tokens=4)["text"].split()
    words = complete(real_server, logit_bias=force(CAT), bad_words=["cat cat"], max_tokens=4, return_token_ids=True)
    assert [token == CAT for token in words["token_ids"]] == [True, False, True, False]


def test_rules_that_leave_no_token_are_the_requests_own_error(real_server):
    reply = call(real_server, "/v1/completions", {"prompt": "Hi", "allowed_token_ids": [CAT], "bad_words": ["cat"]})
    assert reply.status == 400
    assert "allow no next token" in reply.json["error"]["message"]
