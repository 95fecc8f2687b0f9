"""What the scheduler does for drafts, counted in a calm cast."""

import pytest

from tests.simulation.calm import Calm
from tests.toy_drafters import Bad, Good


@pytest.mark.parametrize("kinds", ["full", "latent", "full sliding:17", "chunked:40"])
def test_a_stream_has_its_pages_in_time_for_whole_drafts_and_caches_them(kinds):
    calm = Calm(drafter=Good, draft_tokens=7, kinds=kinds, context_tokens=400, pages=100)
    prompt, steps = calm.prompt(5), calm.scheduler.steps
    client = calm.ask(prompt, max_tokens=320)
    calm.finish()
    counts = calm.scheduler.drafts
    assert calm.scheduler.steps - steps == pytest.approx(320 - sum(counts.accepted_tokens), abs=2)
    assert counts.drafted_tokens == sum(counts.accepted_tokens) > 0.9 * 7 * counts.drafts > 200
    again = calm.ask((*prompt, *(delta.token for delta in client.deltas)), max_tokens=1)
    calm.finish()
    assert again.deltas[0].cached_tokens == 320


@pytest.mark.parametrize("pages", [12, 16, 24])
@pytest.mark.parametrize("kinds", ["full", "sliding:18"])
def test_pages_ahead_keep_nobody_out_and_preempt_nobody(kinds, pages):
    def run(**drafting):
        calm, seated = Calm(kinds=kinds, pages=pages, **drafting), 0
        for _ in range(6):
            calm.ask(calm.prompt(3), max_tokens=60)
        while calm.clients.open:
            assert calm.world.advance() or calm.world.tick()
            seated = max(seated, len(calm.scheduler.running))
        return seated, calm.scheduler.preemptions

    assert run(drafter=Bad, draft_tokens=20) == run()
