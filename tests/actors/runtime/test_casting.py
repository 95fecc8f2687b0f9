from greenroom.actors.runtime.supervisor.casting import Casting
from greenroom.messages.cast import STARTING, Actor, Crash, Progress, Suspect, Verdict


def healthy():
    casting = Casting()
    casting.hear(Verdict(1))
    return casting


def test_a_cast_is_healthy_only_once_a_canary_has_passed():
    casting = Casting()
    casting.hear(Progress())
    assert casting.problem == STARTING
    casting.hear(Verdict(1, "It is broken."))
    assert "It is broken." in casting.next_roster().problem
    casting.hear(Verdict(2))
    assert casting.problem is None


def test_five_deaths_stall_a_cast_until_a_canary_passes_with_no_actor_missing():
    casting = healthy()
    for _ in range(5):
        assert not casting.stalled
        casting.died(Actor.SCHEDULER)
    for actor in Actor:
        casting.hear(Verdict(2))
        assert casting.next_roster().stalled
        casting.seat(actor, "")
    casting.hear(Verdict(3))
    assert not casting.next_roster().stalled


def test_each_incarnation_of_an_actor_has_the_next_epoch():
    casting = healthy()
    casting.unseat(casting.seat(Actor.SCHEDULER, "first"))
    seated = casting.seat(Actor.SCHEDULER, "second"), casting.seat(Actor.EXECUTOR, "third")
    assert [member.epoch for member in seated] == [2, 1]
    assert casting.next_roster().members == seated


def test_only_an_executors_own_fault_voids_the_cache():
    casting = healthy()
    casting.died(Actor.EXECUTOR)
    casting.died(Actor.SCHEDULER, own_fault=True)
    assert casting.next_roster().generation == 0
    casting.died(Actor.EXECUTOR, own_fault=True)
    assert casting.next_roster().generation == 1


def test_a_crash_is_announced_once():
    casting = healthy()
    casting.died(Actor.EXECUTOR, (Suspect("a"),), from_outside=True)
    assert casting.next_roster().crashes == (Crash(Actor.EXECUTOR, (Suspect("a"),), from_outside=True),)
    assert casting.next_roster().crashes == ()


def test_deaths_in_a_row_back_off_and_the_tenth_fails_health_until_a_canary_passes():
    casting, backoffs_s, problems = healthy(), [], []
    for _ in range(100):
        casting.died(Actor.EXECUTOR, (Suspect("canary"),))
        backoffs_s.append(casting.backoff_s(Actor.EXECUTOR))
        problems.append(casting.problem)
    assert backoffs_s[:12] == [0, 0, 0, 0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    assert max(backoffs_s) == 5
    assert problems[8:10] == [None, "The executor keeps crashing."]
    assert casting.backoff_s(Actor.SCHEDULER) == 0
    casting.hear(Verdict(9))
    assert (casting.problem, casting.backoff_s(Actor.EXECUTOR)) == (None, 0)


def test_deaths_on_different_requests_are_no_crash_loop():
    casting = healthy()
    for number in range(100):
        casting.died(Actor.TOKENIZER, (Suspect(str(number // 3)),))
    assert (casting.problem, casting.backoff_s(Actor.TOKENIZER)) == (None, 0)


def test_a_stream_that_advances_vouches_for_every_actor_but_the_tokenizer():
    casting = healthy()
    for _ in range(10):
        casting.died(Actor.EXECUTOR)
        casting.hear(Progress())
    assert casting.problem is None
    for _ in range(10):
        casting.died(Actor.TOKENIZER)
        casting.hear(Progress())
    assert casting.problem == "The tokenizer keeps crashing."
