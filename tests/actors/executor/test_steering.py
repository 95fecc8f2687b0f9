from greenroom.actors.executor.steering import Steering
from greenroom.messages.sampling import Sampling
from greenroom.messages.steps import Grammar, Rules, Terms

PROMPT = [7, 8]


class Allows:
    def __init__(self, grammar):
        self.bits = int(grammar.source, 2)

    def mask(self, output_ids):
        return self.bits.to_bytes(2, "little")


def steering(sampling=Sampling(), **rules):  # noqa: B008
    return Steering(Terms(sampling, len(PROMPT), stop_ids=(0,), rules=Rules(**rules)), Allows)


def test_a_bad_word_is_banned_at_its_last_token():
    words = steering(bad_words=((3,), (4, 5), (1, 4, 6)))
    assert words.banned([*PROMPT, 2], None) == [3]
    assert words.banned([*PROMPT, 1, 4], None) == [3, 5, 6]


def test_a_bad_word_that_the_prompt_began_is_not_banned():
    assert steering(bad_words=((8, 5),)).banned(PROMPT, None) == []


def test_stop_ids_are_banned_until_min_tokens():
    assert [steering(min_tokens=2).banned(PROMPT + [1] * count, None) for count in range(3)] == [[0], [0], []]


def test_a_complete_grammar_may_end_before_min_tokens():
    assert steering(min_tokens=9).banned(PROMPT, b"\x01") == []
    assert steering(min_tokens=9).banned(PROMPT, b"\x03") == [0]


def test_a_token_must_be_allowed_by_both_the_grammar_and_the_list():
    assert steering(grammar=Grammar("1000000110", (0,)), allowed_ids=(2, 3, 9)).allowed(PROMPT) == b"\x04\x02"


def test_penalties_know_the_prompt_but_count_only_the_output():
    penalized = steering(Sampling(presence_penalty=1))
    assert penalized.counts([*PROMPT, 8]) == {7: 0, 8: 1}
    assert penalized.counts([*PROMPT, 8, 8, 3]) == {7: 0, 8: 2, 3: 1}
    assert steering().counts(PROMPT) is None
