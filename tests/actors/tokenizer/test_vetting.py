import gc
import os
import signal

import psutil
import pytest

from greenroom.actors.tokenizer.vetting import try_apart
from greenroom.models.grammar import GrammarError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def refuse():
    raise GrammarError("no such rule: é")


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        (refuse, "^no such rule: é$"),
        (spin, "takes more than 1 s"),
        (lambda: signal.signal(signal.SIGSEGV, signal.SIG_DFL) or os.kill(os.getpid(), signal.SIGSEGV), "crashes"),
        (lambda: bytearray(3 << 30), "out of memory"),
    ],
)
def test_a_check_that_fails_in_any_way_is_a_refusal_and_harms_nothing(check, cause):
    gc.collect()  # Or an earlier test's sockets might be closed in the middle of this one.
    descriptors = psutil.Process().num_fds()
    with pytest.raises(GrammarError, match=cause):
        try_apart(check, most_s=1)
    assert try_apart(lambda: None) is None
    assert psutil.Process().num_fds() == descriptors
