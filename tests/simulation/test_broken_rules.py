"""Break each recovery rule in the real source, and see that the simulator notices."""

import inspect
import textwrap

import pytest

from greenroom.actors.detokenizer import Detokenizer
from greenroom.actors.executor import Executor
from greenroom.actors.executor.chunks import Chunker
from greenroom.actors.executor.flights import Flight, Flights
from greenroom.actors.executor.lane import Lane
from greenroom.actors.executor.masks import Masks
from greenroom.actors.executor.speculator import Speculator
from greenroom.actors.executor.steering import Steering
from greenroom.actors.executor.tables import Tabler
from greenroom.actors.kv_manager import KvManager
from greenroom.actors.kv_manager.cache import PrefixCache
from greenroom.actors.kv_manager.holders import Holders
from greenroom.actors.kv_manager.tiers import Tiers
from greenroom.actors.kv_manager.tiers.restorer import Restorer
from greenroom.actors.kv_manager.tiers.saver import Saver
from greenroom.actors.kv_manager.tree import matchable_digests
from greenroom.actors.runtime.mailroom import Mailroom
from greenroom.actors.runtime.supervisor.casting import Casting
from greenroom.actors.scheduler import Scheduler, prefixes
from greenroom.actors.scheduler.allocator import Allocator
from greenroom.actors.scheduler.planner import Planner
from greenroom.actors.scheduler.policies import Recurrent
from greenroom.actors.scheduler.residency import Residency
from greenroom.actors.scheduler.spans import Purse
from greenroom.actors.scheduler.track import Track
from greenroom.gateway.ledger import Ledger
from greenroom.messages.model import CacheGroup
from tests.simulation import storm
from tests.simulation.storm import run_seed
from tests.simulation.world import World
from tests.toy_drafters import Erratic

MOST_SEEDS = 3000

# Each rule: the function that keeps it, a piece of that function's source, and what to put there instead.
RULES = {
    "an older epoch is dropped": (
        Mailroom.open,
        "if edge is None:\n        return ()",
        "if edge is None:\n        return getattr(envelope, 'messages', ())",
    ),
    "a message waits for its sender's roster": (Mailroom.open, "envelope.roster > self._roster_version", "False"),
    "a gap is filled before what follows it": (Mailroom.open, "== edge.received + 1", "> edge.received"),
    "a repeated message is dropped": (Mailroom.open, "== edge.received + 1", "<= edge.received + 1"),
    "a quiet edge repeats its last number": (Mailroom.probe, "if edge.unacknowledged", "if False"),
    "a new tokenizer is sent its requests": (Ledger.recast, "roster.replaced(before, Actor.TOKENIZER)", "False"),
    "a new scheduler is sent its sequences": (Ledger.recast, "Actor.SCHEDULER, Actor.DETOKENIZER", "Actor.DETOKENIZER"),
    "a new detokenizer is sent its sequences": (Ledger.recast, "Actor.SCHEDULER, Actor.DETOKENIZER", "Actor.SCHEDULER"),
    "a new generation is sent its sequences": (Ledger.recast, "roster.generation != before.generation", "False"),
    "a sequence is sent with its output": (Ledger._dispatch, "tuple(entry.output_ids)", "()"),
    "an older attempt's deltas are dropped": (Ledger.receive, "if message.attempt == entry.attempt", ""),
    "a higher attempt replaces the sequence": (Scheduler._enqueue, "self._remove(earlier)", "return"),
    "a departed gateway's requests are cancelled": (
        Scheduler.recast,
        "track.sequence.gateway not in gateways",
        "False",
    ),
    "a new executor is sent the lost steps": (
        Scheduler.recast,
        " or self.roster.replaced(before, Actor.EXECUTOR)",
        "",
    ),
    "an earlier admission's steps don't count": (
        Scheduler._finish_step,
        "not 0 < track.first_step <= step.number",
        "not track.first_step",
    ),
    "an earlier admission's match is dropped": (Scheduler.receive, "track.admission == message.admission", "True"),
    "an older generation's grant is void": (Scheduler.receive, "message.generation == self.roster.generation", "True"),
    "a new KV manager is sent the holdings": (
        Scheduler.recast,
        "self.roster.replaced(before, Actor.KV_MANAGER)",
        "False",
    ),
    "the holdings include unfilled pages": (Allocator.leased, "in tracks", "in ()"),
    "only acknowledged pages are shared": (
        Scheduler._advance,
        "track.computed += count",
        "count = track.planned - track.computed; track.computed += count",
    ),
    "the oldest sequence always advances": (Planner._make_room_for, "if victim.pages and", "if False and"),
    "a shared page is freed by the KV manager": (Allocator.empty, "track.full_pages", "0"),
    "a match stops before the last token": (matchable_digests, "tokens[:-1]", "tokens"),
    "a new generation empties the cache": (
        KvManager._adopt,
        "KvState.empty(self.plan, holdings.generation)",
        "msgspec.structs.replace(self.state, generation=holdings.generation)",
    ),
    "an executor's own fault raises the generation": (Casting.died, "and own_fault", "and False"),
    "an arena that doesn't last raises the generation": (Casting.seat, "not self.lasting_arena", "False"),
    "the old executor is reaped first": (World._reap, "self._halt(process)", "process.dies_in_next_turn = False"),
    "an executor forgets an old scheduler's lanes": (Executor.recast, "self._forget(lane_id)", "pass"),
    "a detokenizer forgets an old scheduler's streams": (Detokenizer.recast, "self.state.streams.clear()", "pass"),
    "held-back text is rebuilt from the tokens": (Detokenizer._catch_up, "transcript.add(token)", "pass"),
    "an exception fails its own request only": (
        Executor._launch,
        "return launch(",
        "return self._model.check(chunks.values()) or launch(",
    ),
    "a step that none follows is collected": (Planner.plan_steps, "len(state.in_flight) == 1", "False"),
    "a departed sequence's pick is dropped": (Flight.results, "set(self.departed)", "()"),
    "an error is answered at once": (Executor._step, "report.has_refusals or forward.failed or", ""),
    "a rule that reads the last token waits for it": (Chunker.needs_its_last_token, ".reads_tokens", " is None"),
    "a paused sequence is resumed": (Masks.finish, "self._resume_if_ready(prepared.id)", "pass"),
    "a run planned before a pause is dropped": (Chunker.take, "run.start > lane.computed", "False"),
    "the RoPE regime is part of the prefix key": (prefixes._salt, "{track.regime}", "0"),
    "a poison request is convicted": (Ledger._judge_suspects, "in self.roster.crashes", "in ()"),
    "a canary passes before a conviction": (Ledger._judge_suspects, "is Standing.CONVICTED", "is Standing.BENCHED"),
    "a crash loop ends open requests": (Ledger.recast, "if roster.problem:", "if False:"),
}
WINDOW_RULES = {
    "a window keeps all that its next query reads": (
        CacheGroup.first_page,
        "self.window, position",
        "self.window, position + 1",
    ),
    "what a window has passed counts as unused": (Allocator.move_on, "drop(table[first:stop])", "drop(())"),
    "a window gives back what it has passed": (Holders.commit, "self._let_go(holder, number, index)", "pass"),
}
STATE_RULES = {
    "every group must be able to start from a match": (
        PrefixCache.resumable_depth,
        "(self.groups,",
        "(self.groups[:1],",
    ),
    "state that a lost step may have changed is computed again": (Recurrent.intact, " - computed % PAGE_TOKENS", ""),
    "state is put back before a chunk is tried again": (Tabler.to_undo, "if self._has_state", "if False"),
    "a run in place stays within its page": (Recurrent.cut, "PAGE_TOKENS - offset", "PAGE_TOKENS"),
    "a run that may pause doesn't skip a checkpoint": (Recurrent.cut, "(len(track.tokens) - 1)", "len(track.tokens)"),
    "a checkpoint is never written again": (Tabler.for_chunk, "(end - 1) // PAGE_TOKENS", "max(0, end - 2) // 16"),
    "a replay rebuilds the last checkpoint": (Tabler.to_rebuild, "group.first_kept(full_pages)", "full_pages"),
}
ADAPTER_RULES = {
    "the adapter's digest is part of the prefix key": (prefixes._salt, "{track.digest}", ""),
    "a sequence waits until its adapter is placed": (Scheduler._make_ready, "self._residency.can_run(track)", "True"),
    "a new executor is sent its adapters": (Scheduler.recast, "self._residency.lose_all()", "pass"),
    "a slot in use is not given away": (Residency._vacant_slots, "not self._users[n] and ", ""),
    "a replay places the adapters again": (Executor.restored, "self._slots.refill()", "pass"),
}
DRAFT_RULES = {
    "a run planned before drafts were accepted goes on": (Chunker.take, "run.start >", "run.start !="),
    "no run follows a draft that is still in flight": (Chunker.needs_its_last_token, "lane.drafted > 0", "False"),
    "an accepted draft counts as computed": (Lane.take_further, "self.computed += 1", "pass"),
    "an accepted draft moves the next run on": (Track.gain_a_token, "self.planned += 1", "pass"),
    "a draft leaves room for the run in flight": (Lane.draft_room, "- len(self.tokens) - 1", "- len(self.tokens)"),
    "drafts stay within the step's budget": (Speculator.add_drafts, "spare_tokens -= lane.drafted", "pass"),
    "each drafted token has its own mask": (Steering.along, "drafted[:count]", "()"),
    "a drafter's exception costs only its drafts": (Speculator._guarded, "except DeviceError", "except Exception"),
    "a departed sequence's accepted drafts are dropped": (
        Flight.results,
        "further if sample.id not in departed",
        "further",
    ),
}
TIER_RULES = {
    "a page that is granted in mid-copy voids its copy": (Tiers.lease, "self.saver.reused(pool, pages)", "pass"),
    "a copy counts only once the executor has outlived it": (Saver.copied, "depot.plan.shares_cache", "False"),
    "a crash voids the copy under way": (Tiers.recast, "self.saver.distrust()", "pass"),
    "a failed copy is not kept": (Saver.copied, "{} if copied.failed else outgoing.labels", "outgoing.labels"),
    "a new executor gets the orders again": (Tiers.recast, "self._depot.order_again()", "pass"),
    "a restore's pages stay its own through holdings": (KvManager._adopt, ", *self._tiers.restorer.leased(pool)", ""),
    "a read that stops short restores no more": (Restorer.filed, "else len(found))", "else len(trip.labels))"),
    "nobody waits for a hung disk": (Tiers.receive, "self.restorer.overdue(message.ticket)", "pass"),
}
SPAN_RULES = {
    "a medium's content is in its pages' keys": (prefixes._keys, "span.content.encode()", "b''"),
    "a run's share is fitted to its whole spans": (Purse._fit, "count + max(0, excess_tokens)", "count"),
    "a run that is short of pages stops before a whole span": (
        Planner._provide_for,
        "unsplit(track.spans, min(",
        "unsplit((), min(",
    ),
    "a text encoder's pages are not shared": (prefixes._salt, "if job.reads_cache", "if True"),
    "a text encoder's prompt reads no cache": (prefixes._matchable, "track.sequence.job.reads_cache and ", ""),
}
CROSS_RULES = {
    "a cross group has pages only for its window": (
        CacheGroup.paged,
        "min(entries, pages_for(self.window))",
        "entries",
    ),
}
STAGE_RULES = {
    "a step is answered when it lands": (Flights.count_after, "flight.ticket > ticket", "True"),
    "a step waits for the tokens that it embeds": (Chunker.needs_its_last_token, " or not lane.seated", ""),
    "a departure counts in every step in flight": (Flights.forget, "self._flights", "self._flights[-1:]"),
    "an old scheduler's steps go unanswered": (Executor.recast, "self._land()", "break"),
    "a mask that is ready before its pause is told still resumes": (
        Masks.pause,
        "self._resume_if_ready(lane_id)",
        "pass",
    ),
    "every step in flight has its suspects on the board": (Flights._suspects_in, "in steps", "in list(steps)[-1:]"),
    "streams over a quota run if no others can": (
        Planner._plan_runs,
        "self._cohorts(line_up)",
        "[next(self._cohorts(line_up))]",
    ),
}
# These need one kind of model, and are found sooner if every seed has it.
KINDS = dict.fromkeys(WINDOW_RULES, "sliding:18") | dict.fromkeys(STATE_RULES, "full recurrent")
KINDS |= dict.fromkeys(DRAFT_RULES | TIER_RULES | SPAN_RULES | STAGE_RULES, "full")
KINDS |= dict.fromkeys(CROSS_RULES, "full cross:30")
RULES |= CROSS_RULES | WINDOW_RULES | STATE_RULES | ADAPTER_RULES | DRAFT_RULES | TIER_RULES | SPAN_RULES
RULES |= STAGE_RULES
RARE = {  # It takes hundreds of seeds to miss these.
    "the oldest sequence always advances",
    "a poison request is convicted",
    "state is put back before a chunk is tried again",
    "a run that may pause doesn't skip a checkpoint",
    "a page that is granted in mid-copy voids its copy",
    "a copy counts only once the executor has outlived it",
    "a crash voids the copy under way",
    "a read that stops short restores no more",
    "a run that is short of pages stops before a whole span",
    "a text encoder's prompt reads no cache",
    "streams over a quota run if no others can",
}


@pytest.mark.parametrize("rule", [pytest.param(rule, marks=[pytest.mark.thorough] * (rule in RARE)) for rule in RULES])
def test_the_simulator_fails_without_the_rule_that(rule, monkeypatch):
    method, right, wrong = RULES[rule]
    if rule in KINDS:
        assert KINDS[rule] in storm.KINDS
        monkeypatch.setattr(storm, "KINDS", [KINDS[rule]])
    monkeypatch.setattr(storm, "ADAPTER_SLOTS", [int(rule in ADAPTER_RULES)])
    monkeypatch.setattr(storm, "DRAFTERS", [Erratic if rule in DRAFT_RULES else None])
    monkeypatch.setattr(storm, "TIERS", ["host disk", "disk", "host"] if rule in TIER_RULES else [""])
    monkeypatch.setattr(storm, "SPANS", ["whole" if rule in SPAN_RULES else ""])
    monkeypatch.setattr(storm, "STAGES", [3 if rule in STAGE_RULES else 1])
    method = getattr(method, "fget", method)
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(right) == 1, f"{method.__qualname__} has changed, so this rule must be broken another way"
    defined = {}
    exec(source.replace(right, wrong), method.__globals__, defined)
    broken = defined[method.__name__]
    monkeypatch.setattr(method, "__code__", getattr(broken, "fget", broken).__code__)
    with pytest.raises(AssertionError, match=r"seed \d+ failed") as failure:
        for seed in range(MOST_SEEDS):
            run_seed(seed)
    assert not isinstance(failure.value.__cause__, NameError), "the replacement itself is broken"
