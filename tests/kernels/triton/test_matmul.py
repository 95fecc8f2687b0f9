import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton import tiles
from greenroom.kernels.triton.chips import A100, H100, INTERPRETED, MI300X, Chip
from greenroom.kernels.triton.matmul import matmul_in
from greenroom.kernels.triton.packing import packed_bytes
from greenroom.kernels.triton.tiles import Tile, tile_for
from tests.kernels.triton.programs import HALF, assert_close, computed, packed, placed, program, run, same_bits

ROWS = [1, 16, 32, 64, 128, 256, 512, 4096]
KINDS_OF_TILE = [
    Tile(16, 64, 128, 4, 2),  # More than one band of rows.
    Tile(64, 32, 32, 4, 2, swapped=True),
    Tile(64, 64, 64, 4, 2, swapped=True, tma=True),
    Tile(32, 64, 64, 4, 2, tma=True, persistent=True),
]


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (37, 131, 259), (5, 256, 128)])
def test_matmul_matches_the_reference(dtype, rows, outputs, inputs):
    x, weight, bias = torch.randn(rows, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)
    assert_close(computed(rows, lambda ops: ops.matmul(placed(x), packed(weight)), dtype), reference.matmul(x, weight))
    before = torch.randn(rows, outputs).to(dtype)
    out = computed(rows, lambda ops: ops.matmul(placed(x), packed(weight), bias, add_to=placed(before)), dtype)
    assert_close(out, before + reference.matmul(x, weight, bias))


def test_a_row_has_the_same_bits_in_any_step_and_spare_rows_are_not_written(dtype):
    most, outputs = (70, 150) if INTERPRETED else (1100, 20_000)
    x, weight = torch.randn(most, 264).to(dtype), packed(torch.randn(outputs, 264).to(dtype))
    ops, rows, out = program(most, dtype), placed(x), placed(torch.zeros(most, outputs))
    ops.matmul(rows, weight, add_to=out)  # In float32, as rounding would hide most differences in a sum's order.
    run(ops, [Chunk([0] * most, 0, [], None)])
    whole = out.clone()
    for count in [count for count in (1, 3, 17, 33, 65, 129, 257) if count < most]:
        rows[:count], out[:] = x[-count:], 0
        run(ops, [Chunk([0], 0, [], None)] * count)
        assert same_bits(out[:count], whole[-count:])
        assert not out[count:].any()


def test_every_kind_of_tile_gives_the_same_bits():
    rows, outputs, inputs = 150, 72, 88
    x, weight = torch.randn(rows, inputs).to(HALF), torch.randn(outputs, inputs).to(HALF)
    results = []
    for tile in KINDS_OF_TILE:
        ops, out = program(rows + 20, HALF), placed(torch.zeros(rows + 20, outputs))
        recorder = ops.recorder
        operands = (
            recorder.tokens(placed(torch.cat([x, x[:20]]))),
            recorder.matrix(packed(weight)),
            None,
            recorder.tokens(out),
        )
        matmul_in(recorder, recorder.sizes[-1], range(rows + 20), *operands, tile=tile)
        run(ops, [Chunk([0] * rows, 0, [], None)])
        results.append(out)
    assert_close(results[0], torch.cat([reference.matmul(x, weight), torch.zeros(20, outputs)]))
    assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.parametrize("chip", [A100, H100, MI300X, Chip("sm_89", 101_376, 128)], ids=lambda chip: chip.name)
@pytest.mark.parametrize("element_bytes", [2, 4])
def test_tiles_fit_the_chip(chip, element_bytes):
    for rows in ROWS:
        for outputs in (8, 4096, 6144, 128_256):
            tile = tile_for(rows, outputs, element_bytes, chip, aligned=True)
            assert tile.shared_bytes(element_bytes) <= chip.shared_bytes
            assert tile.stages >= 2
            assert not tile.tma or chip == H100
            assert not tile_for(rows, outputs, element_bytes, chip, aligned=False).tma


def test_the_measured_tiles_fit_the_chip_that_they_were_measured_on():
    assert all(tiles.fitted(tile, 2, H100) == tile for pair in tiles._TABLE.values() for tile in pair)


def test_lossless_packing_is_refused_by_name():
    with pytest.raises(ValueError, match="lossless weights run only on the CPU"):
        packed_bytes(64, 64, "lossless")
