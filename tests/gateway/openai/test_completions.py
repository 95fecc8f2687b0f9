import uuid

import pytest

from tests.calls import CAT, EOS, P, call, complete, force


def create(server, **fields):
    return server.client().completions.create(**{"model": server.model, "prompt": P, "temperature": 0} | fields)


def said(server, stream, **fields):
    """The texts sent, and the last choice."""
    replies = list(create(server, stream=True, **fields)) if stream else [create(server, **fields)]
    return [reply.choices[0].text for reply in replies], replies[-1].choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_the_first_space_is_kept(real_server, stream):
    texts, last = said(real_server, stream, max_tokens=3, logit_bias=force(CAT))
    assert ("".join(texts), last.finish_reason) == (" cat cat cat", "length")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stop", "text", "reason"), [("t cat c", " ca", "t cat c"), (" cat dog", " cat" * 6, None)])
def test_a_stop_string_cuts_the_text_only_if_it_completes(real_server, stream, stop, text, reason):
    texts, last = said(real_server, stream, max_tokens=6, logit_bias=force(CAT), stop=stop)
    assert ("".join(texts), last.stop_reason, last.finish_reason) == (text, reason, "stop" if reason else "length")


def test_usage_and_logprobs_are_cut_at_a_stop_string(real_server):
    reply = create(
        real_server, logit_bias=force(CAT), stop="t cat c", logprobs=0, extra_body={"include_stop_str_in_output": True}
    )
    assert reply.choices[0].text == " cat cat c"
    assert reply.usage.completion_tokens == len(reply.choices[0].logprobs.tokens) == 3


def test_a_stop_id_ends_the_answer_and_is_its_stop_reason(real_server):
    choice = complete(real_server, logit_bias=force(CAT), stop_token_ids=[CAT])
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("", "stop", CAT)


def test_ignore_eos_goes_on_past_it(real_server):
    assert complete(real_server, logit_bias=force(EOS), return_token_ids=True)["token_ids"] == [EOS]
    choice = complete(real_server, logit_bias=force(EOS), max_tokens=2, ignore_eos=True, skip_special_tokens=False)
    assert (choice["text"], choice["finish_reason"]) == ("<|im_end|>" * 2, "length")


def test_a_cache_hit_shows_only_in_cached_tokens(tiny_server):
    salt = str(uuid.uuid4())
    usages = [
        create(tiny_server, prompt=[*range(200, 300)], extra_body={"cache_salt": each}).usage
        for each in (salt, salt + "b", None, salt)
    ]
    assert [usage.prompt_tokens for usage in usages] == [100] * 4
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 0, 0, 96]


def test_each_prompt_of_a_batch_has_n_choices_in_order(tiny_server):
    fields = {"n": 2, "seed": 3, "temperature": 1, "max_tokens": 5, "extra_body": {"ignore_eos": True}}
    batch = create(tiny_server, prompt=["one", "another one"], **fields)
    alone = [create(tiny_server, prompt=prompt, **fields) for prompt in ("one", "another one")]
    assert [choice.index for choice in batch.choices] == [0, 1, 2, 3]
    assert [choice.text for choice in batch.choices] == [choice.text for reply in alone for choice in reply.choices]
    assert batch.choices[0].text != batch.choices[1].text
    assert batch.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone)
    assert batch.usage.completion_tokens == 20


def test_the_seed_that_a_request_was_given_repeats_it(tiny_server):
    first = create(tiny_server, prompt="Hi", temperature=1)
    assert create(tiny_server, prompt="Hi", temperature=1, seed=first.seed).choices == first.choices
    assert create(tiny_server, prompt="Hi", temperature=1).seed != first.seed


def test_echo_scores_every_prompt_token_whether_it_is_cached_or_not(tiny_server):
    prompt = [*range(100, 400)]
    cold = complete(tiny_server, prompt=prompt, echo=True, logprobs=1, cache_salt=str(uuid.uuid4()))
    complete(tiny_server, prompt=prompt)
    assert [complete(tiny_server, prompt=prompt, echo=True, logprobs=1) for _ in range(2)] == [cold, cold]
    first, *others = cold["logprobs"]["token_logprobs"][:300]
    assert first is None
    assert len(others) == 299
    assert all(logprob < 0 for logprob in others)


def test_scoring_an_answer_gives_the_logprobs_that_it_was_sampled_with(real_server):
    answer = complete(real_server, logprobs=2, temperature=1, seed=1, max_tokens=8, return_token_ids=True)
    scored = complete(real_server, prompt=P + answer["token_ids"], echo=True, logprobs=2, max_tokens=0)
    assert scored["text"] == "The price is" + answer["text"]
    for name in ("tokens", "token_logprobs", "top_logprobs"):
        assert scored["logprobs"][name][3:] == answer["logprobs"][name]


def test_offsets_point_at_each_token_in_the_echoed_text(real_server):
    fields = {"prompt": "Café prices:", "echo": True, "logprobs": 0, "max_tokens": 4}
    whole = create(real_server, **fields).choices[0]
    assert whole.text.startswith("Café prices:")
    for token, offset in zip(whole.logprobs.tokens, whole.logprobs.text_offset, strict=True):
        assert whole.text[offset:].startswith(token)
    streamed = [chunk.choices[0] for chunk in create(real_server, stream=True, **fields)]
    assert "".join(chunk.text for chunk in streamed) == whole.text
    assert [offset for chunk in streamed for offset in chunk.logprobs.text_offset] == whole.logprobs.text_offset


def test_prompt_logprobs_have_the_shape_that_vllm_gives_them(real_server):
    first, *rest = complete(real_server, prompt_logprobs=1)["prompt_logprobs"]
    assert first is None
    assert [position[str(token)]["decoded_token"] for position, token in zip(rest, P[1:], strict=True)] == [
        " price",
        " is",
    ]
    price, likeliest = rest[0].values()
    assert likeliest["rank"] == 1 < price["rank"]
    assert likeliest["logprob"] > price["logprob"]


def test_a_stream_can_carry_its_usage_at_the_end_and_all_along(tiny_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {
        "prompt": [9, 9],
        "max_tokens": 3,
        "ignore_eos": True,
        "logprobs": 0,
        "stream": True,
        "stream_options": options,
    }
    events = call(tiny_server, "/v1/completions", body).events
    assert [event["usage"]["total_tokens"] for event in events] == [3, 4, 5, 5]
    assert events[-1]["choices"] == []


def test_tokenize_and_detokenize_undo_each_other(real_server):
    reply = call(real_server, "/tokenize", {"prompt": "The price is", "return_token_strs": True}).json
    assert reply == {"count": 3, "max_model_len": 8192, "tokens": P, "token_strs": ["The", " price", " is"]}
    assert call(real_server, "/detokenize", {"tokens": P}).json == {"prompt": "The price is"}
    assert call(real_server, "/tokenize", {"prompt": ""}).json["tokens"] == []
    assert call(real_server, "/tokenize", {"prompt": " cat" * 9000}).json["count"] == 9000


def test_the_list_of_models_names_the_one_served(real_server):
    client = real_server.client()
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve(real_server.model).id]
        == [real_server.model]
    )
