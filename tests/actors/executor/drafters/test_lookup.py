import random

import pytest

from greenroom.actors.executor.drafters.drafter import Ask
from greenroom.actors.executor.drafters.ngram import Lookup
from greenroom.messages.speculation import Speculation


def draft(tokens, most_tokens=3, lookup=None, **fields):
    ask = Ask("a", tokens, most_tokens, (), None, None, None)
    return (lookup or Lookup(Speculation(**fields))).propose([ask])[0]


def slowly(tokens, most_tokens, least, most):
    for length in range(min(most, len(tokens) - 1), least - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * most_tokens)[:most_tokens]
    return []


@pytest.mark.parametrize(("least", "most"), [(1, 24), (2, 4), (3, 3)])
def test_it_goes_on_from_the_latest_of_the_longest_matches(least, most):
    rng, lookup, tokens = random.Random(0), Lookup(Speculation(prompt_lookup_min=least, prompt_lookup_max=most)), []
    while len(tokens) < 400:
        tokens += rng.choices([0, 7, 0xD800, 0xDC00, 260_000], k=rng.randint(1, 4))  # Two would make a surrogate pair.
        assert list(draft(tokens, 5, lookup).tokens) == slowly(tokens, 5, least, most)


def test_a_longer_match_is_a_surer_one():
    short, long = draft([1, 2, 3, 4, 9, 4]), draft([1, 2, 3, 4, 9, 1, 2, 3, 4])
    assert short.tokens[0] == long.tokens[0] == 9
    assert short.chances[0] < 0.2 and long.chances[0] > 0.6


def test_an_id_that_comes_back_starts_afresh():
    lookup = Lookup(Speculation())
    draft([1, 2, 3, 1], lookup=lookup)
    lookup.forget("a")
    assert draft([5, 6, 7, 8, 5], lookup=lookup).tokens == [6, 7, 8]
