"""Weights filled from parts of a checkpoint's tensors."""

import mmap

import pytest
import torch
from safetensors.torch import save_file

from greenroom.models import sources
from greenroom.models.errors import ModelError
from greenroom.models.parts import Part, plus_one, transposed
from greenroom.models.registry import find_device
from greenroom.models.shards import Shards
from greenroom.models.weights import Matrix, Vector, Weights

STACK = torch.randn(3, 37, 21, generator=torch.Generator().manual_seed(0)).bfloat16()
TENSORS = {"stack": STACK, "first": STACK[0].clone(), "second": STACK[1].clone()}
WHOLE = Part("whole", (74, 21), otherwise=(Part("first", (37, 21)), Part("second", (37, 21))))


@pytest.fixture
def fill(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PIECE_BYTES", 200)
    save_file(TENSORS, tmp_path / "model.safetensors")

    def fill(kind, parts, *sizes):
        weights = Weights("float32", None, find_device("cpu"))
        weight = kind(weights, parts, *sizes)
        weights.memory = torch.zeros(weights.size_bytes, dtype=torch.uint8)
        for source in sources.find_sources([weight], Shards(tmp_path)):
            for piece in source.pieces():
                assert source.part.view or piece.size_bytes <= 200
                piece.copy(mmap.mmap(-1, piece.size_bytes))
        return weight

    return fill


@pytest.mark.parametrize(
    ("parts", "rows"),
    [
        ([Part("stack", STACK.shape)], STACK.flatten(0, 1)),
        ([Part("stack", STACK.shape, 2), Part("first", (37, 21))], torch.cat([STACK[2], STACK[0]])),
        ([Part("stack", STACK.shape, 1, transposed)], STACK[1].T),
        ([Part("first", (37, 21), view=lambda x: x[1::2], rows=18)] * 2, STACK[0, 1::2].repeat(2, 1)),
        ([WHOLE, Part("first", (37, 21))], torch.cat([STACK[0], STACK[1], STACK[0]])),
    ],
)
def test_a_matrix_holds_its_parts_in_order(fill, parts, rows):
    matrix = fill(Matrix, parts, rows.shape[1])
    expected = matrix.packed._replace(data=torch.zeros_like(matrix.raw))
    find_device("cpu").pack_rows(rows.contiguous(), expected, 0)
    assert matrix.rows == len(rows)
    assert torch.equal(matrix.raw, expected.data)


def test_a_vector_is_flattened_and_changed_in_float32(fill):
    vector = fill(Vector, [Part("stack", STACK.shape, 2), Part("first", (37, 21), view=plus_one)])
    assert torch.equal(vector.data, torch.cat([STACK[2].float(), STACK[0].float() + 1]).flatten())


@pytest.mark.parametrize(("others", "missing"), [(("third", "fourth"), "whole"), (("first", "fourth"), "fourth")])
def test_a_missing_tensor_is_named_in_the_checkpoints_own_spelling(fill, others, missing):
    part = Part("whole", (74, 21), otherwise=tuple(Part(name, (37, 21)) for name in others))
    with pytest.raises(ModelError, match=f"lacks the tensor {missing}"):
        fill(Matrix, [part], 21)
