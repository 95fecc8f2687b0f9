"""A tower's layers through `Studio`, on both devices. They have given rows and whole spans, and never sample."""

import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.devices import open_device
from greenroom.kernels.operations import PackedMatrix
from greenroom.messages.media import Span
from greenroom.models.cache import Cache
from greenroom.models.towers.studio import Input, Studio
from tests.kernels.programs import same_bits

PIXELS, INNER, DIM = 588, 4304, 72  # SigLIP's.


class Tower:
    def __init__(self, device, rows, *, attends):
        self.device, scratch = open_device(device), Cache(torch.float32)
        self.kv = attends and scratch.keys_and_values(0, 1, DIM)
        self.studio = Studio(self.device, "float32", scratch, rows=rows, threads=2, progress=memoryview(bytearray(8)))

    def packed(self, weight):
        size_bytes = self.device.packed_bytes(*weight.shape, "float32")
        matrix = PackedMatrix(self.device.store.allocate(size_bytes).tensor[:size_bytes], *weight.shape, "float32")
        self.device.pack_rows(weight, matrix, 0)
        return matrix


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pieces_match_the_reference_with_the_bits_that_each_has_alone(device):
    tower = Tower(device, 64, attends=True)
    patches, table = torch.randn(3 * DIM, PIXELS) / 24, torch.randn(40, 3 * DIM)
    pixels = [torch.randn(rows, PIXELS) for rows in (40, 1, 17, 33)]
    angles = [reference.rope_angles(torch.rand(DIM // 2), torch.arange(len(piece))) for piece in pixels]

    def attend(ops, qkv, angles):
        queries, keys, values = ops.multiply(qkv, 1.0).chunk(3, 1)
        ops.rope_and_store(queries, keys, values, angles, tower.kv.pages)
        return ops.attend(queries, tower.kv.pages, 0.1)

    embed = tower.studio.record(
        lambda ops, x: ops.matmul(x, tower.packed(patches), add_to=ops.embed_positions(tower.packed(table))),
        Input(PIXELS),
    )
    mix = tower.studio.record(attend, Input(3 * DIM), Input(DIM, exact=True))
    tower.studio.prepare()
    for piece, turns, out in zip(pixels, angles, mix(embed(pixels), angles), strict=True):
        queries, keys, values = (reference.matmul(piece, patches) + table[: len(piece)]).chunk(3, 1)
        queries, keys = reference.rope(queries, turns), reference.rope(keys, turns)
        expected = reference.attend(queries, keys, values, DIM, 0.1, spans=[Span(0, len(piece), whole=True)])
        torch.testing.assert_close(out.cpu(), expected, atol=2e-5, rtol=0)
        assert same_bits(mix(embed([piece]), [turns])[0], out)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_tower_needs_no_cache_and_a_spoiled_piece_leaves_no_trace(device):
    tower, down = Tower(device, 32, attends=False), torch.randn(8, INNER) / 64
    run = tower.studio.record(lambda ops, x: ops.matmul(ops.activate(x, "gelu"), tower.packed(down)), Input(INNER))
    piece = torch.randn(3, INNER)
    assert run([torch.full((5, INNER), torch.nan)])[0].isnan().all()
    expected = reference.matmul(reference.activate(piece, "gelu"), down)
    torch.testing.assert_close(run([piece])[0].cpu(), expected, atol=1e-5, rtol=0)
