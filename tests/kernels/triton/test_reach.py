import pytest
import torch

from greenroom.kernels.triton.chips import INTERPRETED
from greenroom.kernels.triton.routines import Routines
from greenroom.kernels.triton.softmax import SEGMENT_TOKENS
from tests.kernels.reach import Case, check_cross_attention, check_whole_spans
from tests.kernels.triton.programs import DEVICE, HALF

LONG = (1 if INTERPRETED else 3) * SEGMENT_TOKENS + 21
SEVERAL = (3, 9), (9, 30), (41, 42), (50, 135)
CASES = [
    (Case(2, 2, 32, 37, ((0, 37),)), torch.float32),
    (Case(1, 1, 72, 70, ((0, 70),)), HALF),
    (Case(1, 1, 80, 17, ((0, 17),)), HALF),
    (Case(1, 1, 16, LONG, ((370, LONG - 5),)), torch.float32),
    (Case(2, 1, 64, 140, SEVERAL), HALF),
    (Case(2, 1, 16, 140, SEVERAL, "sliding", 19), torch.float32),
    (Case(2, 1, 16, 35, SEVERAL[:2], "sliding", 19, "int8"), torch.float32),
    (Case(1, 1, 16, 9, kind="cross", window=LONG), torch.float32),
    (Case(2, 2, 64, 6, kind="cross", window=21), HALF),
    (Case(2, 1, 16, 6, kind="cross", window=21, coding="fp8"), torch.float32),
]


@pytest.mark.parametrize(("case", "dtype"), CASES, ids=str)
def test_it_matches_the_reference_with_the_same_bits_in_any_chunks(case, dtype):
    def routines(limits):
        ops = Routines(limits, DEVICE, dtype, memoryview(bytearray(8)))
        ops.recorder.new = lambda rows, width, new=ops.recorder.new: new(rows, width, torch.float32)  # Rounding hides.
        return ops

    check = check_cross_attention if case.kind == "cross" else check_whole_spans
    check(routines, case, dtype, roundings=2)
