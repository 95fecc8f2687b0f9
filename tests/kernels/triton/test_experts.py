import pytest
import torch

from greenroom.kernels.operations.experts import Routing
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton import experts as experts_module
from greenroom.kernels.triton.tiles import Tile
from tests.kernels.experts import STYLES, Layer, Style
from tests.kernels.triton.programs import HALF, assert_close, computed, packed, placed, program, run, same_bits


def layer_of(style, dtype=torch.float32, **sizes):
    layer = Layer(style, lambda weight: packed(weight.to(dtype)), place=placed, **sizes)
    for matrices in layer.router, layer.gate_and_up, layer.down:
        matrices.copy_(matrices.to(dtype))
    return layer


def chosen(layer, x):
    ops = program(len(x))
    choices = layer.route(ops, placed(x))
    run(ops, [Chunk([0] * len(x), 0, [], None)])
    return choices.experts.cpu().long(), choices.weights.cpu()


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_routing_matches_the_reference_and_survives_rows_that_are_not_finite(style):
    layer, x = layer_of(style), torch.randn(32, 37)
    x[:2, 36] = torch.tensor([torch.nan, torch.inf])
    experts, weights = chosen(layer, x)
    torch.testing.assert_close((experts[2:], weights[2:]), layer.expected_choices(x[2:]))
    assert all(row == sorted(set(row) & set(range(style.experts))) for row in experts[:2].tolist())


def test_ties_go_to_the_lower_expert_and_group():
    layer = layer_of(Style(Routing(3, groups=4, top_groups=2), 8), width=8)
    layer.router = torch.eye(8)
    logits = torch.tensor([[0.0] * 8, [0, 1, 0, 0, 1, 0, 1, 1], [-0.0, 0, 0, 0, 0, 0, 0, 2]])
    assert chosen(layer, logits)[0].tolist() == [[0, 1, 2], [0, 1, 4], [0, 1, 7]]


@pytest.mark.parametrize(("name", "dtype"), [("gpt-oss", torch.float32), ("llama4", HALF), ("gemma4", torch.float32)])
def test_a_mixture_matches_the_reference(name, dtype):
    layer, x = layer_of(STYLES[name], dtype), torch.randn(2, 37).to(dtype)
    assert_close(computed(2, lambda ops: layer(ops, placed(x)), dtype), layer.expected(x.float()), roundings=4)


def test_a_swapped_tile_that_fits_the_inputs_evenly(monkeypatch):
    monkeypatch.setattr(experts_module, "tile_for_matrix", lambda *_, **__: Tile(16, 32, 16, 4, 2, swapped=True))
    layer, x = layer_of(Style(Routing(2), 2, biased=True), width=32, inner=16), torch.randn(5, 32)
    assert_close(computed(5, lambda ops: layer(ops, placed(x))), layer.expected(x))


def test_a_row_has_the_same_bits_in_any_batch_beside_nan():
    """The sizes take more than one tile each way, and the last expert is one that no row chooses."""
    layer, x = layer_of(Style(Routing(2), 4, biased=True), width=130, inner=67), torch.randn(70, 130)
    layer.bias[3], layer.gate_and_up[3], x[0] = -100, torch.nan, torch.nan
    whole = computed(70, lambda ops: layer(ops, placed(x), placed(x)))
    assert whole[0].isnan().all()
    assert_close(whole[1:], layer.expected(x[1:]) + x[1:])
    assert same_bits(computed(3, lambda ops: layer(ops, placed(x[67:]), placed(x[67:]))), whole[67:])


def test_a_step_touches_only_its_own_rows_after_a_larger_one():
    layer, x, ops = layer_of(Style(Routing(1), 2)), torch.randn(16, 37), program(16)
    out = layer(ops, placed(x), placed(torch.zeros(16, 37)))
    for rows in (16, 3):
        run(ops, [Chunk([0] * rows, 0, [], None)])
    assert_close(out, layer.expected(x) * (1 + (torch.arange(16) < 3))[:, None])
