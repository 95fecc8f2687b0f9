"""Chunks that end in drafts, through the CPU's sampler and through Triton's."""

import math

import pytest
import torch

from greenroom.kernels.limits import StepLimits
from greenroom.kernels.step import ALL_RULED_OUT, NOT_FINITE, PICKED, Chunk, Draft
from greenroom.messages.sampling import Sampling
from tests.drafting import Speaker, decode, speculate
from tests.kernels import programs as cpu
from tests.kernels.triton import programs as triton

GREEDY = Sampling(temperature=0)
VOCAB = 12
SPOILED = 7


@pytest.fixture(params=["cpu", "triton"])
def run(request):
    """A model that would count up, one token after another. After SPOILED its logits are NaN."""
    table = torch.eye(VOCAB).roll(1, 1)
    table[SPOILED] = math.nan
    if request.param == "cpu":
        ops, packed = cpu.program("portable", 128), cpu.packed
    else:
        ops, packed = triton.program(16), triton.packed
    ops.sample(ops.keep_sampled(ops.embed(packed(table))), packed(torch.eye(VOCAB)))
    return ops.run if request.param == "cpu" else lambda chunks: triton.run(ops, chunks)


def drafting(tokens, drafts, sampling=GREEDY, **fields):
    return Chunk(tokens, 0, [], sampling, drafts=[Draft()] * drafts if isinstance(drafts, int) else drafts, **fields)


def tokens_of(pick):
    return [each.token for each in (pick, *pick.further)]


def test_picks_end_with_the_first_that_differs_from_its_draft(run):
    chunks = [drafting([0, 1, 2], 2), drafting([0, 2, 3], 2), drafting([4], 0), drafting([9, 0, 1, 4, 5], 3)]
    assert [tokens_of(pick) for pick in run(chunks)] == [[1, 2, 3], [1], [5], [1, 2]]


def test_logits_that_are_not_finite_count_only_after_right_drafts(run):
    chunks = [drafting([0, SPOILED], 1), drafting([6, SPOILED, 8], 2), drafting([SPOILED, 8], 1)]
    assert [tokens_of(pick) for pick in run(chunks)] == [[1], [SPOILED, NOT_FINITE], [NOT_FINITE]]


def test_each_row_has_its_own_mask_and_bans(run):
    drafts = [Draft(allowed=b"\x10"), Draft(banned=[5, 0]), Draft(allowed=b""), Draft()]
    assert tokens_of(*run([drafting([0, 2, 4, 1, 2], drafts, banned=[0, 1])])) == [2, 4, 1, ALL_RULED_OUT]


def test_drafts_add_themselves_to_the_counts(run):
    """Only the last row finds its favourite in the output."""
    counts, drafts = {}, [Draft(allowed=b"\x01"), Draft()]
    (pick,) = run([drafting([0, 1, 0], drafts, Sampling(temperature=0, presence_penalty=2), counts=counts)])
    assert (tokens_of(pick), counts) == ([1, 0, 2], {})


def test_a_prompt_is_scored_in_the_chunk_that_verifies(run):
    sampling, fields = Sampling(temperature=0, top_logprobs=1), {"targets": [3, 9], "target_top": 2}
    first, second, both = run(
        [
            drafting([1, 3, 9, 4], 0, sampling, **fields),
            drafting([5], 0, sampling),
            drafting([1, 3, 9, 4, 5], 1, sampling, **fields),
        ]
    )
    assert both == first._replace(further=(second,))


def test_drafts_may_lie_on_both_sides_of_a_slice_of_logits(path):
    torch.manual_seed(0)
    ops = cpu.program(path, 200)
    ops.sample(ops.keep_sampled(ops.embed(cpu.packed(torch.randn(VOCAB, 8)))), cpu.packed(torch.randn(VOCAB, 8)))
    plain, *speakers = (Speaker([3], lambda *_: [], VOCAB) for _ in range(13))
    expected = decode(ops.run, plain, 60)
    assert speculate(ops.run, speakers, expected, [(14, 14), (13, 1), (15, 9), (12, 0), (11, 5)]) == [expected] * 12


@pytest.mark.parametrize(
    ("chunk", "complaint"),
    [
        (drafting([1, 2], 1, None), "drafts need sampling"),
        (drafting([1, 2], 2), "a token before them"),
        (drafting([1, 2], 1, targets=[2]), "has no target"),
        (drafting([1, 2], [Draft(banned=[VOCAB])]), "banned token 12"),
        (drafting([1, VOCAB], 1), "token id 12"),
        (drafting([PICKED, 2], 1, seat=0, continues=True), "token id -3"),
    ],
)
def test_bad_drafts_are_refused(chunk, complaint):
    with pytest.raises(ValueError, match=complaint):
        StepLimits(8, 8, VOCAB, seats=1).check([chunk])
