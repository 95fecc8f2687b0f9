import pytest
import torch

from greenroom.kernels.cpu.routines import Routines
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.step import Chunk
from greenroom.messages.media import Span
from tests.kernels.programs import same_bits
from tests.kernels.reach import Case, check_cross_attention, check_whole_spans

SEVERAL = (3, 9), (9, 30), (41, 42), (250, 531)
CASES = [
    Case(12, 12, 32, 37, ((0, 37),)),
    Case(2, 2, 72, 300, ((0, 300),)),
    Case(1, 1, 80, 17, ((0, 17),)),
    Case(6, 2, 16, 540, SEVERAL),
    Case(2, 1, 64, 540, SEVERAL, "sliding", 19),
    Case(3, 1, 18, 540, SEVERAL, "sliding", 275),
    Case(2, 1, 32, 540, SEVERAL, coding="fp8"),
    Case(2, 2, 64, 70, SEVERAL[:2], "sliding", 19, "int8"),
    Case(1, 1, 80, 70, SEVERAL[:2], coding="nvfp4"),
    Case(2, 2, 64, 21, kind="cross", window=1500),
    Case(3, 1, 18, 9, kind="cross", window=21),
    Case(2, 1, 32, 9, kind="cross", window=259, coding="int8"),
]


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, dtype) for case in CASES for dtype in (torch.float32, torch.bfloat16)[: 1 if case.coding else 2]],
    ids=str,
)
def test_it_matches_the_reference_with_the_same_bits_in_any_chunks_on_any_threads(path, case, dtype):
    def checked(threads):
        torch.manual_seed(0)
        check = check_cross_attention if case.kind == "cross" else check_whole_spans
        in_pairs = (path, dtype) == ("avx512", torch.bfloat16)  # Then each softmax weight is rounded too.
        progress = memoryview(bytearray(8))
        return check(lambda limits: Routines(path, limits, threads, progress, "float32"), case, dtype, in_pairs)

    assert same_bits(checked(1), checked(3))


def test_latent_attention_refuses_a_whole_span():
    limits = StepLimits(tokens=4, positions=4)
    limits.use_group(0, 1, "latent")
    limits.check([Chunk([0] * 4, 0, [[0]], None, spans=[Span(0, 4, digest="causal")])])
    with pytest.raises(ValueError, match="latent attention is causal"):
        limits.check([Chunk([0] * 4, 0, [[0]], None, spans=[Span(0, 4, whole=True)])])


def test_cross_attention_needs_a_position_for_each_key():
    with pytest.raises(ValueError, match="needs as many positions"):
        StepLimits(tokens=4, positions=16).use_group(0, 2, "cross", 17)
