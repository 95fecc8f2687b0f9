"""Headers as browsers, programs and proxies send them. tests/gateway/page/test_browser.py has a real browser."""

from unittest.mock import Mock

import pytest
from aiohttp.test_utils import make_mocked_request

from greenroom.actors.runtime.core import StartError
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.origins import Origins

OTHER = "https://other.example"
CHAT, CHAOS, MODELS = "POST /v1/chat/completions", "POST /chaos", "GET /v1/models"
JSON = {"Content-Type": "application/json"}
BROWSER = {"User-Agent": "Mozilla/5.0"}
CROSS_SITE = {"Origin": OTHER, "Sec-Fetch-Site": "cross-site"}


def page_at(host):
    """A POST from the page itself, over plain HTTP."""
    return BROWSER | JSON | {"Host": host, "Origin": f"http://{host}"}


def passes(line, headers, allowed=(), keyed=False, local="127.0.0.1"):
    transport = Mock(get_extra_info={"sockname": (local, 8000)}.get)
    request = make_mocked_request(*line.split(), {"Host": "127.0.0.1:8000"} | headers, transport=transport)
    try:
        Origins(allowed, keyed=keyed).check(request)
    except ApiError as error:
        assert error.status == 403
        return False
    return True


@pytest.mark.parametrize("line", [CHAT, CHAOS, MODELS])
@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Type": "application/x-www-form-urlencoded"},  # curl -d
        {"Host": "llm.example.com", "User-Agent": "OpenAI/Python"},  # Through a proxy.
        {"Host": "host.docker.internal:8000", "Sec-Fetch-Mode": "cors", "User-Agent": "node"},
        {"Origin": "https://llm.example.com", "Sec-Fetch-Site": "same-origin"},  # The page, behind a TLS proxy.
        {"Host": "llm.example.com", "Origin": "https://llm.example.com", "Sec-Fetch-Site": "same-origin"},
        *map(page_at, ["localhost:8000", "127.0.0.1:9", "[::1]:8000", "a.localhost", "workstation:8000"]),
    ],
)
def test_programs_proxies_and_the_page_itself_pass(line, headers):
    assert passes(line, headers)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize(
    "kind", ["text/plain", "text/plain; application/json", "multipart/form-data; boundary=x", None]
)
@pytest.mark.parametrize(
    "headers",
    [
        CROSS_SITE,
        {"Origin": OTHER},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
    ],
)
def test_what_another_site_can_send_with_no_preflight_is_refused(headers, kind, keyed):
    headers = headers | ({"Content-Type": kind} if kind else {})
    assert not passes(CHAT, headers, keyed=keyed)
    assert not passes("GET /v1/responses", headers | {"Upgrade": "websocket"}, keyed=keyed)


def test_a_link_and_a_call_that_a_preflight_has_allowed_pass():
    assert passes("GET /metrics", BROWSER | {"Sec-Fetch-Site": "cross-site"})
    assert passes(CHAT, CROSS_SITE | JSON)


@pytest.mark.parametrize("allowed", ["*", OTHER])
def test_an_allowed_origin_may_call_the_api_but_not_the_routes_of_the_page(allowed):
    assert passes(CHAT, CROSS_SITE, [allowed])
    for line in CHAOS, "POST /%63haos", "GET /scene":
        assert not passes(line, CROSS_SITE | JSON, [allowed])


@pytest.mark.parametrize("local", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
@pytest.mark.parametrize("host", ["evil.example:8000", "localhost.evil.example", "127.0.0.1.evil.example", "evil."])
def test_a_name_that_a_site_has_pointed_at_this_machine_is_refused(host, local):
    assert not passes(CHAT, page_at(host), local=local)
    assert not passes(MODELS, BROWSER | {"Host": host}, local=local)
    assert not passes(CHAOS, page_at(host), ["*"], local=local)


def test_a_key_a_listing_or_a_public_address_lets_a_browser_use_any_name():
    headers = page_at("llm.example.com:8000")
    assert passes(CHAOS, headers, keyed=True)
    assert passes(CHAOS, headers, ["http://llm.example.com:8000/"])
    assert passes(CHAOS, headers, local="192.0.2.1")


@pytest.mark.parametrize("origin", ["example.com", "x y", "https://example.com/chat", "https://*.example.com", ""])
def test_an_allowed_origin_that_no_browser_would_send_is_refused(origin):
    with pytest.raises(StartError, match="is no origin"):
        Origins(["http://[::1]:3000/", origin], keyed=False)
    Origins(["http://[::1]:3000/", "chrome-extension://abc"], keyed=False)
