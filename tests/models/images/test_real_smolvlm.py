"""SmolVLM-256M-Instruct through a server, with one tile to an image, since a tile takes over a second."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.messages.model import PAGE_TOKENS
from tests.models.images.reference import Reference
from tests.servers import serve
from tests.vision import noise, real_smolvlm, square, user_says

PREAMBLE = "Here is a plain square of one color. I want to know the name of that color."
RED, BLUE = ([PREAMBLE, square(colour), "What color is it?"] for colour in ("red", "blue"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return real_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--dtype", "float32", "--max-model-len", 1024) as server:
        yield server


def ask(server, *parts, **extra):
    options = {"messages": user_says(*parts), "max_tokens": 10, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    extra |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    with server.client() as client:
        return client.chat.completions.create(model=server.model, extra_body=extra, **options)


def cached_tokens(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.thorough
def test_squares_of_two_colours_share_only_the_text_before_them(server, folder):
    red, blue, red_again = (ask(server, *parts) for parts in (RED, BLUE, RED))
    assert "red" in red.choices[0].message.content.lower()
    assert "blue" in blue.choices[0].message.content.lower()
    assert red.prompt_token_ids == blue.prompt_token_ids
    text_tokens = red.prompt_token_ids.index(Reference(folder).processor.image_token_id)
    assert cached_tokens(red) == 0
    assert 0 < cached_tokens(blue) <= text_tokens
    assert cached_tokens(red_again) >= red.usage.prompt_tokens - PAGE_TOKENS
    assert red_again.choices == red.choices

    with ThreadPoolExecutor() as threads:
        at_once = list(threads.map(lambda parts: ask(server, *parts, cache_salt="at once"), (RED, BLUE)))
    assert [reply.choices for reply in at_once] == [red.choices, blue.choices]
    assert max(map(cached_tokens, at_once)) <= text_tokens


def test_an_answer_matches_transformers(server, folder):
    reference, parts = Reference(folder), [noise(9, 6), "Describe this image."]
    reply = ask(server, *parts)
    assert reply.prompt_token_ids == reference.inputs(*parts)["input_ids"][0].tolist()
    tops = [
        {int(x.token.removeprefix("token_id:")): x.logprob for x in place.top_logprobs}
        for place in reply.choices[0].logprobs.content
    ]
    assert reference.errors(parts, tops).max() < 1e-3
