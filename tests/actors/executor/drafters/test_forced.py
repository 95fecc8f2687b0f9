from greenroom.actors.executor.drafters.drafter import Ask, Draft, Drafter
from greenroom.actors.executor.drafters.forced import Forcing
from greenroom.actors.executor.steering import Steering
from greenroom.messages.sampling import Sampling
from greenroom.messages.steps import Grammar, Rules, Terms

PIECES = [b"<eos>", b"n", b"na", b"name", b"a", b"m", b"e", b"=", b"x", b"y", b";"]
ANSWERS = b"name=x;<eos>", b"name=y;<eos>"


class Guide:
    def __init__(self, grammar): ...

    def mask(self, output_ids):
        text = b"".join(PIECES[token] for token in output_ids)
        fits = (any(answer.startswith(text + piece) for answer in ANSWERS) for piece in PIECES)
        return sum(fit << token for token, fit in enumerate(fits)).to_bytes(2, "little")


class Guessing(Drafter):
    def __init__(self, *pieces):
        self._tokens = [PIECES.index(piece) for piece in pieces]

    def propose(self, asks):
        return [Draft(self._tokens) for _ in asks]


def drafted(drafter, grammar=Grammar("", (0,))):  # noqa: B008
    terms = Terms(Sampling(), 1, stop_ids=(0,), rules=Rules(grammar))
    ask = Ask("a", [1], 8, (), terms, Steering(terms, Guide), None)
    return [PIECES[token] for token in Forcing(drafter, PIECES.__getitem__).propose([ask])[0].tokens]


def test_forced_text_is_drafted_in_its_longest_tokens_up_to_a_choice():
    assert drafted(Guessing()) == [b"name", b"="]


def test_another_drafters_guess_bridges_a_choice_and_the_stop_id_is_left_out():
    assert drafted(Guessing(b"name", b"=", b"y")) == [b"name", b"=", b"y", b";"]


def test_a_guess_that_the_grammar_forbids_gives_way():
    assert drafted(Guessing(b"x", b"=", b"y")) == [b"name", b"="]


def test_with_no_grammar_a_guess_stands():
    assert drafted(Guessing(b"x", b"x"), None) == [b"x", b"x"]
