import pytest

from greenroom.actors.runtime.replay import first_difference, turns
from greenroom.messages.cast import Actor
from greenroom.messages.model import pages_for
from greenroom.models.loading import Checkpoint
from tests.calls import call, metric
from tests.models.families.cases import WINDOW
from tests.models.families.scoring import random_tokens
from tests.models.families.tiny.mistral import CASES
from tests.servers import serve


@pytest.mark.thorough
def test_a_server_with_pages_for_one_window_answers_and_replays_at_ten_times_its_length(save, tmp_path):
    saved, pages = save(CASES[0]), pages_for(WINDOW) + 2
    cache_bytes = pages * Checkpoint(saved.folder, "auto").info.page_bytes
    prompt, answers = random_tokens(5 * WINDOW), []
    body = {"prompt": prompt, "max_tokens": 5 * WINDOW, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    with serve(saved.folder, "--kv-cache-memory-bytes", cache_bytes, "--record", tmp_path) as server:
        assert metric(server, "vllm:cache_config_info", num_gpu_blocks=str(pages))
        for _ in range(2):  # The second goes on from the window that the first left in the cache.
            answers.append(call(server, "/v1/completions", body).json)
            body |= {"prompt": prompt + answers[0]["choices"][0]["token_ids"], "max_tokens": 8}
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [0, 368]
    choices = [answer["choices"][0] for answer in answers]
    tokens = prompt + choices[0]["token_ids"] + choices[1]["token_ids"]
    expected = saved.logprobs(tokens)[range(len(tokens) - 1), tokens[1:]][len(prompt) - 1 :]
    found = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]]
    assert found == pytest.approx(expected.tolist(), abs=1e-3)

    for core, received, sent in turns(tmp_path, Actor.EXECUTOR):
        assert sent is None or first_difference(sent, core.handle(*received)) is None
