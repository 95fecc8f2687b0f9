"""Heads under the real scheduler and executor: each draft against the reference, each answer against no drafting."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from greenroom.actors.executor.drafters.drafter import Ask, Computed
from greenroom.actors.executor.drafters.head import HeadDrafter
from greenroom.messages.cast import Actor
from greenroom.messages.prompts import Settings, TokenIds
from greenroom.messages.requests import Request
from greenroom.messages.sampling import Sampling
from greenroom.models.heads import eagle3_config, multi_token
from greenroom.models.loading import Checkpoint
from greenroom.models.runner import Chunk
from tests.calls import metric
from tests.chaos.workload import calm_answers, under_load
from tests.models.arena import Arena
from tests.models.families.cases import THOROUGH
from tests.models.families.cast import Cast
from tests.models.families.scoring import random_tokens
from tests.models.heads.cases import EAGLE3
from tests.servers import ONE_THREAD, serve

HEADS = [*EAGLE3, "deepseek"]
HOT = 3.0  # Noise then decides most picks, so that even a random head, which shares it, is often right.
PREFIX = random_tokens(40)


def request(number, prompt, temperature=HOT):
    settings = Settings(max_tokens=24, ignore_eos=True, temperature=temperature, top_logprobs=2)
    return Request(f"r{number}", TokenIds(tuple(prompt)), settings, seed=number, arrived_ns=number)


REQUESTS = [request(0, PREFIX), request(1, PREFIX[:35] + random_tokens(9, 1), 0), request(2, random_tokens(1, 2))]


def arena_with(headed, device="cpu"):
    """The head isn't quantized, as a server on a CPU would have it."""
    folder = Path(headed.speculation.model or headed.folder)
    as_head = eagle3_config.flattened if headed.speculation.model else multi_token.marked

    def open_draft(target):
        return Checkpoint(folder, "float32", None, target.device, target=target, as_head=as_head)

    return Arena(headed.folder, "float32", pages=64, device=device, open_draft=open_draft)


class Watched(HeadDrafter):
    def __init__(self, runner, drafts):
        super().__init__(runner)
        self._drafts = drafts

    def propose(self, asks):
        drafts = super().propose(asks)
        self._drafts += [(list(ask.tokens), draft) for ask, draft in zip(asks, drafts, strict=True) if draft.tokens]
        return drafts


def answers(arena, requests, drafts=None, kills=()):
    cast = Cast(arena, step_tokens=19, drafter=None if drafts is None else lambda runner: Watched(runner, drafts))
    cast.ask(requests)
    for tokens, actor in kills:
        cast.run_until_tokens(tokens)
        cast.kill(cast.player(actor), mid_turn=True)
    return cast.answers(), cast


def expected_logprobs(headed, tokens, drafted):
    """By the model's token ids."""
    from tests.models.heads.reference import draft_logprobs

    logprobs = torch.full((len(drafted), headed.model.config.vocab_size), -torch.inf, dtype=torch.float64)
    logprobs[:, headed.head.token_ids] = draft_logprobs(headed.model, headed.head, tokens, drafted)
    return logprobs


def assert_like_the_reference(headed, tokens, draft):
    expected = expected_logprobs(headed, tokens, draft.tokens)[range(len(draft.tokens)), draft.tokens]
    assert torch.tensor(draft.chances).log().tolist() == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in HEADS] + [(name, "cuda") for name in HEADS if THOROUGH or name == "eagle"],
)
def test_the_logits_of_chained_drafts_match_the_reference(headed, name, device, monkeypatch):
    headed, prompt, picks = headed(name), random_tokens(14), []
    with arena_with(headed, device) as arena:
        arena.fill_kv_with_nan()
        runner = arena.runner(max_model_len=32, max_step_tokens=16, threads=1)
        drafter, tables = HeadDrafter(runner), [[2 * at + 1, 2 * at] for at in range(len(arena.info.cache_groups))]
        chunk = Chunk(prompt, 0, tables, Sampling(temperature=0))
        tokens = [*prompt, runner.run([chunk])[0].token]
        drafter.follow([Computed("one", chunk, len(prompt), tokens)])

        def run_and_list(chunks):
            listing = [chunk._replace(sampling=replace(chunk.sampling, top_logprobs=8)) for chunk in chunks]
            picks.extend(runner.draft.launch(listing)())
            return picks[-1:]

        monkeypatch.setattr(runner.draft, "run", run_and_list)
        (draft,) = drafter.propose(
            [Ask("one", tokens, 4, tables, SimpleNamespace(sampling=chunk.sampling, regime=0), None, None)]
        )
    expected = expected_logprobs(headed, tokens, draft.tokens)
    assert draft.tokens == expected.argmax(1).tolist()
    assert len(picks) == 4
    for pick, row in zip(picks, expected, strict=True):
        assert [logprob for _, logprob in pick.logprobs.top] == pytest.approx(row.topk(8).values.tolist(), abs=2e-4)


@pytest.mark.parametrize("name", HEADS)
def test_answers_keep_their_bits_and_drafts_stay_right_through_chunks_hits_rejections_and_kills(headed, name):
    headed, drafts = headed(name), []
    with Arena(headed.folder, "float32", pages=64) as plain, arena_with(headed) as arena:
        kills = (9, Actor.EXECUTOR), (25, Actor.SCHEDULER), (45, Actor.EXECUTOR)
        drafted, cast = answers(arena, REQUESTS, drafts, kills)
        assert drafted == answers(plain, REQUESTS)[0]
    assert cast.deltas["r1"][0].cached_tokens == 32
    whole = [[*x.prompt.ids, *(picks[0][0] for picks in answer)] for x, answer in zip(REQUESTS, drafted, strict=True)]
    right = [any(x[: len(tokens) + 1] == [*tokens, draft.tokens[0]] for x in whole) for tokens, draft in drafts]
    assert sum(right) >= 8
    assert not all(right)
    for tokens, draft in drafts[:: 1 if THOROUGH else 4]:
        assert_like_the_reference(headed, tokens, draft)


def test_a_row_that_was_made_for_another_sequence_changes_drafts_and_no_answer(headed):
    headed, drafts = headed("eagle"), []
    parting = [request(0, PREFIX), request(1, PREFIX[:16] + random_tokens(2, 1))]
    with Arena(headed.folder, "float32", pages=64) as plain, arena_with(headed) as arena:
        assert answers(arena, parting, drafts)[0] == answers(plain, parting)[0]
    tokens, draft = next(x for x in drafts if x[0][16] != PREFIX[16])
    with pytest.raises(AssertionError):
        assert_like_the_reference(headed, tokens, draft)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["eagle", "deepseek"] if THOROUGH else ["eagle"])
def test_a_server_accepts_drafts_and_loses_nothing_to_a_kill(headed, name):
    headed, common = headed(name), {"max_tokens": 100, "ignore_eos": True, "logprobs": 1, "temperature": 10}
    bodies = {seed: {"prompt": PREFIX[: 13 * seed], "seed": seed, **common} for seed in (1, 2, 3)}
    config = json.dumps(
        {"method": "eagle3" if headed.speculation.model else "deepseek_mtp", "model": headed.speculation.model}
    )
    with serve(headed.folder, "--speculative-config", config, "--kv-cache-memory-bytes", "32M", *ONE_THREAD) as server:
        with under_load(server, calm_answers(server, bodies), bodies) as load:
            server.kill("executor")
            load.wait_for_answers()
        assert metric(server, "greenroom_accepted_tokens_total") > 0
        assert "the drafter failed" not in server.log


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "slices"), [("deepseek", 1), ("deepseek", 2), ("experts", 1)])
def test_heads_draft_for_replicas_that_share_experts(headed, name, slices):
    headed, common = headed(name), {"max_tokens": 100, "ignore_eos": True, "logprobs": 1, "temperature": 10}
    bodies = {seed: {"prompt": PREFIX[: 13 * seed], "seed": seed, **common} for seed in (1, 2, 3)}
    with serve(headed.folder, *ONE_THREAD) as server:
        calm = calm_answers(server, bodies)
    config = json.dumps({"method": headed.speculation.method, "model": headed.speculation.model})
    layout = "--data-parallel-size", 2, "--enable-expert-parallel", "--tensor-parallel-size", slices
    with serve(headed.folder, "--speculative-config", config, *layout, "--routing-policy", "round_robin") as server:
        assert calm_answers(server, bodies) == calm
        with under_load(server.replica(0), calm, bodies) as load:
            server.replica(1).kill("executor")
            load.wait_for_answers()
        assert all(metric(server, "greenroom_accepted_tokens_total", engine=engine) for engine in "01")
        assert "the drafter failed" not in server.log
