"""The page in real Chromium. Any error in a script, and anything that the policy blocks, fails the test."""

import json
import os
import re
from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest
from playwright.sync_api import expect

from greenroom.gateway.metrics import Totals
from greenroom.gateway.page.view import CastView, ModelView, View
from greenroom.messages.scene import Figure, Lineup
from tests import vision
from tests.browsers import CHROMIUM, REBOUND, chromium
from tests.calls import call, metric
from tests.gateway.scripted import PHRASES, saying, scripted_checkpoint
from tests.servers import PATIENCE_S, serve, wait_until

pytestmark = pytest.mark.skipif(
    not (CHROMIUM or os.getenv("GREENROOM_TEST_NEEDS_BROWSER")), reason="there is no chromium on PATH"
)

KEY = "sk-for-the-page"
KEYED = {"Authorization": f"Bearer {KEY}"}
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
SEER, THINKER = f"seer {MARKUP}", "thinker"
CONFIG = """
version = 1
defaults = {{ threads = 1, kv_cache_memory_bytes = "64M" }}
models = [
    {{ model = "{folder}/seer", served_model_name = '{seer}' }},
    {{ model = "{folder}/thinker", served_model_name = "thinker", tensor_parallel_size = 2 }},
    {{ model = "{folder}/seer", served_model_name = "sleeper", lazy_load = true }},
]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    vision.tiny_smolvlm(folder / "seer")
    config = scripted_checkpoint(folder / "thinker") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 1 << 16}))
    (folder / "server.toml").write_text(CONFIG.format(folder=folder, seer=SEER))
    flags = "--config", folder / "server.toml", "--allow-chaos", "--api-key", KEY, "--allowed-origins", "*"
    with serve(None, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * PATIENCE_S)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def _tab(browser):
    with closing(browser.new_context(viewport={"width": 1200, "height": 800}, reduced_motion="reduce")) as context:
        context.set_default_timeout(1000 * PATIENCE_S)
        yield context.new_page()


@pytest.fixture
def tab(_tab):
    faults = []

    def hear(message):
        if message.type == "error" and not re.search("Failed to load resource|by CORS policy", message.text):
            faults.append(message.text)

    listeners = {"console": hear, "pageerror": lambda error: faults.append(error)}
    for event, listener in listeners.items():
        _tab.on(event, listener)
    yield SimpleNamespace(page=_tab, faults=faults)
    for event, listener in listeners.items():
        _tab.remove_listener(event, listener)
    _tab.unroute_all(behavior="ignoreErrors")
    assert not faults


@pytest.fixture
def page(tab, server):
    """The page of the server, with its key given."""
    page = tab.page
    page.goto(server.url)
    page.locator("#door:visible, #house:visible").wait_for()
    if page.locator("#door").is_visible():
        enter(page, KEY)
    expect(page.get_by_label("Message", exact=True)).to_be_visible()
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def enter(page, key):
    page.get_by_label("API key").fill(key)
    button(page, "Enter").click()


def choose(page, model, **settings):
    page.get_by_label("Model", exact=True).select_option(model)
    button(page, "Settings").click()
    for label, value in settings.items():
        page.get_by_label(label.replace("_", " ")).fill(str(value))


def overhear(page, **more):
    """Gives the chats that the page sends from now on. Each gets `more` fields, for which the page has no setting."""
    sent = []

    def amend(route):
        sent.append(route.request)
        route.continue_(post_data=json.dumps(route.request.post_data_json | more))

    page.route("**/chat/completions", amend)
    return sent


def ask(page, text):
    """Returns the answer's element, once it has begun."""
    before = page.locator(".answer").count()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).to_have_count(before + 1)
    return page.locator(".answer").nth(before)


def finished(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer.locator(".content").text_content()


def said_by(server, body):
    return call(server, "/v1/chat/completions", body | {"stream": False}, KEYED).json["choices"][0]["message"]


def test_the_page_asks_for_the_key_and_keeps_it_out_of_every_url(tab, server):
    page, urls = tab.page, []
    page.goto(f"{server.url}/health")
    page.evaluate("sessionStorage.clear()")
    page.on("request", note := lambda request: urls.append(request.url))
    page.goto(server.url)
    enter(page, "sk-wrong")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    assert THINKER not in page.content()
    enter(page, KEY)
    expect(page.get_by_label("Model", exact=True).get_by_role("option")).to_have_text([SEER, THINKER, "sleeper"])
    page.reload()
    button(page, "Forget the key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    page.remove_listener("request", note)
    assert [url for url in urls if "sk-" in url or not url.startswith(server.url)] == []
    assert page.evaluate("[sessionStorage.length, localStorage.length, document.cookie]") == [0, 0, ""]


def test_a_chat_has_the_settings_the_images_and_the_earlier_turns(page, server):
    choose(page, SEER, System_prompt="Be brief.", Temperature=0.7, Top_p=0.9, Top_k=40, Most_tokens=12, Seed=7)
    sent, picture = overhear(page), vision.file_of(vision.noise())
    files = [
        {"name": name, "mimeType": kind, "buffer": data}
        for name, kind, data in [
            ("a.png", "image/png", picture),
            ("b.png", "image/png", b"x"),
            ("c", "text/html", b"x"),
        ]
    ]
    page.locator("#files").set_input_files(files)
    expect(page.get_by_role("alert").filter(has_text="c can't be added: it isn't a PNG")).to_be_visible()
    button(page, "Remove b.png").click()
    first = finished(ask(page, "What is this?"))
    assert page.get_by_alt_text("a.png").evaluate("image => image.naturalWidth") == 48

    page.locator("#files").set_input_files(files[1])
    expect(page.get_by_alt_text("b.png")).to_be_attached()
    expect(ask(page, "And this?").locator(".problem")).to_contain_text("image")
    second = finished(last := ask(page, "Go on."))

    messages = [{"role": "system", "content": "Be brief."}, *vision.user_says(picture, "What is this?")]
    body = {"model": SEER, "messages": messages, "temperature": 0.7, "top_p": 0.9, "top_k": 40, "max_tokens": 12}
    assert first == said_by(server, body := body | {"seed": 7})["content"]
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "Go on."}]
    assert body.items() <= sent[-1].post_data_json.items()
    assert second == said_by(server, body)["content"]
    expect(last.locator("footer")).to_contain_text(re.compile(r"12 tokens, the limit · .* · seed 7"))

    button(page, "New chat").click()
    finished(ask(page, "Hello."))
    assert [message["content"] for message in sent[-1].post_data_json["messages"]] == ["Be brief.", "Hello."]


def test_markup_in_an_answer_a_question_or_a_name_stays_text(page):
    overhear(page, structured_outputs={"choice": [MARKUP]})
    answer = ask(page, MARKUP)
    assert finished(answer) == page.locator(".question .prose").text_content() == MARKUP
    assert answer.get_by_role("heading").text_content() == page.locator("#casts b").first.text_content() == SEER
    assert (page.locator("main img").count(), page.title()) == (0, "Greenroom")
    assert page.get_by_text("bold", exact=True).count() == 0


def test_the_browser_itself_would_refuse_markup_and_a_script_from_elsewhere(page, tab, tiny_server):
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>bold</b>'")
    with pytest.raises(Exception, match="Failed to fetch"):
        page.evaluate("url => import(url)", f"{tiny_server.url}/page/dom.js")
    wait_until(lambda: page.title() and any("script-src" in fault for fault in tab.faults), "the policy's report")
    tab.faults.clear()


def test_reasoning_is_shown_apart_and_a_second_run_is_really_compared(page):
    choose(page, THINKER)
    expect(button(page, "Add image")).to_be_hidden()
    overhear(page, **saying("Hmm,", " well.", "</think>", "Forty", "-two"))
    answer = ask(page, "Why?")
    assert (finished(answer), answer.locator("details .prose").inner_text()) == ("Forty-two", "Hmm, well.")
    button(page, "Compare with a second run").click()
    expect(answer.locator(".verdict")).to_have_text("The same, to the letter")
    overhear(page, **saying("Hmm,", " well.", "</think>", "Forty"))
    button(page, "Compare with a second run").click()
    expect(answer.locator(".verdict")).to_have_text("The second run differs")


def test_an_answer_goes_on_unchanged_while_each_actor_is_killed(page, server):
    thinker = server.of(THINKER)
    no_phrases = dict.fromkeys(saying(*PHRASES)["logit_bias"], -100)
    endless = {"ignore_eos": True, "reasoning_effort": "none", "logit_bias": no_phrases}
    choose(page, THINKER)
    sent, answer = overhear(page, **endless), ask(page, "Never stop.")
    text = answer.locator(".content")
    expect(text).not_to_be_empty()

    victims = ["the gateway", "the tokenizer", "the scheduler", "the KV manager", "the detokenizer"]
    for count, victim in enumerate([*victims, "rank 1 of the executor"], 1):
        button(page, f"Kill {victim}").click()
        expect(answer.locator("mark")).to_have_count(count)
    expect(page.locator(".card p")).to_have_text(["1 restart"] * 6)
    (entry,) = wait_until(lambda: [x for x in thinker.state("gateway")["entries"].values() if x["output_ids"][1:]])
    wait_until(lambda: len(text.text_content()) > entry["text_length"], "text from after the last kill")

    for flow in "scheduler to executor", "executor to scheduler", "detokenizer to gateway":
        expect(page.locator("#traffic li", has_text=flow)).to_have_text(re.compile(": [1-9]"))
    for series in "output", "running", "betweenTokens", "cache":
        expect(page.locator(f"[data-series={series}] b")).to_have_text(re.compile("[1-9]"))
    button(page, "Stop").click()
    shown = finished(answer)
    thinker.wait_until_idle()
    expect(page.locator("#arrows .busy")).to_have_count(0)

    assert set(thinker.restarts().values()) == {1}
    assert sum(server.of(SEER).restarts().values()) == 1, "only the gateway is shared"
    assert "last-event-id" in sent[-1].headers
    seed = int(re.search(r"Stopped · seed (\d+)", answer.locator("footer").text_content())[1])
    calm = ""
    with server.client(api_key=KEY) as client:
        body = {"model": THINKER, "messages": [{"role": "user", "content": "Never stop."}], "seed": seed}
        with client.chat.completions.create(**body, stream=True, extra_body=endless) as chunks:
            while len(calm) < len(shown):
                calm += next(chunks).choices[0].delta.content
    assert calm.startswith(shown)


def test_only_an_actor_that_is_on_stage_can_be_killed(server):
    rows = server.of(SEER).rows()
    for name in "supervisor", "scheduler_understudy":
        refusal = call(server, "/chaos", {"pid": rows[name].pid}, KEYED)
        assert refusal.status == 404 and "no actor on stage has the pid" in refusal.text
    assert {call(server, "/chaos", {"pid": pid}, KEYED).status for pid in (0, -1, "1", None, 1 << 40)} == {400}


def test_the_picture_follows_the_chat_until_a_cast_is_picked_and_fits_a_phone(page):
    page.set_viewport_size({"width": 340, "height": 700})
    choose(page, THINKER)
    expect(page.locator(".executor li span")).to_have_text(["rank 0", "rank 1"])
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.set_viewport_size({"width": 1200, "height": 800})
    page.get_by_role("button", name="sleeper unloaded").click()
    expect(page.locator(".card h3")).to_have_text(["gateway"])


def test_replicas_on_ray_are_drawn_whole_with_the_rates_of_their_sessions(tab, server):
    """The scenes are made up, since a cluster costs a minute. tests/chaos/test_fleet.py checks a real front's."""

    def scene(second):
        gateway = Figure("gateway", 1, 0, sent={"replica": 3 * second})
        figures = gateway, Figure("replica", 2, 0, sent={"gateway": 40 * second})
        casts = [
            CastView(Lineup("m", 0, "unplaced", (gateway, Figure("replica", None, 0)), "prefill", "")),
            CastView(Lineup("m", 1, "serving", figures, "decode", "10.0.0.7"), running=2),
        ]
        return View(second, False, gateway, Totals(), [ModelView("m", "generate", [], False)], casts)

    page, seconds = tab.page, iter(range(1000))
    page.route("**/scene", lambda route: route.fulfill(body=msgspec.json.encode(scene(next(seconds)))))
    page.goto(server.url)
    expect(page.locator("#traffic li")).to_have_text(["gateway to replica: 3", "replica to gateway: 40"])
    chips = ["replica 0 · prefill · unplaced", "replica 1 · decode · 2 running"]
    assert page.locator("#casts span").all_text_contents() == chips
    assert "10.0.0.7" in page.locator(".replica").text_content()
    assert "on Ray" in page.locator("#chaos-note").text_content()
    assert page.get_by_role("button", name="Kill").count() == 0


def test_a_plain_server_has_no_kill_buttons_and_a_hidden_page_asks_it_nothing(browser, tiny_server):
    asked = []
    with closing(browser.new_page()) as page:
        page.clock.install()
        page.goto(tiny_server.url)
        expect(page.locator("#chaos-note")).to_contain_text("--allow-chaos")
        assert (page.locator(".card").count(), page.get_by_role("button", name="Kill").count()) == (6, 0)
        hide = "hidden => Object.defineProperty(document, 'hidden', {value: hidden, configurable: true})"
        page.evaluate(f"async hidden => {{ ({hide})(hidden) }}", True)
        page.on("request", lambda request: asked.append(request.url))
        wait_until(lambda: page.clock.run_for(2000) or page.evaluate("!!document.onvisibilitychange"))
        asked.clear()
        page.clock.run_for(10_000)
        assert asked == []
        with page.expect_request("**/scene"):
            page.evaluate(f"() => {{ ({hide})(false); document.dispatchEvent(new Event('visibilitychange')) }}")


FETCH = "([url, options]) => fetch(url, options).then(reply => reply.status, () => 'blocked')"
SUBMIT = """([action, json]) => {
    const form = Object.assign(document.createElement("form"), { action, method: "POST", enctype: "text/plain" });
    form.append(Object.assign(document.createElement("input"), { name: json.slice(0, -1) + ',"":"', value: '"}' }));
    document.body.appendChild(form).submit();
}"""


def statuses_of_unasked_posts(page, url, body):
    """A fetch and a form, which a browser sends for any page with no preflight. Each has valid JSON for a body."""
    statuses = []
    for script, options in (FETCH, {"method": "POST", "mode": "no-cors", "body": body}), (SUBMIT, body):
        with page.expect_response(url) as reply:
            page.evaluate(script, [url, options])
        statuses.append(reply.value.status)
    page.wait_for_url(url)
    return statuses


def test_another_site_cannot_kill_or_watch_even_with_the_key_and_any_origin_allowed(tab, server, tiny_server):
    page, pids = tab.page, server.of(SEER).pids()
    page.goto(f"http://localhost:{tiny_server.port}/health")
    body, headers = json.dumps({"pid": pids["scheduler"]}), KEYED | {"Content-Type": "application/json"}
    assert page.evaluate(FETCH, [f"{server.url}/v1/models", {"headers": KEYED}]) == 200
    assert page.evaluate(FETCH, [f"{server.url}/scene", {"headers": KEYED}]) == "blocked"
    assert (
        page.evaluate(FETCH, [f"{server.url}/chaos", {"method": "POST", "headers": headers, "body": body}]) == "blocked"
    )
    with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
        page.evaluate("src => document.body.append(Object.assign(document.createElement('iframe'), {src}))", server.url)
    tab.faults.clear()
    assert statuses_of_unasked_posts(page, f"{server.url}/chaos", body) == [403, 403]
    assert server.of(SEER).pids() == pids


def test_another_site_cannot_use_a_server_that_has_no_key(tab, tiny_server):
    page, before = tab.page, metric(tiny_server, "greenroom_requests_total")
    body = json.dumps({"prompt": "Hi", "max_tokens": 1})
    page.goto(f"http://{REBOUND}:{tiny_server.port}/health")
    post = {"method": "POST", "headers": {"Content-Type": "application/json"}, "body": body}
    for path, options in ("/v1/completions", post), ("/v1/models", {}), ("/scene", {}):
        assert page.evaluate(FETCH, [path, options]) == 403
    assert statuses_of_unasked_posts(page, f"{tiny_server.url}/v1/completions", body) == [403, 403]
    assert metric(tiny_server, "greenroom_requests_total") == before
