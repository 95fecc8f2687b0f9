import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.operations.latent import rows_per_head
from greenroom.kernels.reference.adapters import adapt
from greenroom.kernels.step import NO_ADAPTER, Chunk
from greenroom.kernels.triton import sampler
from greenroom.messages.sampling import Sampling
from tests.kernels.experts import STYLES, Layer
from tests.kernels.test_adapters import random_patch
from tests.kernels.triton.programs import HALF, assert_close, computed, packed, placed, program, run, same_bits
from tests.kernels.triton.test_codes import CODINGS, random_matrix


def place(ops, adapters):
    for slot, patches in dict(adapters).items():
        ops.adapters.place(slot, ops.adapters.pack(patches, str(ops.recorder.dtype).removeprefix("torch.")))


def decodes(slots):
    return [Chunk([0], 0, [], None, adapter=slot) for slot in slots]


def adapted(adapters, slots, record, dtype=torch.float32):
    """The result of `record(ops)` in a step with a row for each of `slots`."""
    ops = program(len(slots), dtype, adapters=len(adapters))
    out = record(ops)
    place(ops, enumerate(adapters))
    run(ops, decodes(slots))
    return out[: len(slots)].to("cpu", copy=True)


@pytest.mark.parametrize("name", ["plain", "gptq"])
def test_a_mixed_batch_matches_the_reference_with_the_same_bits_in_any_batch_and_slot(name):
    dtype, inputs, outputs = (HALF, 1075, 139) if name == "plain" else (torch.float32, 48, 139)
    weight = (torch.randn(outputs, inputs) / 30).to(dtype)
    matrix, weight = (packed(weight), weight) if name == "plain" else random_matrix(CODINGS[name], outputs, inputs)
    shapes = [[(0, outputs, 16)], [(0, 21, 1), (21, 1, 7), (70, 69, 19)], []]
    adapters = [[random_patch(matrix, *shape) for shape in patches] for patches in shapes]
    slots, x = [1, NO_ADAPTER, 2, *[0] * 17, 1], torch.randn(21, inputs).to(dtype)
    x[5] = torch.nan
    whole = adapted(adapters, slots, lambda ops: ops.matmul(placed(x), matrix), dtype)
    expected = adapt(x.float(), reference.matmul(x, weight), [[*adapters, []][slot] for slot in slots])
    others = torch.arange(21) != 5
    assert_close(whole[others], expected[others], roundings=3)
    moved = adapted(adapters[::-1], [2, 1], lambda ops: ops.matmul(placed(x[19:]), matrix), dtype)
    assert same_bits(moved, whole[19:])
    assert same_bits(computed(2, lambda ops: ops.matmul(placed(x[1:]), matrix), dtype), whole[1:3])


def test_a_rank_beyond_the_scratch_has_the_same_bits_in_a_prefills_taller_blocks():
    matrix, x = packed(torch.zeros(5, 9)), torch.randn(257, 9)
    patches = [random_patch(matrix, 0, 5, 530)]
    ops = program(257, adapters=1)
    out = ops.matmul(placed(x), matrix)
    place(ops, {0: patches})
    run(ops, [Chunk([0] * 254, 0, [], None), Chunk([0] * 3, 0, [], None, adapter=0)])
    assert_close(out, adapt(x, torch.zeros(257, 5), [[]] * 254 + [patches] * 3))
    assert same_bits(adapted([patches], [0], lambda ops: ops.matmul(placed(x[256:]), matrix)), out[256:])


def test_each_head_has_its_own_patches():
    matrix, x = packed(torch.zeros(3 * rows_per_head(20), 24)), torch.randn(2, 3, 24)
    patches = {head: random_patch(matrix, head * rows_per_head(20), 20, 3 + 7 * head) for head in (0, 2)}
    rows, expected = placed(x.flatten(1)), torch.zeros(2, 3, 20)
    out = adapted([list(patches.values())], [NO_ADAPTER, 0], lambda ops: ops.latent.project_heads(rows, matrix, 20))
    for head, patch in patches.items():
        expected[1, head] = patch.scale * patch.up @ patch.down @ x[1, head]
    assert_close(out, expected.flatten(1))


@pytest.mark.parametrize("style", ["gpt-oss", "llama4"])
def test_experts_and_their_router_match_their_merged_weights(style):
    layer, x = Layer(STYLES[style], packed, place=placed), torch.randn(3, 37)
    mlps, router, expected = layer.mlps(), packed(layer.router), layer.expected(x)
    stacks = zip((mlps.gate_and_up, mlps.down), (layer.gate_and_up, layer.down), strict=True)
    pairs = [(stack.matrix(expert), weight) for stack, weights in stacks for expert, weight in enumerate(weights)]
    adapters = []
    for row, targets in enumerate([pairs, [(router, layer.router), *pairs[1::2]]], 1):
        adapters.append([random_patch(matrix, 0, len(weight), 2 + row) for matrix, weight in targets])
        gains = [patch.scale * patch.up @ patch.down for patch in adapters[-1]]
        for sign in (1, -1):
            for (_, weight), gain in zip(targets, gains, strict=True):
                weight += sign * gain
            if sign == 1:
                expected[row] = layer.expected(x)[row]

    def record(ops, rows=x):
        choices = ops.experts.route(placed(rows), router, layer.style.routing, bias=layer.place(layer.bias))
        return ops.experts.mix(placed(rows), choices, mlps)

    whole = adapted(adapters, [NO_ADAPTER, 0, 1], record)
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-4)
    assert same_bits(computed(1, record), whole[:1])
    assert same_bits(adapted(adapters[1:], [0], lambda ops: record(ops, x[2:])), whole[2:])


def test_the_head_is_patched_before_its_softcap_in_every_slice_of_samples(monkeypatch):
    monkeypatch.setattr(sampler, "SLICE_ROWS", 2)
    weight, x = torch.randn(30, 8), torch.randn(6, 8)
    head, greedy = packed(weight), Sampling(temperature=0, top_logprobs=0)
    patches = [random_patch(head, 0, 30, 4)]

    def logprobs(slots):
        ops = program(6, adapters=max(slots) + 1)
        ops.sample(ops.keep_sampled(placed(x)), head, softcap=3.0)
        place(ops, {0: patches} if 0 in slots else {})
        picks = run(ops, [Chunk([0, 0], 0, [], greedy, adapter=slot) for slot in slots])
        return [pick.logprobs.chosen for pick in picks]

    logits = adapt(x[1::2], x[1::2] @ weight.T, [patches, [], patches])
    mixed = logprobs([0, NO_ADAPTER, 0])
    assert mixed == pytest.approx((3 * (logits / 3).tanh()).log_softmax(1).amax(1).tolist(), abs=1e-5)
    assert mixed[1] == logprobs([NO_ADAPTER] * 2)[1]


def test_adapters_keep_their_bits_as_they_move_within_the_pool_and_out_of_it():
    matrix, x = packed(torch.zeros(16, 16)), placed(torch.randn(1, 16).repeat(3, 1))
    ops = program(3, adapters=3)
    out, pool = ops.matmul(x, matrix), ops.adapters.pool
    by_rank, slots, results = {rank: [random_patch(matrix, 0, 16, rank)] for rank in (16, 32, 48, 64)}, {}, {}
    # The pool holds five slices and their directories. 48 needs two gaps joined, and 64 has to wait for room.
    for changes, pooled in [({0: 16, 1: 32, 2: 16}, 3), ({0: None, 2: 48}, 2), ({0: 64}, 2), ({1: 16, 2: None}, 2)]:
        for slot, rank in changes.items():
            place(ops, {slot: by_rank[rank]}) if rank else ops.adapters.place(slot, None)
        slots = {slot: rank for slot, rank in (slots | changes).items() if rank}
        run(ops, decodes(slots))
        offsets = ops.adapters.blocks(ops.recorder.rows_of(x))[: 17 * len(slots) : 17] - pool.data_ptr()
        assert ((offsets >= 0) & (offsets < len(pool))).sum() == pooled
        for rank, row in zip(slots.values(), out.cpu(), strict=False):
            assert_close(row, adapt(x[:1].cpu(), torch.zeros(1, 16), [by_rank[rank]])[0])
            assert same_bits(results.setdefault(rank, row.clone()), row)


def test_bad_patches_and_slots_are_refused():
    ops, matrix = program(1, adapters=2), packed(torch.zeros(2 * rows_per_head(8), 9))
    ops.latent.project_heads(placed(torch.zeros(1, 18)), matrix, 8)
    with pytest.raises(ValueError, match="within one head"):
        place(ops, {0: [random_patch(matrix, 60, 8, 1)]})
    with pytest.raises(ValueError, match="its program's precision"):
        ops.adapters.pack([], "float16")
    with pytest.raises(ValueError, match="slot 2 is outside"):
        ops.adapters.place(2, None)
