"""A decoder that hangs or is killed, and a tokenizer that dies while it waits for one."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from greenroom.actors.runtime.journal import JournalError
from greenroom.actors.runtime.replay import first_difference, turns
from greenroom.messages.cast import Actor
from tests.calls import begin, call, end
from tests.servers import ONE_THREAD, serve, wait_until
from tests.vision import square, tiny_smolvlm, user_says

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return tmp_path_factory.mktemp("recording")


@pytest.fixture(scope="module")
def server(tmp_path_factory, recording):
    with serve(tiny_smolvlm(tmp_path_factory.mktemp("smolvlm")), *ONE_THREAD, "--record", recording) as server:
        yield server


def about(*images):
    return {"messages": user_says(*images), "max_tokens": 8, "seed": 1, "logprobs": True, "ignore_eos": True}


def large(colour):
    return square(colour, 1).convert("P").resize((5000, 5000))


def stalled(server, body):
    """Sends the request, and stops its decoder. Returns the connection and that process."""
    tokenizer = psutil.Process(server.pids()["tokenizer"])

    def at_work():
        with suppress(OSError):  # It silences its stderr once it is tied to the tokenizer.
            return [x for x in tokenizer.children() if Path(f"/proc/{x.pid}/fd/2").readlink() == Path(os.devnull)]

    connection = begin(server, CHAT, body)
    (decoder,) = wait_until(at_work, "a decoder")
    decoder.suspend()
    return connection, decoder


def test_a_request_outlives_a_tokenizer_that_is_killed_while_it_decodes(server):
    waiting, decoder = stalled(server, body := about(large("red")) | {"n": 2})
    server.kill("tokenizer")
    assert end(waiting).json["choices"] == call(server, CHAT, body).json["choices"]
    wait_until(lambda: decoder not in server.processes(), "the decoder to go with its tokenizer")


def test_a_decoder_that_hangs_and_is_then_killed_costs_no_request(server):
    pids = server.pids()
    waiting, decoder = stalled(server, body := about(large("blue")))
    for other in (about("Hi"), about(square("red")), about("Hi") | {"guided_regex": "a+"}):
        assert call(server, CHAT, other).status == 200
    with suppress(psutil.NoSuchProcess):  # On a slow machine the tokenizer has done it.
        decoder.kill()
    assert end(waiting).json["choices"] == call(server, CHAT, body).json["choices"]
    assert server.pids() == pids


def test_the_tokenizer_forgets_a_request_whose_client_has_gone(server):
    waiting, decoder = stalled(server, about(large("green")))
    waiting.close()
    server.wait_until_idle()
    with suppress(psutil.NoSuchProcess):
        decoder.resume()
    wait_until(lambda: not list((server.run_folder() / "contents").iterdir()), "the store to free the media")


def test_all_of_that_replays_for_as_long_as_the_recording_has_its_media(server, recording):
    def replay(actor):
        played = (turn for turn in turns(recording, actor) if turn.sent is not None)
        return {first_difference(turn.sent, turn.core.handle(*turn.received)) for turn in played}

    assert [call(server, CHAT, about(image)).status for image in (square("white"), b"No image.")] == [200, 400]
    assert replay(Actor.TOKENIZER) == replay(Actor.EXECUTOR) == {None}
    shutil.rmtree(recording / "media")
    for actor in (Actor.TOKENIZER, Actor.EXECUTOR):
        with pytest.raises(JournalError, match="no longer has the medium"):
            replay(actor)
