import math
from functools import partial

import pytest
import torch
from msgspec.structs import replace

from greenroom.kernels import reference
from greenroom.kernels.step import ALL_RULED_OUT, NOT_FINITE, Chunk, Pick
from greenroom.messages.sampling import Sampling, pack_biases
from tests.kernels.programs import packed, program

GREEDY = Sampling(temperature=0)
VOCAB = 45
DRAWS = 6000
COUNTS = {0: 0, 1: 3, 2: 1, 7: 0, 20: 2, 44: 1}


def picks(path, logits, chunks):
    """Every row gets these logits: the head is that one column, and the row's one input is 1."""
    rows = sum(len(chunk.tokens) for chunk in chunks)
    ops = program(path, rows)
    ops.sample(ops.keep_sampled(torch.ones(rows, 1)), packed(torch.as_tensor(logits, dtype=torch.float32)[:, None]))
    return ops.run(chunks)


def chunk(sampling, start=0, **fields):
    return Chunk([0], start, [], sampling, **fields)


def pick(path, logits, sampling, **fields):
    return picks(path, logits, [chunk(sampling, **fields)])[0]


def fits(tokens, probabilities):
    """A chi-square test that a right sampler fails once in 100,000 seeds. Rare tokens share one bin."""
    seen, expected = torch.bincount(torch.tensor(tokens), minlength=len(probabilities)), probabilities * len(tokens)
    rare = expected < 10
    if seen[expected == 0].any():
        return False
    seen, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (seen, expected))
    statistic = ((seen - expected).square() / expected)[expected > 0].sum()
    return torch.special.gammaincc(((expected > 0).sum() - 1).double() / 2, statistic / 2) > 1e-5


CASES = {
    "plain": chunk(Sampling()),
    "cold": chunk(Sampling(temperature=0.4)),
    "hot": chunk(Sampling(temperature=3)),
    "top_k": chunk(Sampling(top_k=5)),
    "top_p": chunk(Sampling(top_p=0.7)),
    "min_p": chunk(Sampling(min_p=0.1)),
    "min_p then top_p": chunk(Sampling(min_p=0.2, top_p=0.7)),
    "every filter": chunk(Sampling(temperature=1.5, top_k=12, top_p=0.8, min_p=0.05)),
    "mask": chunk(Sampling(), allowed=b"\xa5\xff\x00\x0f"),
    "top_k past the mask": chunk(Sampling(top_k=20), allowed=b"\x07"),
    "bias and ban": chunk(Sampling(logit_bias=pack_biases({3: 2.5, 44: 3.0, 9: 50.0})), banned=[9, 10]),
    "rivals that win": chunk(Sampling(temperature=0.5), rivals=10),
    "rivals that lose": chunk(Sampling(temperature=3, logit_bias=pack_biases({5: 9.0})), rivals=40),
    "repetition": chunk(Sampling(repetition_penalty=2.5), counts=dict.fromkeys(range(0, VOCAB, 2), 0)),
    "frequency and presence": chunk(Sampling(frequency_penalty=-0.7, presence_penalty=1.1), counts=COUNTS),
    "everything": chunk(
        Sampling(
            temperature=1.3,
            top_p=0.9,
            top_k=20,
            min_p=0.01,
            repetition_penalty=1.8,
            frequency_penalty=0.3,
            presence_penalty=-0.9,
            logit_bias=pack_biases({1: 5.0, 7: 4.0}),
        ),
        allowed=b"\xef\xff\xf7\xff\x7f\xff\xff",
        banned=[2],
        counts=COUNTS,
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_draws_follow_the_reference_distribution(path, case):
    logits = torch.randperm(VOCAB) / 8 - 4
    drawn = picks(path, logits, [case._replace(start=position) for position in range(DRAWS)])
    expected = reference.sampling_distribution(reference.edit_logits(logits, case, case.sampling), case.sampling)
    assert fits([pick.token for pick in drawn], expected)


@pytest.mark.parametrize("key", ["seed", "choice"])
def test_seeds_and_choices_draw_independently(path, key):
    logits = torch.randn(VOCAB)
    tokens = [pick.token for pick in picks(path, logits, [chunk(Sampling(**{key: i})) for i in range(DRAWS)])]
    assert fits(tokens, logits.double().softmax(0))
    assert not fits(tokens, (logits.double() / 1.2).softmax(0))


def test_a_draw_depends_on_its_own_settings_only(path):
    logits = torch.randn(VOCAB)
    chunks = [case._replace(start=start) for start in range(8) for case in CASES.values()]
    assert picks(path, logits, chunks) == [picks(path, logits, [chunk])[0] for chunk in chunks]


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(top_k=1), Sampling(top_p=0)])
def test_ties_go_to_the_lower_id(path, sampling):
    assert pick(path, [0, 2, 1, 2, 2], sampling).token == 1


RIVALRIES = [  # The edits, and the token that wins when the last three are rivals.
    ({}, 3),
    ({"banned": [4]}, 1),
    ({"banned": [3, 4, 5]}, 1),
    ({"banned": [0, 1, 2, 3]}, 4),
    ({"allowed": b""}, ALL_RULED_OUT),
    ({"sampling": replace(GREEDY, logit_bias=pack_biases({0: 2.2}))}, 0),
    ({"sampling": replace(GREEDY, logit_bias=pack_biases({5: 1e300, 0: -1e300}))}, 5),
    ({"sampling": replace(GREEDY, logit_bias=pack_biases({3: 1.0})), "banned": [4, 5]}, 1),  # A tie.
    ({"sampling": Sampling(temperature=0.01, top_logprobs=2)}, 3),
]


def check_rivalries(picks):
    logits = torch.tensor([0, 2, -1, 1, 0.875, 0.875])
    chunks = [chunk(GREEDY, rivals=3)._replace(**fields) for fields, _ in RIVALRIES]
    drawn = picks(logits, chunks)
    assert [pick.token for pick in drawn] == [token for _, token in RIVALRIES]
    assert drawn[-1].logprobs.chosen == pytest.approx(logits.log_softmax(0)[3].item(), abs=1e-6)
    wide = torch.cat([torch.full((8400,), -1.0), torch.zeros(1), torch.full((1501,), -math.log(1500.5))])
    chunks = [chunk(GREEDY, rivals=8401, banned=banned) for banned in ([], [9000])]
    assert [pick.token for pick in picks(wide, chunks)] == [8401, 8400]


def test_rivals_win_if_they_are_together_likelier_after_the_edits_and_before_the_temperature(path):
    check_rivalries(partial(picks, path))


def test_logprobs_are_the_models_own_whatever_the_edits(path):
    logits = 3 * torch.randn(5003)
    token = int(logits.argsort(descending=True)[99])
    sampling = Sampling(temperature=0.5, top_k=3, logit_bias=pack_biases({token: 100.0}), top_logprobs=20)
    picked = pick(path, logits, sampling, banned=[int(logits.argmax())])
    expected = logits.double().log_softmax(0)
    assert (picked.token, picked.logprobs.rank) == (token, 100)
    assert picked.logprobs.chosen == pytest.approx(expected[token].item(), abs=2e-6)
    assert [token for token, _ in picked.logprobs.top] == expected.topk(20).indices.tolist()
    assert [logprob for _, logprob in picked.logprobs.top] == pytest.approx(expected.topk(20).values.tolist(), abs=2e-6)


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(top_logprobs=2, logit_bias=pack_biases({1: 100.0}))])
@pytest.mark.parametrize("edits", [{"allowed": b""}, {"allowed": b"\xf8\xff"}, {"allowed": b"\x02", "banned": [1]}])
def test_ruling_out_every_token_is_reported(path, sampling, edits):
    assert pick(path, [1, 2, 3], sampling, **edits) == Pick(ALL_RULED_OUT, None)


@pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("token", [0, VOCAB - 1])
def test_logits_that_are_not_finite_are_reported(path, fault, token):
    logits = torch.randn(VOCAB)
    logits[token] = fault
    chunks = [chunk(GREEDY), chunk(Sampling(), banned=[token]), chunk(None, targets=[1])]
    assert picks(path, logits, chunks) == [Pick(NOT_FINITE, None)] * 3


@pytest.mark.parametrize("temperature", [0, 5e-324, 1e-5, 1, 1e308])
@pytest.mark.parametrize("size", [5e-324, 1e38, 1.7e308])
def test_extreme_settings_still_pick_an_allowed_token(path, temperature, size):
    base = Sampling(temperature=temperature, repetition_penalty=size, top_logprobs=1)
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
        for a in (-1, 1)
        for b in (-1, 1)
        for cut in ({}, {"top_k": 4}, {"top_p": 0.5}, {"min_p": 1.0})
    ]
    for picked in picks(path, [9, -3, 0, 2, 5], chunks):
        assert picked.token in (1, 2, 3)
        assert math.isfinite(picked.logprobs.chosen)


def test_a_target_scores_as_if_it_had_been_picked(path):
    logits, targets = torch.randn(VOCAB), [i % VOCAB for i in range(149)]
    forced = [chunk(Sampling(top_logprobs=3, logit_bias=pack_biases({target: 100.0}))) for target in targets]
    scores = tuple(pick.logprobs for pick in picks(path, logits, forced))
    scored = Chunk([0] * 150, 0, [], None, targets=targets, target_top=3)
    sampled = scored._replace(sampling=GREEDY)
    assert picks(path, logits, [scored, chunk(None), sampled, sampled._replace(tokens=[0] * 149)]) == [
        Pick(0, None, scores),
        None,
        Pick(logits.argmax(), None, scores),
        Pick(logits.argmax(), None, scores),
    ]


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (chunk(Sampling(logit_bias=pack_biases({3: 1.0}))), "biased token 3"),
        (chunk(GREEDY, banned=[-1]), "banned token -1"),
        (chunk(GREEDY, counts={3: 1}), "counted token 3"),
        (chunk(GREEDY, rivals=3), "first rival"),
        (chunk(None, targets=[3]), "target 3"),
        (chunk(None, targets=[1, 1]), "at most a target"),
        (chunk(None, targets=[1], target_top=21), "at most 20"),
        (chunk(Sampling(logit_bias=pack_biases({0: math.nan}))), "out of range"),
        (chunk(Sampling(repetition_penalty=0)), "out of range"),
        (chunk(Sampling(frequency_penalty=math.inf)), "out of range"),
        (chunk(Sampling(temperature=math.nan)), "out of range"),
        (chunk(Sampling(seed=2**63)), "out of range"),
    ],
)
def test_bad_settings_never_reach_the_kernels(bad, complaint):
    with pytest.raises(ValueError, match=complaint):
        picks("portable", [1, 2, 3], [bad])


def test_a_guess_draws_the_noise_of_the_next_position_and_of_the_models_token(path):
    logits, token_ids = torch.randn(VOCAB), torch.arange(1, VOCAB, 3)
    chunks, ops = [chunk(Sampling(seed=seed), start=seed) for seed in range(40)], program(path, 40)
    ops.guess(ops.keep_sampled(torch.ones(40, 1)), packed(logits[token_ids, None]), token_ids.float())
    others = sorted(set(range(VOCAB)) - set(token_ids.tolist()))
    expected = picks(path, logits, [x._replace(start=x.start + 1, banned=others) for x in chunks])
    assert [token_ids[guess.token] for guess in ops.run(chunks)] == [pick.token for pick in expected]
    with pytest.raises(ValueError, match="can't be steered"):
        ops.run([chunk(GREEDY, banned=[VOCAB - 1])])
