"""Qwen3-VL behind a real server: its answers about video, beside bad files and through the death of each actor."""

import openai
import pytest

from tests.chaos.workload import FLAGS, calm_answers, under_load
from tests.qwen3_vl import CHATS, Tiny, messages, reference_inputs, video
from tests.servers import FIVE, ONE_THREAD, serve
from tests.videos import GIF, sound_bytes, video_bytes

_ASKED = {"logprobs": True, "max_tokens": 24, "ignore_eos": True}
BODIES = {name: {"messages": messages(parts), "seed": 1, **_ASKED} for name, parts in CHATS.items()}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("qwen3-vl"))


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny.folder, *ONE_THREAD, *FLAGS, "--dtype", "float32", "--served-model-name", "tiny") as server:
        yield server


@pytest.fixture(scope="module")
def calm(server):
    return {name: calm_answers(server, {name: body})[name] for name, body in BODIES.items()}


def ask(server, parts, **options):
    with server.client() as client:
        greedy = {"temperature": 0, "max_tokens": 6, "logprobs": True, "extra_body": {"ignore_eos": True}}
        return client.chat.completions.create(model="tiny", messages=messages(parts), **greedy, **options)


@pytest.mark.parametrize("name", CHATS)
def test_answers_match_transformers(tiny, server, name):
    reply, (tokens, logprobs) = ask(server, CHATS[name]), tiny.continuation(CHATS[name], 6)
    assert reply.usage.prompt_tokens == reference_inputs(tiny.processor, CHATS[name])[1]["input_ids"].numel()
    assert reply.choices[0].message.content == tiny.processor.decode(tokens, skip_special_tokens=True)
    assert [x.logprob for x in reply.choices[0].logprobs.content] == pytest.approx(logprobs.amax(1).tolist(), abs=1e-3)


def test_a_video_is_cached_by_its_content(server):
    """The second has as many frames, of the same size, so its ids are the first's."""
    one, other = ([video(8, (48, 48), rotation=degrees), "Well?"] for degrees in (0, 180))
    first, second, again = ask(server, one), ask(server, other), ask(server, one)
    assert first.usage.prompt_tokens == second.usage.prompt_tokens
    assert second.usage.prompt_tokens_details.cached_tokens <= 16
    assert again.usage.prompt_tokens_details.cached_tokens >= again.usage.prompt_tokens - 16
    assert again.choices == first.choices != second.choices


def test_a_gif_is_an_image_or_a_video_as_it_is_sent(server):
    gif = video_bytes(8, kind=GIF)
    assert ask(server, [("image", gif)]).usage.prompt_tokens < ask(server, [("video", gif)]).usage.prompt_tokens


def test_bad_videos_get_a_reason_and_spare_the_bystanders(server, calm):
    bad = {
        "damaged": video_bytes()[:900],
        "no video in it": sound_bytes(),
        "not in a format": b"ffconcat version 1.0\nfile video\n",
        "longer than the limit": video_bytes(rate=1, ticks=[0, 9000]),
    }
    pids = server.pids()
    with under_load(server, calm, BODIES):
        for reason, data in bad.items():
            with pytest.raises(openai.BadRequestError, match=reason):
                ask(server, [video(4), ("video", data)])
    assert server.pids() == pids


def test_the_same_tokens_come_under_load_whichever_actor_is_killed(server, calm):
    with under_load(server, calm, BODIES) as load:
        for actor in FIVE:
            server.kill(actor)
            load.wait_for_answers()
    assert all(server.restarts()[actor] == 1 for actor in FIVE)
