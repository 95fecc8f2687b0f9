import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from greenroom.kernels import reference
from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.operations.codes import ELEMENT_BITS, CodedRows, Coding
from greenroom.kernels.operations.experts import Routing
from greenroom.kernels.operations.latent import rows_per_head
from greenroom.kernels.reference.codes import dequantize, values
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton.chips import A100, H100, INTERPRETED, MI300X
from greenroom.kernels.triton.expansion import expanded
from greenroom.kernels.triton.matmul import matmul_in
from greenroom.kernels.triton.packing import pack_order, pack_rows, packed_bytes, unpacked
from greenroom.kernels.triton.quantizing import CODINGS as OWN_CODINGS
from greenroom.kernels.triton.quantizing import quantized
from greenroom.kernels.triton.tiles import Tile, coded_tile_for
from greenroom.messages.sampling import Sampling
from tests.kernels.experts import Layer, Style
from tests.kernels.triton.programs import DEVICE, HALF, assert_close, computed, placed, program, run, same_bits

CODINGS = {
    "gptq": Coding("uint4", 128, "float16", True, reordered=True),
    "w4a16": Coding("uint4", 48, "bfloat16", False),
    "gptq8": Coding("uint8", 32, "float16", True),
    "w8a8": Coding("uint8", 1000, "float32", False),
    "asymmetric rows": Coding("uint4", 1000, "float32", True),
    "fp8 blocks": Coding("e4m3", 128, "float32", False),
    "fp8 rows": Coding("e4m3", 1000, "bfloat16", False),
    "mxfp4": Coding("e2m1", 32, "e8m0", False),
    "nvfp4": Coding("e2m1", 16, "e4m3", False),
}
NARROWED = {
    "e8m0": lambda scales: scales.log2().round().exp2(),
    "e4m3": lambda scales: scales.to(torch.float8_e4m3fn).float(),
    "float16": lambda scales: scales.half().float(),
    "bfloat16": lambda scales: scales.bfloat16().float(),
    "float32": lambda scales: scales,
}
each_coding = pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)


def empty(outputs, inputs, format):
    """Of bytes that would be NaN, were any left as they are and then read."""
    data = torch.full((packed_bytes(outputs, inputs, format),), 255, dtype=torch.uint8, device=DEVICE)
    return PackedMatrix(data, outputs, inputs, format)


def random_rows(coding, outputs, inputs):
    finite, groups = values(coding.element).isfinite().nonzero()[:, 0], (outputs, coding.groups(inputs))
    codes = finite[torch.randint(len(finite), (outputs, inputs))].to(torch.uint8)
    zeros = torch.randint(2 ** ELEMENT_BITS[coding.element] + 1, groups) if coding.zero_points else None
    row_scales = (torch.rand(outputs) + 0.5) / values(coding.element)[finite].std() / inputs**0.5
    return CodedRows(codes, NARROWED[coding.scale](torch.rand(groups) + 0.25), zeros, row_scales)


def random_matrix(coding, outputs, inputs):
    """Packed in two pieces, and the weights that it stands for."""
    rows, matrix = random_rows(coding, outputs, inputs), empty(outputs, inputs, coding)
    for piece in slice(1, outputs), slice(0, 1):
        pack_rows(CodedRows(*(None if part is None else part[piece] for part in rows)), matrix, piece.start)
    order = torch.randperm(inputs) if coding.reordered else None
    if coding.reordered:
        pack_order(order, matrix)
    return matrix, dequantize(rows, coding, order)


@each_coding
def test_matmul_matches_the_reference(coding, dtype):
    (matrix, weight), x, bias = random_matrix(coding, 131, 261), torch.randn(5, 261).to(dtype), torch.randn(131)
    out = computed(5, lambda ops: ops.matmul(placed(x), matrix, bias), dtype)
    assert_close(out, reference.matmul(x, weight, bias), roundings=3)


@each_coding
def test_each_weight_is_its_exact_value_rounded_once(coding):
    rows, matrix = (
        random_rows(coding, 64, 64)._replace(row_scales=None),
        empty(64, 64, coding._replace(reordered=False)),
    )
    pack_rows(rows, matrix)
    out = computed(64, lambda ops: ops.matmul(placed(torch.eye(64, dtype=HALF)), matrix), HALF)
    assert torch.equal(out.T, dequantize(rows, coding).to(HALF))


@triton.jit
def expand_to_bfloat16(words, coded, out):
    output, column = tl.arange(0, 16), tl.arange(0, 128)
    tl.store(out + output[:, None] * 128 + column[None, :], expanded(words, coded, output, 0, 128, False, tl.bfloat16))


@pytest.fixture
def bfloat16_arithmetic(monkeypatch):
    """The interpreter's own treats the bits as integers. On a GPU this changes nothing."""

    def handle(tensor):
        return TensorHandle(tensor.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def correct(name, operation):
        def corrected(*operands):
            if operands[0].dtype != tl.bfloat16:
                return usual(*operands)
            return handle(operation(*(torch.tensor(operand.data).view(torch.bfloat16) for operand in operands)))

        usual = getattr(interpreter_builder, name)
        monkeypatch.setattr(interpreter_builder, name, corrected)

    correct("create_fsub", torch.sub)
    correct("create_fmul", torch.mul)
    monkeypatch.setattr(interpreter_builder, "get_bf16", lambda value: handle(torch.tensor([value])), raising=False)


@pytest.mark.usefixtures("bfloat16_arithmetic")
@pytest.mark.parametrize(
    "coding",
    [
        *(Coding(element, 32, "bfloat16", False) for element in ELEMENT_BITS),
        *OWN_CODINGS.values(),
        CODINGS["mxfp4"],
        CODINGS["nvfp4"],
    ],
    ids=lambda coding: "-".join(map(str, coding[:4])),
)
def test_the_bit_tricks_for_bfloat16(coding):
    rows, matrix = random_rows(coding, 16, 128)._replace(row_scales=None), empty(16, 128, coding)
    pack_rows(rows, matrix)
    out, weight = placed(torch.zeros(16, 128, dtype=torch.bfloat16)), unpacked(matrix)
    expand_to_bfloat16[(1,)](weight.data, weight.coded, out)
    assert torch.equal(out.cpu(), dequantize(rows, coding).bfloat16())


@pytest.mark.parametrize("chip", [A100, H100, MI300X], ids=lambda chip: chip.name)
@pytest.mark.parametrize("bits", [4, 8])
def test_tiles_take_whole_lines_by_one_kind_of_instruction(chip, bits):
    for rows in (1, 17, 64, 100, 256, 4096):
        for outputs in (8, 4096, 28_672):
            tile = coded_tile_for(rows, outputs, bits, 2, chip)
            assert tile.inputs * bits % 512 == 0
            assert (tile.swapped, tile.outputs) == (True, 16 * tile.warps)
            assert tile.stages >= 2


@pytest.mark.parametrize(("scale", "extremes"), [("e8m0", (2.0**-127, 2.0**120)), ("e4m3", (2.0**-9, -448.0))])
def test_the_least_and_the_greatest_scales(scale, extremes):
    coding = Coding("e2m1", 16, scale, False)
    rows, matrix = random_rows(coding, 2, 32)._replace(scales=torch.tensor([extremes] * 2)), empty(2, 32, coding)
    pack_rows(rows := rows._replace(row_scales=None), matrix)
    assert torch.equal(computed(1, lambda ops: ops.embed(matrix)), dequantize(rows, coding)[:1])


@pytest.mark.parametrize("name", ["w4a16", "gptq8", "nvfp4"])
def test_every_kind_of_tile_gives_the_same_bits(name):
    (matrix, weight), x, results = random_matrix(CODINGS[name], 72, 320), torch.randn(20, 320).to(HALF), []
    for tile in Tile(16, 64, 256, 4, 2, swapped=True), Tile(32, 128, 128, 8, 2, swapped=True):
        ops, out = program(20, HALF), placed(torch.zeros(20, 72))
        recorder = ops.recorder
        operands = recorder.tokens(placed(x)), recorder.matrix(matrix), None, recorder.tokens(out)
        matmul_in(recorder, recorder.sizes[-1], range(20), *operands, tile=tile)
        run(ops, [Chunk([0] * 20, 0, [], None)])
        results.append(out)
    assert_close(results[0].to(HALF), reference.matmul(x, weight), roundings=3)
    assert same_bits(*results)


@pytest.mark.parametrize("name", ["gptq", "fp8 blocks"])
def test_a_row_has_the_same_bits_in_any_step_and_spare_rows_are_not_written(name):
    most, outputs = (40, 20) if INTERPRETED else (600, 9000)
    x, (matrix, _) = torch.randn(most, 192).to(HALF), random_matrix(CODINGS[name], outputs, 192)
    ops, rows, out = program(most, HALF), placed(x), placed(torch.zeros(most, outputs))
    ops.matmul(rows, matrix, add_to=out)
    run(ops, [Chunk([0] * most, 0, [], None)])
    whole = out.clone()
    for count in [count for count in (1, 17, 33, 65, 129) if count < most]:
        rows[:count], out[:] = x[-count:], 0
        run(ops, [Chunk([0], 0, [], None)] * count)
        assert same_bits(out[:count], whole[-count:])
        assert not out[count:].any()


@pytest.mark.parametrize(("name", "dtype"), [("gptq", torch.float32), ("mxfp4", HALF)])
def test_a_mixture_matches_the_reference(name, dtype):
    def pack(weight):
        matrix, weight[:] = random_matrix(CODINGS[name], *weight.shape)
        return matrix

    layer, x = Layer(Style(Routing(2), 3, biased=True), pack, 80, 40, placed), torch.randn(3, 80).to(dtype)
    layer.bias = torch.tensor([20.0, 0, 20])  # No rounding can change the choice.
    assert_close(computed(3, lambda ops: layer(ops, placed(x)), dtype), layer.expected(x.float()), roundings=12)


@pytest.mark.parametrize(("name", "width"), [("gptq", 1100), ("nvfp4", 24)])
def test_a_table_serves_as_the_embedding_and_the_head(name, width):
    (matrix, weight), ops, tokens = random_matrix(CODINGS[name], 30, width), program(3), [29, 0, 7]
    hidden = ops.embed(matrix, 2.0)
    ops.sample(ops.keep_sampled(hidden), matrix)
    (pick,) = run(ops, [Chunk(tokens, 0, [], Sampling(temperature=0, top_logprobs=3))])
    assert_close(hidden[:3], 2 * weight[tokens])
    expected = (2 * weight[7] @ weight.T).log_softmax(0).topk(3)
    assert dict(pick.logprobs.top) == pytest.approx(
        dict(zip(*(x.tolist() for x in expected[::-1]), strict=True)), abs=1e-4
    )


def test_each_head_of_latent_attention_has_its_own_rows():
    (matrix, weight), x = random_matrix(CODINGS["gptq8"], 2 * rows_per_head(20), 40), torch.randn(3, 2 * 40)
    expected = torch.einsum("rhi,hoi->rho", x.view(3, 2, 40), weight.view(2, -1, 40)[:, :20]).flatten(1)
    assert_close(computed(3, lambda ops: ops.latent.project_heads(placed(x), matrix, 20)), expected)


@pytest.mark.parametrize(("format", "most_error", "most_bits"), [("int8", 0.006, 8.6), ("int4", 0.095, 4.6)])
def test_quantizing_while_loading(format, most_error, most_bits):
    weight, x, matrix = torch.randn(40, 200), torch.randn(3, 200), empty(40, 200, format)
    weight[0], weight[1] = 0, weight[1].abs()
    pack_rows(weight, matrix)
    rounded = dequantize(quantized(weight, OWN_CODINGS[format]), OWN_CODINGS[format])
    assert (rounded - weight).norm() < most_error * weight.norm()
    assert not rounded[0].any()
    assert_close(computed(3, lambda ops: ops.matmul(placed(x), matrix)), reference.matmul(x, rounded))
    assert 8 * packed_bytes(4096, 4096, format) < most_bits * 4096**2


def test_rows_and_orders_that_do_not_fit_are_refused():
    matrix, rows = empty(4, 32, CODINGS["gptq"]), random_rows(CODINGS["gptq"], 4, 32)
    for complaint, attempt in {
        "coded if their matrix is": lambda: pack_rows(torch.zeros(4, 32), matrix),
        "within the matrix": lambda: pack_rows(rows, matrix, 1),
        "zero points": lambda: pack_rows(rows._replace(zeros=None), matrix),
        "each input once": lambda: pack_order(torch.zeros(32, dtype=torch.int64), matrix),
        "only a reordered matrix": lambda: pack_order(torch.arange(32), empty(4, 32, "int4")),
    }.items():
        with pytest.raises(ValueError, match=complaint):
            attempt()
