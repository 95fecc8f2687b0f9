"""Images in every protocol, through the clients' own SDKs."""

import json
import random

import pytest

from greenroom import Engine, InvalidRequestError, SamplingParams
from greenroom.gateway.media.intake import MAX_MEDIA
from tests.calls import begin, call, end
from tests.commands import command
from tests.costs import cheaply
from tests.media_hosts import media_host, write_certificate
from tests.protocols import bystander, claude, receive_until, responses, text_of, turn
from tests.servers import ONE_THREAD, serve, wait_until
from tests.vision import TILE_TOKENS, data_url, file_of, noise, square, tiny_smolvlm, user_says

CHAT = "/v1/chat/completions"
MOST_QUEUED = 8
SAMPLED = {"temperature": 1, "seed": 3, "ignore_eos": True}
RED, BLUE, WIDE = square("red"), square("blue"), noise(64, 20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def trusted(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls") / "trusted.pem")


@pytest.fixture(scope="module")
def _server(folder, trusted):
    flags = "--served-model-name", "tiny", "--allowed-media-domains", "127.0.0.1", "--max-num-queued-reqs", MOST_QUEUED
    with serve(folder, *ONE_THREAD, *flags, env={"SSL_CERT_FILE": str(trusted)}) as server:
        yield server
        wait_until(lambda: not list((server.run_folder() / "contents").iterdir()), "the store to free the media")


@pytest.fixture
def server(_server):
    yield _server
    _server.wait_until_idle(timeout_s=30)
    assert not any(_server.restarts().values())


@pytest.fixture
def host():
    with media_host() as host:
        yield host


def chat(server, messages, **fields):
    """The answer and the prompt's length."""
    create = server.client().chat.completions.create
    reply = create(model="tiny", messages=messages, max_tokens=24, extra_body=SAMPLED | fields)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def respond(server, given, **fields):
    return responses(server).create(input=given, max_output_tokens=24, extra_body=SAMPLED, **fields)


def message(server, messages):
    reply = claude(server).messages.create(model="tiny", messages=messages, max_tokens=24, extra_body=SAMPLED)
    return reply.content[0].text, reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def linked(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def inputs(*parts):
    return [
        {"type": "input_text", "text": x} if isinstance(x, str) else {"type": "input_image", "image_url": data_url(x)}
        for x in parts
    ]


def blocks(*parts):
    def block(image):
        data = data_url(image).partition(",")[2]
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    return [{"type": "text", "text": x} if isinstance(x, str) else block(x) for x in parts]


def test_every_protocol_gives_the_same_answer_and_count(server):
    parts = RED, "Is it like", WIDE, "this?"
    text, tokens = chat(server, user_says(*parts))
    assert tokens > 8 * TILE_TOKENS and text != chat(server, user_says(BLUE, *parts[1:]))[0]

    asked = [{"role": "user", "content": inputs(*parts)}]
    assert respond(server, asked).output_text == text
    assert responses(server).input_tokens.count(input=asked).input_tokens == tokens
    asked = [{"role": "user", "content": blocks(*parts[:1])}, {"role": "user", "content": blocks(*parts[1:])}]
    assert message(server, asked) == (text, tokens)
    assert claude(server).messages.count_tokens(model="tiny", messages=asked).input_tokens == tokens
    assert call(server, "/tokenize", {"messages": user_says(*parts)}).json["count"] == tokens


def test_a_tools_result_may_have_an_image(server):
    ask, look = {"role": "user", "content": "Look."}, {"name": "look", "arguments": "{}"}

    def in_chat(image):
        called = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": look}]}
        return chat(server, [ask, called, user_says("Seen:", image)[0] | {"role": "tool", "tool_call_id": "c"}])

    expected = in_chat(RED)
    assert expected[1] > 5 * TILE_TOKENS and expected[0] != in_chat(BLUE)[0]
    output = {"type": "function_call_output", "call_id": "c", "output": inputs("Seen:", RED)}
    assert respond(server, [ask, {"type": "function_call", "call_id": "c", **look}, output]).output_text == expected[0]
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": blocks("Seen:", RED)}
    assert message(server, [ask, used, {"role": "user", "content": [result]}]) == expected


def test_a_response_that_is_followed_still_has_its_images(server):
    one, two = ([{"role": "user", "content": inputs(image, "And this?")}] for image in (RED, WIDE))
    first = respond(server, one)
    whole = [*user_says(RED, "And this?"), {"role": "assistant", "content": first.output_text}]
    expected, _ = chat(server, whole + user_says(WIDE, "And this?"))
    assert respond(server, two, previous_response_id=first.id).output_text == expected
    assert responses(server).input_items.list(first.id).data[0].content[0].image_url == data_url(RED)

    fields = SAMPLED | {"max_output_tokens": 24, "store": False}
    with responses(server).connect() as connection:
        fields["previous_response_id"] = turn(connection, input=one, **fields)["id"]
        connection.send({"type": "response.input.open", "input": [{"role": "user", "content": inputs(WIDE)}], **fields})
        for text in ("And ", "this?"):
            connection.send({"type": "response.input.append", "text": text})
        connection.send({"type": "response.input.commit"})
        assert text_of(receive_until(connection)[-1]["response"]) == expected


def test_choices_and_prompt_logprobs_work_with_images(server):
    body = SAMPLED | {"messages": user_says(RED, "Hi"), "max_tokens": 24}
    reply = call(server, CHAT, body | {"n": 3, "prompt_logprobs": 0}).json
    assert reply["choices"][0]["message"]["content"] == chat(server, body["messages"])[0]
    assert len(reply["choices"]) == 3 and len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_a_photograph_may_be_longer_than_any_text(server):
    padded = file_of(WIDE) + random.Random(0).randbytes(15 << 20)  # A decoder stops at the end of the image.
    assert chat(server, user_says(padded)) == chat(server, user_says(WIDE))


def test_a_linked_image_is_the_same_as_an_inline_one(server, host):
    url, expected = host.put("/secret.png", file_of(RED)), chat(server, user_says(RED))
    assert chat(server, linked(url)) == expected
    part = {"type": "input_image", "image_url": url, "detail": "low"}
    assert respond(server, [{"role": "user", "content": [part]}]).output_text == expected[0]
    block = {"type": "image", "source": {"type": "url", "url": url}}
    assert message(server, [{"role": "user", "content": [block]}]) == expected
    assert "secret" not in server.log


def test_https_is_fetched_from_a_server_whose_certificate_is_trusted(server, trusted, tmp_path):
    with media_host(trusted) as host:
        assert chat(server, linked(host.put("/a", file_of(RED)))) == chat(server, user_says(RED))
    with media_host(write_certificate(tmp_path / "unknown.pem")) as host:
        reply = call(server, CHAT, {"messages": linked(host.put("/a", file_of(RED)))})
    assert reply.status == 400 and "certificate that is not trusted: self" in reply.text and not host.heard


def test_a_request_counts_against_the_queue_and_its_timeout_while_it_is_fetched(server, host):
    stalled = {"messages": linked(host.put("/stalled", None))}
    waiting = begin(server, CHAT, stalled | {"n": MOST_QUEUED})
    wait_until(lambda: host.heard, "the fetch")
    assert call(server, CHAT, stalled).status == 503 and len(host.heard) == 1
    host.closing.set()
    assert "empty" in end(waiting).text
    with media_host() as slow:
        reply = call(server, CHAT, {"messages": linked(slow.put("/stalled", None)), "timeout": 0.1})
    assert reply.status == 504 and "fetched" in reply.text


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
def test_a_stream_resumes_unless_a_linked_image_has_changed(server, host, path):
    url = host.put("/a.png", file_of(RED))
    asked = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    body = {"messages": linked(url), "max_tokens": 12, "input": asked, "max_output_tokens": 12, "stream": True}
    whole = call(server, path, body := body | {"ignore_eos": True, "store": False})
    headers = {"Last-Event-ID": whole.text.split("\n\n")[3].splitlines()[0].removeprefix("id: ")}
    assert call(server, path, body, headers).events[:-1] == whole.events[4:-1] != []
    host.put("/a.png", file_of(BLUE))
    refused = call(server, path, body, headers)
    assert refused.status == 409 and "has changed" in refused.json["error"]["message"]


def test_bad_media_get_a_400_that_says_why_and_harm_nobody(server, host, subtests):
    def part(**fields):
        return [{"role": "user", "content": [fields]}]

    cases = {
        "not a PNG": user_says(b"Not an image."),
        "File 2 of 3: The image is broken or cut off": user_says(RED, file_of(noise())[:999], BLUE),
        "pixels": user_says(square("red", 1).convert("1").resize((9000, 9000))),
        "empty": user_says(b""),
        "not valid base64": linked("data:image/png;base64,????"),
        "--allowed-media-domains": linked(host.put("/private", file_of(RED), host="localhost")),
        "over the limit": linked(host.put("/large", None, Content_Length=str(1 << 30))),
        f"may have {MAX_MEDIA} images": user_says(*[b"x"] * (MAX_MEDIA + 1)),
        "maximum context length": user_says(*[RED] * 40),
        "no video input, only text and image": part(type="video_url", video_url={"url": data_url(RED)}),
        "needs `image_url`": part(type="image_url"),
        "detail": part(type="image_url", image_url={"url": data_url(RED), "detail": "much"}),
        "`input_audio` is not supported": part(type="input_audio", input_audio={"data": "AA==", "format": "wav"}),
        "`file` is not supported": part(type="file", file={"file_id": "a"}),
    }
    with bystander(server):
        for cause, messages in cases.items():
            with subtests.test(cause), cheaply(server):
                reply = call(server, CHAT, {"messages": messages, "stream": True, "n": 2})
                assert (reply.status, reply.json["error"]["param"]) == (400, "messages")
                assert cause in reply.json["error"]["message"]
    assert host.paths() == ["/large"]
    error = call(server, "/v1/responses", {"input": [{"role": "user", "content": inputs(b"No.")}]}).json["error"]
    assert error["param"] == "input" and "not a PNG" in error["message"]


def test_a_batch_file_may_have_images(server, tmp_path):
    body = SAMPLED | {"messages": user_says(RED, "Hi"), "max_tokens": 24}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": CHAT, "body": body}))
    command("batch", tmp_path / "in", "-o", tmp_path / "out", "--url", server.url)
    (choice,) = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == chat(server, body["messages"])[0]


@pytest.mark.thorough
def test_an_engine_takes_the_same_parts_and_pillow_images_and_bytes(server, folder, host, monkeypatch):
    monkeypatch.setattr("greenroom.gateway.engine.escorts.MAX_MEDIA", 2)
    params = SamplingParams(max_tokens=24, n=2, **SAMPLED)
    turned = WIDE.rotate(90, expand=True)
    turned.getexif()[0x112] = 6
    parts = [{"type": "image", "image": x} for x in (WIDE, file_of(WIDE), turned, host.put("/a", file_of(WIDE)))]
    parts += [{"type": "image_pil", "image_pil": WIDE.convert("CMYK")}, *user_says(WIDE)[0]["content"]]
    options = {"threads": 1, "kv_cache_memory_bytes": "64M", "max_num_queued_reqs": 4}
    with Engine(folder, allowed_media_domains=["127.0.0.1"], **options) as engine:
        results = engine.chat([[{"role": "user", "content": [part]}] for part in parts], params, use_tqdm=False)
        assert [result.outputs[0].text for result in results] == [chat(server, user_says(WIDE))[0]] * len(parts)
        for bad, cause in ((user_says(b"No."), "not a PNG"), (linked("a.png"), "no http")):
            with pytest.raises(InvalidRequestError, match=cause) as raised:
                engine.chat([user_says(RED), bad, user_says(BLUE)], params, use_tqdm=False)
            assert raised.value.prompt_index == 1
        wait_until(lambda: not engine._courier._escorts._unfinished, "the engine to let go of its media")


@pytest.mark.thorough
def test_without_pillow_an_image_names_the_extra_and_text_works(folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['PIL'] = None")
    with serve(folder, *ONE_THREAD, "--served-model-name", "tiny", env={"PYTHONPATH": str(tmp_path)}) as server:
        reply = call(server, CHAT, {"messages": user_says(RED)})
        assert reply.status == 400 and "pip install '.[images]'" in reply.text
        assert chat(server, user_says("Hi"))[0]
