from functools import partial

import pytest
import torch

from greenroom.kernels.cpu import _native
from greenroom.kernels.operations.experts import MAX_EXPERTS, Routing
from greenroom.kernels.step import Chunk
from tests.kernels.experts import STYLES, Layer, Style
from tests.kernels.programs import computed, packed, program, same_bits

every_style = pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
every_format = pytest.mark.parametrize("format", ["bfloat16", "float32", "lossless", "int8", "int4"])


def chosen(path, layer, x):
    ops = program(path, len(x))
    choices = layer.route(ops, x)
    ops.run([Chunk([0] * len(x), 0, [], None)])
    return choices.experts.long(), choices.weights


@pytest.mark.parametrize("style", [*STYLES.values(), Style(Routing(10), MAX_EXPERTS)], ids=[*STYLES, "largest"])
def test_routing_matches_the_reference(path, style):
    layer, x = Layer(style, packed), torch.randn(60, 37)
    torch.testing.assert_close(chosen(path, layer, x), layer.expected_choices(x))


@every_style
def test_a_mixture_matches_the_reference(path, style):
    layer, x, residual = Layer(style, packed), torch.randn(13, 37), torch.randn(13, 37)
    expected = layer.expected(x)
    torch.testing.assert_close(computed(path, 13, lambda ops: layer(ops, x)), expected)
    torch.testing.assert_close(computed(path, 13, lambda ops: layer(ops, x, residual.clone())), expected + residual)


@every_format
def test_an_expert_has_the_bits_of_plain_matmuls_in_every_format(path, format):
    layer, x = Layer(Style(Routing(1), 4), partial(packed, format=format), width=70, inner=67), torch.randn(12, 70)

    def plain(ops, expert):
        gate, up = ops.matmul(x, layer.pack(layer.gate_and_up[expert])).chunk(2, 1)
        return ops.matmul(ops.activate(gate, "silu", up), layer.pack(layer.down[expert]))

    each = torch.stack([computed(path, 12, partial(plain, expert=expert)) for expert in range(4)])
    experts = chosen(path, layer, x)[0].flatten()
    assert len(experts.unique()) > 2
    assert same_bits(computed(path, 12, lambda ops: layer(ops, x)), each[experts, range(12)])


@every_format
def test_a_row_has_the_same_bits_in_a_batch_of_any_size_on_any_threads(path, format):
    layer, x = Layer(STYLES["gpt-oss"], partial(packed, format=format)), torch.randn(900, 37)
    assert chosen(path, layer, x)[0].flatten().bincount().max() > _native.WAVE_VISITS
    whole = computed(path, len(x), lambda ops: layer(ops, x, x.clone()), threads=1)
    for rows in [1, 2, 3, 7, 20, 128, 129, 400]:
        some = x[rows:]
        part = computed(path, rows, lambda ops, some=some: layer(ops, some, some.clone()), threads=1 + rows % 3)
        assert same_bits(part, whole[rows:][:rows])


def test_waves_and_steps_leave_nothing_behind(path):
    layer, x, ops = Layer(STYLES["jamba"], packed), torch.randn(300, 37), program(path, 300)
    out = layer(ops, x)
    for rows in (300, 5, 300):
        ops.run([Chunk([0] * rows, 0, [], None)])
    torch.testing.assert_close(out[::10], layer.expected(x[::10]))


def test_ties_go_to_the_lower_expert_and_group(path):
    layer = Layer(Style(Routing(3, groups=4, top_groups=2), 8), packed, width=8)
    layer.router = torch.eye(8)
    logits = torch.tensor([[0.0] * 8, [0, 1, 0, 0, 1, 0, 1, 1], [-0.0, 0, 0, 0, 0, 0, 0, 2]])
    assert chosen(path, layer, logits)[0].tolist() == [[0, 1, 2], [0, 1, 4], [0, 1, 7]]


def test_a_saturated_sigmoid_still_chooses_the_largest_logit(path):
    layer = Layer(STYLES["llama4"], packed, width=3)
    layer.router = torch.eye(3)
    assert chosen(path, layer, torch.tensor([[30.0, 200, 40], [-300, -400, -200]]))[0].tolist() == [[1], [2]]


@every_style
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_chooses_real_experts_and_spoils_no_other(path, style, poison):
    layer, x = Layer(style, packed), torch.randn(9, 37)
    clean = computed(path, 9, lambda ops: layer(ops, x))
    x[4, 36] = poison
    spoiled, experts = computed(path, 9, lambda ops: layer(ops, x)), chosen(path, layer, x)[0][4].tolist()
    assert experts == sorted(set(experts) & set(range(style.experts)))
    assert not spoiled[4].isfinite().any()
    assert same_bits(spoiled[[0, 1, 2, 3, 5, 6, 7, 8]], clean[[0, 1, 2, 3, 5, 6, 7, 8]])


def test_experts_that_no_row_chose_play_no_part(path):
    layer, x = Layer(STYLES["jamba"], packed), torch.randn(2, 37)
    clean = computed(path, 2, lambda ops: layer(ops, x))
    idle = sorted(set(range(11)) - set(chosen(path, layer, x)[0].flatten().tolist()))
    layer.gate_and_up[idle] = layer.down[idle] = torch.nan
    assert same_bits(computed(path, 2, lambda ops: layer(ops, x)), clean)


@pytest.mark.parametrize(
    ("style", "complaint"),
    [
        (Style(Routing(5), 4), "can't choose 5 of 4 experts"),
        (Style(Routing(3, groups=4), 8), "can't choose 3 of 2 experts"),
        (Style(Routing(1, groups=2, top_groups=3), 8), "can't choose 3 of 2 groups"),
        (Style(Routing(1, groups=3), 8), "don't form 3 equal groups"),
        (Style(Routing(1, groups=8, group_best=2), 8), "groups of 2 or more"),
        (Style(Routing(1), MAX_EXPERTS + 1), "from 1 to 1024 experts"),
        (Style(Routing(1), 2, biased=True, weighs_input=True), "can't have a bias"),
    ],
)
def test_the_launchers_refuse_what_does_not_fit(style, complaint):
    with pytest.raises(ValueError, match=complaint):
        Layer(style, packed)(program("portable", 4), torch.zeros(4, 37))
