"""Speech, images and embeddings through a front. The last two start more servers, so they need the switch."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests import fleets
from tests.calls import call, metric
from tests.chaos.test_images import BODIES, body
from tests.chaos.workload import calm_answers
from tests.pooling import tiny_pooler
from tests.servers import ONE_THREAD, serve, wait_until
from tests.speech.reference import as_compared, segments_of
from tests.speech.sounds import encode, warble
from tests.speech.tiny import tiny_whisper
from tests.vision import noise, tiny_gemma3


@contextmanager
def fronted(model):
    with fleets.nodes(1, model) as [node], fleets.front([node.url], model) as front:
        yield front, node


@pytest.mark.thorough
def test_a_recording_reaches_its_node_and_is_let_go_of(tmp_path):
    model, sound = tiny_whisper(tmp_path), warble(3.5)
    with fronted(tmp_path) as (front, node):
        transcribe = front.client().audio.transcriptions.create
        reply = transcribe(model="", file=encode(sound), response_format="verbose_json")
        assert as_compared(model, reply.segments) == segments_of(model, sound)
        contents = node.run_folder() / "contents"
        wait_until(lambda: not any(contents.iterdir()), "the node to free the recording")


@pytest.mark.thorough
def test_embeddings_are_those_of_a_lone_server(tmp_path):
    tiny_pooler(tmp_path, "XLMRobertaModel")
    order = {"input": [f"Text number {number}." for number in range(600)]}
    with serve(tmp_path, *ONE_THREAD) as lone, fronted(tmp_path) as (front, _):
        assert call(front, "/v1/embeddings", order).json["data"] == call(lone, "/v1/embeddings", order).json["data"]
        assert "makes embeddings" in call(front, "/v1/completions", {"prompt": "Hi"}).text


@pytest.mark.thorough
def test_images_follow_a_stream_to_a_node_that_has_never_seen_them(tmp_path):
    model, long = tiny_gemma3(tmp_path), {"": body("Look:", noise(900, 900, seed=9), max_tokens=150)}
    with serve(model, *ONE_THREAD) as lone:
        calm, expected = calm_answers(lone, BODIES), calm_answers(lone, long)
    with (
        fleets.nodes(2, model) as nodes,
        closing(fleets.Proxy(nodes[0].port)) as first,
        closing(fleets.Proxy(nodes[1].port)) as second,
    ):
        second.cut_after(0)
        with fleets.front([first.address, second.address], model) as front, ThreadPoolExecutor() as threads:
            first.cut_after(900 * 900 * 3 + 25_000)
            asked = threads.submit(calm_answers, front, long)
            wait_until(lambda: first.is_cut and metric(front, "greenroom_output_tokens_total"))
            second.heal()
            assert asked.result() == expected
            assert "moving requests" in front.log
            first.heal()
            wait_until(lambda: metric(front, "greenroom_replica_healthy") == 2)
            assert calm_answers(front, BODIES) == calm
            assert call(front, "/v1/chat/completions", body(b"no image")).status == 400
