import re
from pathlib import Path

import pytest

from greenroom.gateway import page
from tests.calls import call, complete
from tests.gateway.scripted import KEYS

STATIC = Path(page.__file__).with_name("static")


def sent(server):
    (cast,) = call(server, "/scene").json["casts"]
    return {(one["actor"], to): n for one in cast["lineup"]["figures"] for to, n in one.get("sent", {}).items()}


def test_the_files_need_no_key_and_the_data_does(scripted_server):
    for path, file in [("/", STATIC / "index.html"), *((f"/page/{one.name}", one) for one in STATIC.iterdir())]:
        reply = call(scripted_server, path)
        assert (reply.status, reply.text) == (200, file.read_text())
        assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
    assert call(scripted_server, "/scene").status == call(scripted_server, "/chaos", {"pid": 1}).status == 401


@pytest.mark.parametrize(
    "path", ["/page/", "/page/files.py", "/page/../files.py", "/page/..%2Ffiles.py", "/page/../scene"]
)
def test_no_other_file_or_route_lies_below_them(scripted_server, path):
    assert call(scripted_server, path).status in (401, 404)
    assert call(scripted_server, path, headers={"x-api-key": KEYS[0]}).status == 404


def test_the_page_names_no_other_host():
    urls = {url for file in STATIC.iterdir() for url in re.findall(r"\w+://[^\"'\s]+", file.read_text())}
    assert urls == {"http://www.w3.org/2000/svg"}  # A namespace, which nothing fetches.


def test_the_scene_counts_the_actors_messages_and_not_those_of_watching_them(tiny_server):
    before, totals = sent(tiny_server), call(tiny_server, "/scene").json["totals"]
    complete(tiny_server, prompt=[5, 6, 7], max_tokens=9, ignore_eos=True)
    tiny_server.wait_until_idle()
    after, now = sent(tiny_server), call(tiny_server, "/scene").json["totals"]
    more = {pair: count - before.get(pair, 0) for pair, count in after.items()}
    assert more["gateway", "tokenizer"] == more["tokenizer", "gateway"] == 1
    assert more["detokenizer", "gateway"] == 9
    assert not [pair for pair in more if "kv_manager" in pair and "gateway" in pair]
    assert [now[name] - totals[name] for name in ("prompt_tokens", "first_tokens", "output_tokens")] == [3, 1, 9]


def test_nothing_is_killed_without_the_flag(tiny_server):
    refusal = call(tiny_server, "/chaos", {"pid": tiny_server.pids()["scheduler"]})
    assert refusal.status == 403 and "without --allow-chaos" in refusal.text
