"""A few seeded cases for each route that generates. `scripts/fuzz-api` runs many, and the other tasks' routes too."""

from tests.gateway.scripted import KEYS

ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"]


def test_no_drawn_request_makes_the_server_fail(scripted_server):
    from tests.fuzz.api import PLAIN_BODIES, Fuzzer  # Schemathesis is slow to import, and only one worker needs it.

    fuzzer = Fuzzer(scripted_server, KEYS[0])
    for path in ROUTES:
        tally = fuzzer.run(path, PLAIN_BODIES["generate"][path], cases=20)
        assert tally.statuses[200] >= 30 and tally.statuses[400] and len(tally.kept) >= 10, (path, tally)
