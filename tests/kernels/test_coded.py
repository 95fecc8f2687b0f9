import itertools

import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.cpu.packing import pack_order, pack_rows, packed_bytes
from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.operations.codes import ELEMENT_BITS, CodedRows, Coding
from greenroom.kernels.operations.experts import ExpertMlps, Projections, Routing
from greenroom.kernels.reference.codes import dequantize
from greenroom.kernels.step import Chunk
from greenroom.messages.sampling import Sampling
from tests.kernels.programs import computed, packed, program, same_bits

INPUTS = 333
CODINGS = {
    "gptq": Coding("uint4", 128, "float16", True, reordered=True),
    "w4a16": Coding("uint4", 48, "bfloat16", False),
    "gptq8": Coding("uint8", 160, "float16", True),
    "w8a8": Coding("uint8", INPUTS, "float32", False),
    "fp8": Coding("e4m3", 128, "float32", False),
    "mxfp4": Coding("e2m1", 32, "e8m0", False),
    "nvfp4": Coding("e2m1", 16, "e4m3", False),
}
SCALE_DTYPES = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}
PRECISIONS = ["float32", "bfloat16"]


@pytest.fixture(params=CODINGS)
def coding(request):
    return CODINGS[request.param]


def random_rows(coding, outputs, inputs):
    """Every code turns up, and float16 and e4m3 scales reach down into their subnormals."""
    levels, groups = 1 << ELEMENT_BITS[coding.element], (outputs, coding.groups(inputs))
    codes = torch.randint(levels, (outputs, inputs), dtype=torch.uint8)
    if coding.element == "e4m3":
        codes[codes & 127 == 127] -= 1
    scales = torch.randn(groups) * torch.logspace(-5, 0, outputs)[:, None]
    scales = scales.to(SCALE_DTYPES.get(coding.scale) or getattr(torch, coding.scale)).float()
    zeros = torch.randint(levels + 1, groups) if coding.zero_points else None
    return CodedRows(codes, scales, zeros, torch.rand(outputs) + 0.5 if coding.scale == "e4m3" else None)


def empty(coding, outputs, inputs):
    return PackedMatrix(torch.zeros(packed_bytes(outputs, inputs, coding), dtype=torch.uint8), outputs, inputs, coding)


def coded(coding, outputs=139, inputs=INPUTS):
    """A matrix that was packed in pieces, last first, and the weights that it stands for."""
    rows, matrix = random_rows(coding, outputs, inputs), empty(coding, outputs, inputs)
    for first in reversed(range(0, outputs, 37)):
        pack_rows(CodedRows(*(x if x is None else x[first : first + 37] for x in rows)), matrix, first)
    order = torch.randperm(inputs) if coding.reordered else None
    if coding.reordered:
        pack_order(order, matrix)
    return matrix, dequantize(rows, coding, order)


def assert_as_exact_as_float32(out, x, weight):
    assert ((out - reference.matmul(x, weight)).abs() <= 1e-6 * (x.abs() @ weight.abs().T)).all()


def test_an_embedding_gives_the_weights(path, coding):
    matrix, weight = coded(coding)
    ops = program(path, len(weight))
    rows = ops.embed(matrix)
    ops.run([Chunk(range(len(weight)), 0, [], None)])
    torch.testing.assert_close(rows, weight, atol=0, rtol=2e-7)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_matmul_matches_the_dequantized_weights(path, coding, precision):
    for rows, inputs in [(1, INPUTS), (29, INPUTS), (3, 16), (7, 5)]:
        (matrix, weight), x = coded(coding, inputs=inputs), torch.randn(rows, inputs)
        out = computed(path, rows, lambda ops, x=x, matrix=matrix: ops.matmul(x, matrix), precision=precision)
        rounds = (path, precision) == ("avx512", "bfloat16")
        assert_as_exact_as_float32(out, x.bfloat16().float() if rounds else x, weight)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_row_has_the_same_bits_in_any_company(path, coding, precision):
    (matrix, _), x, bias = coded(coding), torch.randn(205, INPUTS), torch.randn(139)
    whole = computed(path, len(x), lambda ops: ops.matmul(x, matrix, bias), precision=precision)
    ops = program(path, 14, 1, precision)
    out = ops.matmul(x[-14:], matrix, bias)
    for rows in range(1, 15):
        ops.run([Chunk([0] * rows, 0, [], None)])
        assert same_bits(out[:rows], whole[-14:][:rows])


def test_a_nan_spoils_its_own_row_alone(path, coding):
    (matrix, _), x = coded(coding), torch.randn(9, INPUTS)
    x[4, -1] = torch.nan
    out = computed(path, 9, lambda ops: ops.matmul(x, matrix), precision="bfloat16")
    assert out.isnan().sum(1).tolist() == [0] * 4 + [139] + [0] * 4


def test_each_expert_has_its_own_order(path):
    def projections(outputs, inputs):
        matrices, weights = zip(*(coded(CODINGS["gptq"], outputs, inputs) for _ in range(4)), strict=True)
        return [
            Projections(torch.stack([matrix.data for matrix in stack]), outputs, inputs, stack[0].format)
            for stack in (matrices, [packed(weight) for weight in weights])
        ]

    x, router = torch.randn(11, 144), packed(torch.randn(4, 144))

    def mixed(up, down):
        mlps = ExpertMlps(up, down, "silu")
        return computed(path, 11, lambda ops: ops.experts.mix(x, ops.experts.route(x, router, Routing(2)), mlps))

    out, plain = map(mixed, projections(80, 144), projections(144, 40))
    assert (out - plain).norm() < 1e-5 * plain.norm()


def test_the_sampler_takes_a_coded_head(path):
    (matrix, weight), x = coded(CODINGS["fp8"]), torch.randn(3, INPUTS)
    ops = program(path, 3)
    ops.sample(ops.keep_sampled(x), matrix)
    picks = ops.run([Chunk([0], 0, [], Sampling(temperature=0))] * 3)
    assert [pick.token for pick in picks] == reference.matmul(x, weight).argmax(1).tolist()


def test_float16_weights_give_the_bits_of_float32(path):
    weight = (torch.randn(139, INPUTS) * torch.logspace(-7, 3, 139)[:, None]).half()
    weight[0, 0] = -torch.inf
    x = torch.randn(139, INPUTS)

    def results(matrix):
        ops = program(path, 139, precision="bfloat16")
        outs = ops.matmul(x, matrix), ops.embed(matrix)
        for rows in (1, 7, 139):
            ops.run([Chunk(range(rows), 0, [], None)])
            yield from (out[:rows].clone() for out in outs)

    assert all(itertools.starmap(same_bits, zip(results(packed(weight)), results(packed(weight.float())), strict=True)))
    with pytest.raises(ValueError, match="only float16 weights"):
        packed(weight.float(), "float16")


def test_scales_are_as_narrow_as_the_checkpoint_has_them():
    names = ("w4a16", "mxfp4", "nvfp4", "fp8")
    bits = [(packed_bytes(64, 1536, CODINGS[name]) / 64 - 4) * 8 / 1536 for name in names]
    assert bits == pytest.approx([4 + 16 / 48, 4.25, 4.5, 8.25])


@pytest.mark.parametrize(
    ("name", "field", "value", "complaint"),
    [
        ("gptq", "codes", 16, "four bits"),
        ("fp8", "codes", 255, "a weight is NaN"),
        ("gptq", "scales", 0.1, "doesn't fit its type"),
        ("gptq", "scales", 1e6, "doesn't fit its type"),
        ("mxfp4", "scales", 3, "doesn't fit its type"),
        ("mxfp4", "scales", -1, "doesn't fit its type"),
        ("fp8", "scales", torch.inf, "isn't finite"),
        ("gptq8", "zeros", 257, "out of range"),
        ("nvfp4", "row_scales", torch.nan, "isn't finite"),
    ],
)
def test_what_cannot_be_held_exactly_is_refused(name, field, value, complaint):
    rows = random_rows(CODINGS[name], 3, 64)
    getattr(rows, field).view(-1)[-1] = value
    with pytest.raises(ValueError, match=complaint):
        pack_rows(rows, empty(CODINGS[name], 3, 64))


def test_launchers_refuse_what_does_not_fit():
    coding = CODINGS["gptq"]
    rows, matrix = random_rows(coding, 3, 64), empty(coding, 3, 64)
    for complaint, call in {
        "multiple of 16": lambda: packed_bytes(3, 64, coding._replace(group=24)),
        "within the matrix": lambda: pack_rows(rows, matrix, 1),
        "zero points": lambda: pack_rows(rows._replace(zeros=None), matrix),
        "takes coded rows": lambda: pack_rows(torch.zeros(3, 64), matrix),
        "has no codes": lambda: pack_rows(rows, packed(torch.zeros(3, 64))),
        "each input once": lambda: pack_order(torch.arange(1, 65), matrix),
        "only a reordered": lambda: pack_order(torch.arange(64), empty(CODINGS["fp8"], 3, 64)),
    }.items():
        with pytest.raises(ValueError, match=complaint):
            call()
