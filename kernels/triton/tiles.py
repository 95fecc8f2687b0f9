"""Which tile a matmul uses. No choice changes a bit, as every tile walks the inputs in order."""

from typing import NamedTuple

from greenroom.kernels.triton.chips import INTERPRETER, Chip
from greenroom.kernels.triton.codes import LINE_WORDS
from greenroom.kernels.triton.packing import Matrix


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    swapped: bool = False  # Computes `weight @ x.T`, so that the weights fill the tensor cores' long side.
    tma: bool = False
    persistent: bool = False  # One program on each processor takes tile after tile.

    def compiler_options(self, chip: Chip) -> dict[str, int]:
        """On AMD the compiler would give large tiles another instruction, which sums fewer inputs at a time."""
        return {"num_warps": self.warps, "num_stages": self.stages} | (
            {"matrix_instr_nonkdim": 16} if chip.is_amd else {}
        )

    def shared_bytes(self, element_bytes: int) -> int:
        """The loads in flight. A persistent program also turns half a tile of results while the next ones load."""
        loads = self.stages * (self.rows + self.outputs) * self.inputs
        return (loads + self.persistent * self.rows * self.outputs // 2) * element_bytes + 1024


# For up to so many rows, the fastest on an H100 at Llama-3.1-8B's shapes: for narrow weights, and for those with enough
# outputs to keep every processor busy with wider tiles.
_TABLE = {
    16: (Tile(16, 64, 128, 4, 6, swapped=True), Tile(16, 128, 128, 4, 4, swapped=True)),
    32: (Tile(16, 64, 128, 4, 8, swapped=True), Tile(32, 128, 128, 4, 3, swapped=True)),
    64: (Tile(32, 64, 128, 4, 7, swapped=True), Tile(64, 64, 128, 4, 3, tma=True)),
    128: (Tile(64, 64, 128, 4, 7, tma=True), Tile(128, 128, 64, 4, 3, tma=True)),
    256: (Tile(64, 128, 128, 4, 4, tma=True), Tile(128, 256, 64, 8, 4, tma=True, persistent=True)),
    512: (Tile(128, 128, 64, 4, 5, tma=True, persistent=True), Tile(128, 256, 64, 8, 4, tma=True, persistent=True)),
}
_LARGEST = Tile(128, 256, 64, 8, 4, tma=True, persistent=True)

_INTERPRETED = Tile(32, 128, 64, 4, 1)  # It pays for each program and for each product, padding included.


def tile_for_matrix(
    rows: int, outputs: int, weight: Matrix, x_bytes: int, chip: Chip, *, aligned: bool = False
) -> Tile:
    """`outputs` may be those of several such matrices."""
    if weight.coded is None:
        return tile_for(rows, outputs, weight.data.itemsize, chip, aligned=aligned)
    return coded_tile_for(rows, outputs, weight.coded.bits.value, x_bytes, chip)


def coded_tile_for(rows: int, outputs: int, bits: int, x_bytes: int, chip: Chip) -> Tile:
    """These are reasoned, and not measured. A tile takes whole lines of codes.

    All are swapped and have 16 outputs for each of 4 or 8 warps, so weights go from registers to the tensor cores, by
    one kind of instruction. Another kind might take a run of inputs in another order.
    """
    line_inputs = 32 * LINE_WORDS // bits
    if chip == INTERPRETER:
        return _INTERPRETED._replace(inputs=128)
    if x_bytes == 4:
        return Tile(16, 32, line_inputs, 4, 2)
    # Each tile of rows expands the weights again, so the tallest that still gives most processors work is best.
    height = min(max(16, 1 << (rows - 1).bit_length()), 128 if chip.has_tma else 64)
    while height > 32 and 4 * -(-rows // height) * -(-outputs // 64) < 3 * chip.processors:
        height //= 2
    programs = -(-rows // height) * -(-outputs // 64)
    if height == 128 and 2 * programs >= 3 * chip.processors:
        tile = Tile(height, 128, line_inputs, 8, 4, swapped=True)
    elif height <= 32 and programs <= chip.processors and not chip.is_amd:
        tile = Tile(height, 64, 256, 4, 6, swapped=True)  # Alone on its processor, it loads far ahead.
    else:
        tile = Tile(height, 64, 128, 4, 2 if chip.is_amd else 4, swapped=True)
    stage_bytes = tile.inputs * (x_bytes * tile.rows + (bits + 1) * tile.outputs // 8)
    return tile._replace(stages=min(tile.stages, chip.shared_bytes // stage_bytes))


def tile_for(rows: int, outputs: int, element_bytes: int, chip: Chip, *, aligned: bool) -> Tile:
    """`aligned` says that the operands' rows all start at multiples of 16 bytes, as TMA requires."""
    if chip == INTERPRETER:
        return _INTERPRETED
    tile = _from_table(rows, outputs, chip)
    if not (chip.has_tma and aligned and element_bytes == 2):
        tile = tile._replace(tma=False, persistent=False)
    if element_bytes == 4:  # Tensor cores would round float32, and the other units keep a tile's operands in registers.
        tile = Tile(min(tile.rows, 64), 64, 32, 4, 3)
    return fitted(tile, element_bytes, chip)


def fitted(tile: Tile, element_bytes: int, chip: Chip) -> Tile:
    """The tile with fewer loads in flight, or shorter ones, if the chip's shared memory needs that."""
    tile = tile._replace(stages=min(tile.stages, 2)) if chip.is_amd else tile
    while tile.shared_bytes(element_bytes) > chip.shared_bytes:
        shorten = tile.stages <= 3 and tile.inputs > 16
        tile = tile._replace(inputs=tile.inputs // 2) if shorten else tile._replace(stages=tile.stages - 1)
    return tile


def _from_table(rows: int, outputs: int, chip: Chip) -> Tile:
    narrow, wide = next((tiles for most, tiles in _TABLE.items() if rows <= most), (_LARGEST, _LARGEST))
    if outputs >= 128 * chip.processors:
        return wide
    # A few programs more than there are processors would take a second round of their own.
    programs = -(-rows // narrow.rows) * -(-outputs // narrow.outputs)
    if rows <= 256 and chip.processors < programs <= 2 * chip.processors:
        return narrow._replace(rows=2 * narrow.rows, stages=5, inputs=64 if rows > 64 else 128)
    # Too few programs would leave the memory idle. Narrower tiles take longer strides, to keep as many bytes in flight.
    while rows <= 32 and 5 * programs < 2 * chip.processors and narrow.outputs > 16:
        narrow, programs = narrow._replace(outputs=narrow.outputs // 2, inputs=256), 2 * programs
    return narrow
