import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.cpu.program import Program
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations.adapters import Patch
from greenroom.kernels.reference.adapters import adapt
from greenroom.kernels.step import NO_ADAPTER, Chunk
from tests.kernels.experts import STYLES, Layer
from tests.kernels.programs import computed, packed, same_bits

INPUTS, OUTPUTS = 1075, 1139  # Enough for several tiles.
# The first output, outputs and rank of each adapter's patches.
SHAPES = [[(0, OUTPUTS, 16)], [(0, 21, 1), (21, 1, 7), (70, 1069, 37)], [(1100, 39, 130)], []]

every_precision = pytest.mark.parametrize("precision", ["bfloat16", "float32"])


def random_patch(matrix, first_output, outputs, rank):
    down, up = torch.randn(rank, matrix.inputs) / matrix.inputs**0.5, torch.randn(outputs, rank) / rank**0.5
    return Patch(matrix, down.bfloat16().float(), up.bfloat16().float(), 0.7, first_output)


def random_adapters(matrix):
    return [[random_patch(matrix, *shape) for shape in shapes] for shapes in SHAPES]


def program(path, rows, slots, threads=2):
    return Program(path, StepLimits(rows, 1 << 20, adapters=slots), threads, memoryview(bytearray(8)))


def adapted(path, adapters, slots, record, precision="float32", threads=2):
    """The result of `record(ops)` in a step with a row for each of `slots`."""
    ops = program(path, len(slots), len(adapters), threads)
    out = record(ops)
    for slot, patches in enumerate(adapters):
        ops.adapters.place(slot, ops.adapters.pack(patches, precision))
    ops.run([Chunk([0], 0, [], None, adapter=slot) for slot in slots])
    return out[: len(slots)].clone()


def random_slots(rows, adapters):
    return torch.randint(NO_ADAPTER, len(adapters), (rows,)).tolist()


@every_precision
def test_a_mixed_batch_matches_the_reference(path, precision):
    weight, bias, x = torch.randn(OUTPUTS, INPUTS) / 30, torch.randn(OUTPUTS), torch.randn(70, INPUTS)
    matrix, residual = packed(weight), torch.randn(70, OUTPUTS)
    adapters = random_adapters(matrix)
    slots = random_slots(70, adapters)
    out = adapted(path, adapters, slots, lambda ops: ops.matmul(x, matrix, bias, add_to=residual.clone()), precision)
    expected = adapt(x, reference.matmul(x, weight, bias) + residual, [[*adapters, []][slot] for slot in slots])
    rounds_inputs = (path, precision) == ("avx512", "bfloat16")
    torch.testing.assert_close(out, expected, rtol=0, atol=3e-2 if rounds_inputs else 2e-5)


@pytest.mark.parametrize(("format", "precision"), [("float32",) * 2, ("bfloat16",) * 2, ("int4", "bfloat16")])
def test_a_row_has_the_same_bits_in_any_batch_and_slot_on_any_threads(path, format, precision):
    matrix, x = packed(torch.randn(OUTPUTS, INPUTS), format), torch.randn(90, INPUTS)
    adapters = random_adapters(matrix)
    slots = random_slots(len(x), adapters)
    whole = adapted(path, adapters, slots, lambda ops: ops.matmul(x, matrix), precision, threads=1)
    for rows in [1, 2, 5, 13, 40]:
        some, moved = x[rows:], [slot if slot == NO_ADAPTER else 3 - slot for slot in slots[rows:][:rows]]
        part = adapted(path, adapters[::-1], moved, lambda ops, x=some: ops.matmul(x, matrix), precision, 1 + rows % 3)
        assert same_bits(part, whole[rows:][:rows])
    base = computed(path, len(x), lambda ops: ops.matmul(x, matrix))
    assert [same_bits(*pair) for pair in zip(whole, base, strict=True)] == [slot in (NO_ADAPTER, 3) for slot in slots]


def test_a_row_that_is_not_finite_spoils_no_other(path):
    matrix, x = packed(torch.randn(OUTPUTS, INPUTS)), torch.randn(5, INPUTS)
    x[2] = torch.nan
    out = adapted(path, random_adapters(matrix), [1] * 5, lambda ops: ops.matmul(x, matrix))
    assert out.isfinite().all(1).tolist() == [True, True, False, True, True]


@pytest.mark.parametrize("style", ["gpt-oss", "llama4"])
def test_experts_match_their_merged_weights_in_every_wave(path, style):
    layer, x = Layer(STYLES[style], packed), torch.randn(400, 37)
    mlps, slots, base = layer.mlps(), random_slots(len(x), [1]), layer.expected(x)
    patches = []
    for stack, weights in (mlps.gate_and_up, layer.gate_and_up), (mlps.down, layer.down):
        for expert in range(1, len(weights)):
            patches.append(patch := random_patch(stack.matrix(expert), 0, stack.outputs, expert))
            weights[expert] += patch.scale * patch.up @ patch.down
    out = adapted(path, [patches], slots, lambda ops: ops.experts.mix(x, layer.route(ops, x), mlps))
    expected = torch.where(torch.tensor(slots)[:, None] == NO_ADAPTER, base, layer.expected(x))
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)


def test_bad_patches_and_slots_are_refused(path):
    ops, matrix = program(path, 1, 2), packed(torch.randn(20, 9))
    good = random_patch(matrix, 0, 10, 3)
    for reason, patches in {
        "same outputs": [good, good._replace(first_output=9)],
        "within its matrix": [good._replace(first_output=11)],
        "fit each other": [good._replace(down=torch.randn(3, 8))],
        "contiguous float32": [good._replace(up=good.up.double())],
    }.items():
        with pytest.raises(ValueError, match=reason):
            ops.adapters.pack(patches, "float32")
    with pytest.raises(ValueError, match="slot 2 is outside"):
        ops.adapters.place(2, None)
    with pytest.raises(ValueError, match="slot 2 is outside"):
        ops.run([Chunk([0], 0, [], None, adapter=2)])
