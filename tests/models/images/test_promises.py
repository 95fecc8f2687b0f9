"""An answer about images has the same bits across batch, chunks, budgets, caches, drafts, preemption and kills."""

import json
from types import SimpleNamespace

import pytest
import structlog

from greenroom.actors.executor.drafters.head import HeadDrafter
from greenroom.actors.executor.drafters.model import DraftModel
from greenroom.actors.runtime.cache_sizes import context_pages
from greenroom.messages.cast import Actor
from greenroom.messages.prompts import Settings, TokenIds
from greenroom.messages.requests import Request
from greenroom.models.heads import eagle3_config
from greenroom.models.loading import Checkpoint
from tests.models.arena import Arena
from tests.models.families.cast import CONTEXT_TOKENS, Cast
from tests.models.heads.cases import LAYER
from tests.models.images.prompts import GREEDY, answer
from tests.vision import TILE_PATCHES, noise

WIDE, OTHER, TALL = noise(90, 20), noise(90, 20, seed=1), noise(20, 90)
PREAMBLE = "Here is what I saw on the way. "
CHATS = {
    "one": [PREAMBLE, WIDE, "What?"],
    "another image": [PREAMBLE, OTHER, "What?"],
    "another question": [PREAMBLE, WIDE, "Where?"],
    "two": [TALL, WIDE],
    "none": [PREAMBLE * 3],
}


@pytest.fixture
def stage(tiny):
    """The arena, the prompts, and each one's answer when it runs alone and in one chunk."""
    prompts = {
        name: tiny.prompts.make(tiny.reference.text(*parts), *(part for part in parts if not isinstance(part, str)))
        for name, parts in CHATS.items()
    }
    with Arena(tiny.folder, "bfloat16") as arena, structlog.testing.capture_logs():
        runner = arena.runner(threads=1, supply=tiny.prompts.supply())
        picks = [answer(arena, runner, prompt, CONTEXT_TOKENS - len(prompt.ids)) for prompt in prompts.values()]
        expected = [[((x.token, x.logprobs.chosen), *x.logprobs.top) for x in each] for each in picks]
        assert len({str(each) for each in expected}) == len(CHATS)
        yield SimpleNamespace(arena=arena, prompts=prompts, expected=expected)


def ask(cast, prompts, suffix=""):
    """The stop string never comes. With it the scheduler must guess the answer's length, and lets too many in."""
    settings = Settings(ignore_eos=True, stop=("!",), temperature=0, top_logprobs=GREEDY.top_logprobs)
    cast.spans |= {name + suffix: prompt.spans for name, prompt in prompts.items()}
    cast.ask(
        [
            Request(name + suffix, TokenIds(tuple(prompt.ids)), settings, seed=0, arrived_ns=number)
            for number, (name, prompt) in enumerate(prompts.items())
        ]
    )


@pytest.mark.parametrize(
    ("step_tokens", "threads", "step_patches", "cache_tokens"),
    [(7, 1, 1, 0), (40, 1, 2 * TILE_PATCHES, 32), (400, 3, 9 * TILE_PATCHES, 1000)],
)
def test_in_a_batch_in_any_chunks_cold_and_cached(tiny, stage, step_tokens, threads, step_patches, cache_tokens):
    supply = tiny.prompts.supply(step_patches, cache_tokens)
    cast = Cast(stage.arena, step_tokens=step_tokens, threads=threads, supply=supply)
    for suffix in "", " again":
        ask(cast, stage.prompts, suffix)
        assert cast.answers() == stage.expected
    assert cast.deltas["one again"][0].cached_tokens > stage.prompts["one"].spans[0].start


def test_when_preempted(tiny, stage):
    pages = context_pages(stage.arena.info, CONTEXT_TOKENS) * 3 // 2
    cast = Cast(stage.arena, step_tokens=16, pages=pages, supply=tiny.prompts.supply())
    ask(cast, stage.prompts)
    assert cast.answers() == stage.expected
    assert cast.player(Actor.SCHEDULER).core.state.preemptions


def test_when_actors_are_killed(tiny, stage):
    cast = Cast(stage.arena, step_tokens=24, supply=tiny.prompts.supply(TILE_PATCHES, 1000))
    ask(cast, stage.prompts)
    for tokens, actor in (1, Actor.EXECUTOR), (10, Actor.SCHEDULER), (60, Actor.KV_MANAGER), (150, Actor.EXECUTOR):
        cast.run_until_tokens(tokens)
        victim = cast.player(actor)
        cast.kill(victim, mid_turn=True)
    assert cast.answers() == stage.expected
    assert not victim.running


@pytest.mark.parametrize("drafter", [DraftModel, HeadDrafter])
def test_with_drafts(tiny, stage, tmp_path, drafter):
    """The draft model is the model itself, which sees only the placeholders. The head is a random one."""
    head = LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_aux_hidden_state_layer_ids": [0, 1]}
    (tmp_path / "config.json").write_text(json.dumps(head))

    def open_draft(target):
        if drafter is DraftModel:
            return Checkpoint(tiny.folder, "bfloat16", target=target)
        return Checkpoint(tmp_path, "bfloat16", dummy=True, target=target, as_head=eagle3_config.flattened)

    with Arena(tiny.folder, "bfloat16", open_draft=open_draft) as arena:
        cast = Cast(arena, step_tokens=24, drafter=drafter, supply=tiny.prompts.supply())
        ask(cast, stage.prompts)
        assert cast.answers() == stage.expected
    assert cast.events["drafts turned down"]
