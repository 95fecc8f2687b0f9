import pytest

from greenroom.gateway.admission import Admission
from greenroom.gateway.errors import ApiError
from greenroom.messages.config import Options


class Clock:
    now_s = 1000.0

    def __call__(self):
        return self.now_s


def refusal(admission, tenant="a", sequences=1):
    with pytest.raises(ApiError) as raised:
        admission.enter(tenant, sequences)
    return raised.value.status, raised.value.retry_after_s


def test_a_key_may_spend_a_minutes_requests_at_once_and_then_waits():
    admission = Admission(Options(rate_limit_requests=3), 2, clock := Clock())
    for _ in range(3):
        admission.enter("a", 1)
    assert refusal(admission) == (429, 20)
    admission.enter("b", 1)
    clock.now_s += 20
    admission.enter("a", 1)
    assert refusal(admission) == (429, 20)


def test_tokens_used_beyond_the_limit_are_paid_off_first():
    admission = Admission(Options(rate_limit_tokens=60), 1, clock := Clock())
    admission.tokens.spend("a", 180)
    assert refusal(admission) == (429, 121)
    clock.now_s += 121
    admission.enter("a", 1)


def test_a_full_queue_refuses_until_a_sequence_leaves():
    admission = Admission(Options(max_num_queued_reqs=4), 0)
    admission.enter("a", 4)
    assert refusal(admission) == (503, 1)
    admission.leave("a", 1)
    admission.enter("a", 1)


def test_a_key_that_fills_the_queue_does_not_lock_another_out():
    admission = Admission(Options(max_num_queued_reqs=4), 2)
    admission.enter("a", 4)
    admission.enter("b", 2)
    assert refusal(admission, "b") == (503, 1)


def test_requests_that_wait_for_a_model_are_part_of_the_queue():
    admission = Admission(Options(max_num_queued_reqs=2), 0)
    admission.enter("a", 1)
    with admission.waiting():
        with pytest.raises(ApiError, match="overloaded"), admission.waiting():
            pass
        assert refusal(admission) == (503, 1)
    admission.enter("a", 1)


def test_a_key_that_fills_the_queue_does_not_keep_the_others_from_loading_a_model():
    admission = Admission(Options(max_num_queued_reqs=2), 2)
    admission.enter("a", 2)
    with admission.waiting(), pytest.raises(ApiError, match="overloaded"), admission.waiting():
        pass


def test_a_request_that_could_never_fit_is_not_told_to_retry():
    assert refusal(Admission(Options(max_num_queued_reqs=4), 0), sequences=5)[0] == 400
