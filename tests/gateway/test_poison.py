import pytest

from greenroom.gateway.poison import Standing, judge
from greenroom.messages.cast import Actor, Crash, Suspect

PLACE, BYSTANDER = Suspect("a", 10, 20), Suspect("b")
ALONE, IN_COMPANY = Crash(Actor.EXECUTOR, (PLACE,)), Crash(Actor.EXECUTOR, (PLACE, BYSTANDER))


def after(crashes):
    """The standing after these crashes, with a canary passing whenever one is waited for."""
    strike = None
    for crash in crashes:
        if strike and strike.standing is Standing.BENCHED:
            strike.standing = Standing.ON_TRIAL
        strike = judge(strike, crash, crash.suspects[0], roster=1)
    return strike.standing


def test_a_request_is_convicted_by_two_solo_crashes_with_a_canary_between():
    crashes = [IN_COMPANY, IN_COMPANY, ALONE, ALONE]
    standings = [after(crashes[:count]) for count in range(1, 5)]
    assert standings == [Standing.SUSPECTED, Standing.ISOLATED, Standing.BENCHED, Standing.CONVICTED]


def test_no_number_of_crashes_in_company_convicts():
    assert after([IN_COMPANY] * 50) is Standing.ISOLATED


def test_a_crash_before_the_canary_has_passed_does_not_count():
    benched = judge(judge(None, ALONE, PLACE, 1), ALONE, PLACE, 2)
    assert judge(benched, ALONE, PLACE, 3).standing is Standing.BENCHED


@pytest.mark.parametrize("other", [Crash(Actor.EXECUTOR, (Suspect("a", 21, 30),)), Crash(Actor.SCHEDULER, (PLACE,))])
def test_a_crash_somewhere_else_starts_the_count_again(other):
    assert after([ALONE, ALONE, other]) is Standing.SUSPECTED


def test_it_takes_eight_kills_from_outside_to_convict():
    killed = Crash(Actor.EXECUTOR, (PLACE,), from_outside=True)
    assert (after([killed] * 7), after([killed] * 8)) == (Standing.BENCHED, Standing.CONVICTED)
