import ssl
import subprocess

import openai
import pytest

from tests.calls import call
from tests.servers import greenroom, serve

HI = {"prompt": "Hi", "max_tokens": 1}
KEYS = ["sk-flag-one", "sk-flag-two", "sk-env", "sk-vllm-env", "sk-file-one", "sk-file-two"]
PAGE = "https://app.example"
SOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("access")


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    (folder / "keys").write_bytes(b"\xef\xbb\xbf# The team\r\nsk-file-one\r\n\r\n  sk-file-two \r\n")
    flags = [
        "--api-key",
        KEYS[0],
        "--api-key",
        KEYS[1],
        "--api-key-file",
        folder / "keys",
        "--record",
        folder / "journal",
    ]
    flags += ["--allowed-origins", f'["{PAGE}"]', "--rate-limit-requests", 5, "--log-level", "debug"]
    with serve(tiny_model, *flags, env={"GREENROOM_API_KEY": KEYS[2], "VLLM_API_KEY": KEYS[3]}) as server:
        yield server


@pytest.mark.parametrize("path", ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"])
def test_the_adapter_routes_need_a_key_and_are_off_by_default(server, path):
    body = {"lora_name": "x", "lora_path": "x"}
    assert call(server, path, body).status == 401
    refusal = call(server, path, body, bearer(KEYS[0]))
    assert refusal.status == 404 and "without --lora-folder" in refusal.text


@pytest.mark.parametrize("key", KEYS)
def test_a_key_from_any_source_is_taken_in_either_header(server, key):
    assert [model.id for model in server.client(api_key=key).models.list()] == [server.model]
    assert call(server, "/v1/models", headers={"x-api-key": key}).status == 200


@pytest.mark.parametrize(
    "headers", [{}, bearer(""), bearer("sk-flag"), bearer("# The team"), bearer("ké"), {"Authorization": KEYS[0]}]
)
def test_every_route_but_the_probes_needs_a_key(server, headers):
    posts = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize", "/detokenize"]
    replies = [call(server, path, HI, headers) for path in posts]
    replies += [call(server, path, headers=headers) for path in ("/v1/models", "/metrics", "/nothing", "/health/")]
    replies += [call(server, "/v1/responses", headers=headers | SOCKET)]
    assert {reply.status for reply in replies} == {401}
    assert [call(server, path, headers=headers).status for path in ("/health", "/livez", "/readyz")] == [200] * 3


def test_a_key_over_its_rate_is_told_when_to_retry_and_others_go_on(server):
    client = server.client(api_key=KEYS[5])
    with pytest.raises(openai.RateLimitError) as refusal:
        for _ in range(100):
            client.completions.create(model=server.model, **HI)
    assert 1 <= int(refusal.value.response.headers["Retry-After"]) <= 12
    assert call(server, "/v1/completions", HI, bearer(KEYS[4])).status == 200


def test_no_key_or_prompt_is_in_the_log_and_no_key_in_the_journal(server, folder):
    assert call(server, "/v1/completions", {**HI, "prompt": "a private matter"}, bearer(KEYS[0])).status == 200
    journal = b"".join(path.read_bytes() for path in (folder / "journal").iterdir())
    assert b"a private matter" in journal
    assert not [secret for secret in KEYS if secret.encode() in journal]
    assert not [secret for secret in [*KEYS, "a private matter"] if secret in server.log]


def test_only_a_listed_origin_may_call_from_a_browser(server, tiny_server):
    def preflight(server, origin):
        asked = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return call(server, "/v1/completions", headers=asked, method="OPTIONS")

    allowed = preflight(server, PAGE)
    assert (allowed.status, allowed.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    stream = call(server, "/v1/completions", {**HI, "stream": True}, {"Origin": PAGE, **bearer(KEYS[1])})
    assert allowed.headers["Access-Control-Allow-Origin"] == stream.headers["Access-Control-Allow-Origin"] == PAGE
    assert "Access-Control-Allow-Origin" not in preflight(server, "https://other.example").headers
    assert "Access-Control-Allow-Origin" not in preflight(tiny_server, PAGE).headers
    assert call(tiny_server, "/v1/responses", headers={"Origin": PAGE, **SOCKET}).status == 403


def test_tls_is_served_and_outlives_a_gateway_and_its_files(tiny_model, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject]
    subprocess.run(make, check=True, capture_output=True)
    trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=certificate))
    with serve(tiny_model, "--ssl-certfile", certificate, "--ssl-keyfile", key) as server:
        key.unlink()
        server.kill("gateway")
        assert server.url.startswith("https://")
        assert server.client(http_client=trusting).completions.create(model=server.model, **HI).usage.total_tokens == 3


@pytest.mark.thorough(but=["flags0-*", "flags2-*"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", ""], "--api-key is empty"),
        (["--api-key-file", "/dev/null"], "holds no key"),
        (["--api-key-file", "absent"], "No such file"),
        (["--ssl-certfile", "/dev/null"], "PEM"),
        (["--chat-template", "absent.jinja"], "No such file"),
        (["--chat-template", "{% if %}"], "chat template"),
        (["--tool-call-parser", "morse"], "hermes"),
    ],
)
def test_a_flag_that_cannot_work_stops_the_start_with_one_line(tiny_model, flags, cause):
    result = greenroom("serve", tiny_model, "--port", 0, *flags)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert cause in line
