"""Picks must equal those of the CPU's sampler, which has the same noise and is tested against the reference."""

import math

import pytest
import torch
from msgspec.structs import replace

from greenroom.kernels import reference
from greenroom.kernels.step import ALL_RULED_OUT, NOT_FINITE, Chunk, Pick
from greenroom.kernels.triton import sampler, sizes
from greenroom.kernels.triton.chips import INTERPRETED
from greenroom.messages.sampling import Sampling, pack_biases
from tests.kernels import test_sampling as cpu
from tests.kernels.test_sampling import CASES, GREEDY, VOCAB, chunk
from tests.kernels.triton.programs import packed, placed, program, run

DRAWS = 6 if INTERPRETED else 1000


def picks(logits, chunks, **options):
    """Every row gets these logits: the head is that one column, and the row's one input is 1."""
    rows = sum(len(chunk.tokens) for chunk in chunks)
    ops, head = program(rows), packed(torch.as_tensor(logits, dtype=torch.float32)[:, None])
    ops.sample(ops.keep_sampled(placed(torch.ones(rows, 1))), head, **options)
    return run(ops, chunks)


def pick(logits, sampling, **fields):
    return picks(logits, [chunk(sampling, **fields)])[0]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_draws_are_the_cpus_and_ones_that_the_reference_allows(case):
    logits, first = torch.randperm(VOCAB) / 8 - 4, list(CASES.values()).index(case) * DRAWS
    seeded = (replace(case.sampling, seed=(-7) ** (draw % 23), choice=draw % 3) for draw in range(first, first + DRAWS))
    chunks = [case._replace(start=start, sampling=sampling) for start, sampling in enumerate(seeded)]
    drawn = picks(logits, chunks)
    assert drawn == cpu.picks("portable", logits, chunks)
    allowed = reference.sampling_distribution(reference.edit_logits(logits, case, case.sampling), case.sampling)
    assert all(allowed[pick.token] > 0 for pick in drawn)


def test_filters_cut_where_the_cpus_do_in_a_vocabulary_of_several_blocks():
    logits, counts = (torch.randn(8192 + 777) * 8).round() / 32, dict.fromkeys(range(0, 8900, 7), 1)  # Flat, with ties.
    cuts = [{}, {"top_k": 3}, {"top_k": 700, "top_p": 0.05}, {"top_p": 0.002}, {"min_p": 0.8}]
    chunks = [chunk(Sampling(seed=seed, **cut)) for seed, cut in enumerate(cuts)]
    chunks.append(chunk(Sampling(presence_penalty=-9), counts=counts, allowed=bytes(1050) + b"\xff" * 50))
    assert picks(logits, chunks) == cpu.picks("portable", logits, chunks)


def test_a_draw_depends_on_its_own_settings_only():
    logits = torch.randn(VOCAB)
    chunks = [CASES[name] for name in ("mask", "plain", "repetition", "top_p", "bias and ban")]
    chunks = [case._replace(sampling=replace(case.sampling, top_logprobs=top)) for top, case in enumerate(chunks)]
    assert picks(logits, chunks) == [picks(logits, [chunk])[0] for chunk in chunks]


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(top_k=1), Sampling(top_p=0)])
def test_ties_go_to_the_lower_id(sampling):
    assert pick([-1, 2, 1, 2, 2], sampling).token == 1


def test_rivals_win_if_they_are_together_likelier_after_the_edits_and_before_the_temperature():
    cpu.check_rivalries(picks)


def test_logprobs_are_the_models_own_whatever_the_edits():
    inputs, bias = 3 * torch.randn(9001), torch.randn(9001)
    logits = reference.cap(inputs.double() + bias, 20)
    token = int(logits.argsort(descending=True)[99])
    sampling = Sampling(temperature=0.5, top_k=3, logit_bias=pack_biases({token: 100.0}), top_logprobs=20)
    (picked,) = picks(inputs, [chunk(sampling, banned=[int(logits.argmax())])], bias=bias, softcap=20)
    expected = logits.log_softmax(0)
    assert (picked.token, picked.logprobs.rank) == (token, 100)
    assert picked.logprobs.chosen == pytest.approx(expected[token].item(), abs=1e-5)
    assert [token for token, _ in picked.logprobs.top] == expected.topk(20).indices.tolist()
    assert [logprob for _, logprob in picked.logprobs.top] == pytest.approx(expected.topk(20).values.tolist(), abs=1e-5)


def test_a_small_vocabulary_lists_all_its_tokens_with_ties_in_order():
    assert [token for token, _ in pick([-1, 0, -1, 3], Sampling(top_logprobs=20)).logprobs.top] == [3, 1, 0, 2]


def test_ruling_out_every_token_is_reported():
    edits = [{"allowed": b""}, {"allowed": b"\xf8\xff"}, {"allowed": b"\x02", "banned": [1]}]
    samplings = [GREEDY, Sampling(top_logprobs=2, logit_bias=pack_biases({1: 100.0}))]
    chunks = [chunk(sampling, **fields) for sampling in samplings for fields in edits]
    assert picks([1, 2, 3], chunks) == [Pick(ALL_RULED_OUT, None)] * 6


@pytest.mark.parametrize(("fault", "token"), [(math.nan, 0), (math.inf, VOCAB - 1), (-math.inf, 7)])
def test_logits_that_are_not_finite_are_reported(fault, token):
    logits = torch.randn(VOCAB)
    logits[token] = fault
    chunks = [chunk(GREEDY), chunk(Sampling(top_p=0.5), banned=[token]), chunk(None, targets=[1])]
    assert picks(logits, chunks) == [Pick(NOT_FINITE, None)] * 3


@pytest.mark.parametrize(("temperature", "size"), [(5e-324, 1.7e308), (1e-5, 1e38), (1, 5e-324), (1e308, 1.7e308)])
def test_extreme_settings_still_pick_an_allowed_token(temperature, size):
    base = Sampling(temperature=temperature, repetition_penalty=size, top_logprobs=0)
    chunks = [
        chunk(
            replace(
                base,
                frequency_penalty=a * size,
                presence_penalty=b * size,
                logit_bias=pack_biases({1: a * size}),
                **cut,
            ),
            allowed=b"\x0e",
            counts={0: 1, 1: 1000, 2: 5, 3: 1},
        )
        for a, b, cut in [(1, 1, {}), (1, -1, {"top_k": 4}), (-1, 1, {"top_p": 0.5}), (-1, -1, {"min_p": 1.0})]
    ]
    for picked in picks([9, -3, 0, 2, 5], chunks):
        assert picked.token in (1, 2, 3)
        assert math.isfinite(picked.logprobs.chosen)


def test_a_target_scores_as_if_it_had_been_picked_in_any_slice_of_rows(monkeypatch):
    for module in (sampler, sizes):
        monkeypatch.setattr(module, "SLICE_ROWS", 4)
    logits, targets = torch.randn(VOCAB), [3, 44, 0]
    forced = [chunk(replace(GREEDY, top_logprobs=2, logit_bias=pack_biases({target: 100.0}))) for target in targets]
    scores = tuple(pick.logprobs for pick in picks(logits, forced))
    scored = Chunk([0] * 5, 0, [], None, targets=targets, target_top=2)
    sampled = scored._replace(sampling=GREEDY)
    assert picks(
        logits, [scored, chunk(None), sampled, forced[1]._replace(tokens=[0] * 3, targets=targets, target_top=2)]
    ) == [
        Pick(0, None, scores),
        None,
        Pick(logits.argmax(), None, scores),
        Pick(44, scores[1], scores),
    ]


def test_each_slice_of_rows_gets_its_own_logits(monkeypatch):
    monkeypatch.setattr(sampler, "SLICE_ROWS", 4)
    ops, wanted = program(10), torch.randperm(10)
    ops.sample(ops.keep_sampled(placed(torch.eye(10)[wanted])), packed(torch.eye(10)))
    assert [pick.token for pick in run(ops, [chunk(GREEDY)] * 10)] == wanted.tolist()
