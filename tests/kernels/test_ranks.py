"""What ranks do together has the bits of one device: on the CPU's kernels, and on Triton's in its interpreter."""

import threading
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import pytest
import torch
from torch.overrides import TorchFunctionMode

from greenroom.kernels.circle import Circle
from greenroom.kernels.cpu.device import CpuProgram
from greenroom.kernels.cpu.paths import runnable_paths
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations.experts import ExpertMlps, Projections
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import ALL_RULED_OUT, NOT_FINITE, PICKED, Chunk, Draft
from greenroom.kernels.triton import recorder
from greenroom.kernels.triton.chips import INTERPRETED
from greenroom.kernels.triton.program import Program
from greenroom.kernels.triton.recorder import Call, Launch
from greenroom.messages.layout import Layout, Rank
from greenroom.messages.sampling import Sampling, pack_biases
from tests.kernels import programs as cpu
from tests.kernels.experts import STYLES, Layer
from tests.kernels.test_adapters import random_patch
from tests.kernels.triton import programs as triton
from tests.kernels.triton.programs import same_bits
from tests.kernels.triton.test_codes import CODINGS, random_matrix
from tests.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's. Threads undo each other's filters.

VOCAB, WIDTH, INNER = 43, 37, 21
GREEDY = Sampling(temperature=0, top_logprobs=3)


class Kit(NamedTuple):
    """A device's kernels."""

    make: Callable
    packed: Callable
    rows: int  # As many as a test can afford.
    precision: str = "float32"

    def program(self, peers=None):
        return self.make(StepLimits(self.rows, 4096, seats=2, adapters=1), memoryview(bytearray(8)), peers)


def cpu_kit(path, format="float32"):
    def make(limits, progress, peers):
        return CpuProgram(path, limits, 1, progress, "float32", peers)

    return Kit(make, lambda weight: cpu.packed(weight, format), 400)


class Capturable(TorchFunctionMode):
    """Refuses what a CUDA graph couldn't capture: a read by the host, or a size that depends on the device's data."""

    _READS = frozenset(["item", "tolist", "__bool__", "__int__", "__index__", "nonzero", "bincount", "tensor", "numpy"])

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self._READS
        assert function.__name__ not in ("__getitem__", "__setitem__") or getattr(args[1], "dtype", 0) != torch.bool
        return function(*args, **kwargs or {})

    @classmethod
    def run(cls, work):
        with cls():
            work()


@pytest.fixture
def interpreter(monkeypatch):
    if not INTERPRETED:
        pytest.skip("each rank would need a GPU of its own")
    lock, run = threading.Lock(), Launch.run

    def run_alone(launch):
        with lock:  # The interpreter keeps its place in globals.
            run(launch)

    def make(limits, progress, peers):
        return Program(limits, triton.DEVICE, triton.HALF, progress, peers=peers)

    monkeypatch.setattr(Launch, "run", run_alone)
    monkeypatch.setattr(recorder, "Call", lambda work: Call(partial(Capturable.run, work)))
    return Kit(make, lambda weight: triton.packed(weight.to(triton.HALF)), 8, "float16")


@pytest.fixture(params=["cpu", "triton"])
def kit(request):
    return cpu_kit(runnable_paths()[0]) if request.param == "cpu" else request.getfixturevalue("interpreter")


def shares(size, count):
    return [len(part) for part in torch.arange(size).tensor_split(count)]


def own_run(widths, index):
    return slice(*list(pairwise(accumulate(widths, initial=0)))[index])


def prompt(rows, sampling=None, **fields):
    return Chunk(torch.randint(VOCAB, (rows,)).tolist(), 0, [], sampling, **fields)


def outputs(ops, out, steps, count=lambda chunk: len(chunk.tokens)):
    """The rows of `out` after each step. A NaN's sign means nothing, so it is dropped."""
    rows = []
    for chunks in steps:
        ops.launch(chunks)()
        rows.append(out[: sum(map(count, chunks))].clone())
    return torch.cat(rows).nan_to_num(torch.nan, torch.inf, -torch.inf)


@pytest.mark.parametrize("widths", [[16, 16], [1, 30, 7]], ids=str)
def test_slices_embed_multiply_and_gather(kit, widths):
    table, first, second = torch.randn(VOCAB, WIDTH), torch.randn(sum(widths), WIDTH), torch.randn(sum(widths), WIDTH)
    steps = [[prompt(kit.rows - 2), prompt(2)], [], [Chunk([VOCAB - 1], 0, [], None)], [prompt(3)]]

    def work(peers):
        ops, slices = kit.program(peers), peers.slices
        cut, entries = widths if slices.size > 1 else [sum(widths)], shares(VOCAB, slices.size)
        own = own_run(cut, slices.index)
        x = ops.ranks.embed(kit.packed(table[own_run(entries, slices.index)]), entries, 1.5)
        out = ops.ranks.gather(ops.matmul(x, kit.packed(first[own])), cut)
        ops.ranks.gather(ops.matmul(x, kit.packed(second[own]), add_to=ops.ranks.own(out, cut)), cut, into=out)
        return outputs(ops, out, steps)

    expected = work(Peers())
    tokens = [token for chunks in steps for chunk in chunks for token in chunk.tokens]
    torch.testing.assert_close(expected.float(), 1.5 * table[tokens] @ (first + second).T, atol=0.1, rtol=0)
    assert all(same_bits(rows, expected) for rows in on_ranks(Layout(len(widths)), work))


class Speaker:
    """An embedding, and a head that adapter 0 changes. Token 0 has logits that are not finite."""

    def __init__(self):
        self.table, self.head, self.bias = torch.randn(VOCAB, WIDTH), torch.randn(VOCAB, WIDTH) / 4, torch.randn(VOCAB)
        self.table[0] = torch.nan
        self.patch = random_patch(cpu.packed(self.head), 0, VOCAB, 3)

    def program(self, kit, peers):
        ops, entries = kit.program(peers), shares(VOCAB, peers.slices.size)
        own = own_run(entries, peers.slices.index)
        x, head = ops.ranks.embed(kit.packed(self.table[own]), entries), kit.packed(self.head[own])
        ops.ranks.sample(ops.keep_sampled(x), head, entries, self.bias[own].clone(), 9.0)
        patch = self.patch._replace(matrix=head, up=self.patch.up[own])
        ops.adapters.place(0, ops.adapters.pack([patch], kit.precision))
        return ops


def test_every_slice_of_the_vocabulary_picks_as_one_sampler_does(kit):
    def chunk(sampling=GREEDY, tokens=(7,), **fields):
        return Chunk(tokens, 5, [], sampling, **fields)

    speaker, last = Speaker(), VOCAB - 1
    penalties = Sampling(seed=3, repetition_penalty=2, frequency_penalty=1, presence_penalty=1, top_logprobs=0)
    scored = torch.randint(1, VOCAB, (kit.rows // 2 + 1,)).tolist()
    steps = [
        [chunk(), chunk(adapter=0), chunk(tokens=[0]), chunk(allowed=b"")],
        [
            chunk(Sampling(seed=1, top_k=5, top_logprobs=20)),
            chunk(Sampling(seed=2, choice=1, temperature=2, top_p=0.9, min_p=0.01)),
            chunk(penalties, counts=dict.fromkeys(range(0, VOCAB, 2), 2), banned=[1, last]),
            chunk(Sampling(logit_bias=pack_biases({last: 50.0}))),
            chunk(allowed=(1 << 2 | 1 << last).to_bytes(6, "little")),
            chunk(rivals=20),
        ],
        [chunk(None, [1, 2])],
        [chunk(tokens=scored[:-1], targets=scored[1:], target_top=2), chunk(tokens=[3, 4])],
    ]
    one = speaker.program(kit, Peers())
    expected = [one.launch(chunks)() for chunks in steps]
    right = expected[0][0].token
    steps.append([chunk(tokens=[7, right, 0], drafts=[Draft(banned=[last]), Draft()])])
    expected.append(one.launch(steps[-1])())
    plain, adapted, spoiled, barred = expected[0]
    assert (spoiled.token, barred.token, expected[1][3].token) == (NOT_FINITE, ALL_RULED_OUT, last)
    assert plain != adapted
    assert expected[-1][0].further

    def work(peers):
        ops = speaker.program(kit, peers)
        return [ops.launch(chunks)() for chunks in steps]

    assert on_ranks(Layout(2), work) == [expected] * 2


def test_a_pick_reaches_the_slice_that_embeds_it_before_the_host_has_seen_it(interpreter):
    def forcing(token):
        return Sampling(logit_bias=pack_biases({token: 50.0}))

    speaker = Speaker()
    steps = [
        [Chunk([5], 0, [], forcing(token), seat=seat) for seat, token in enumerate([VOCAB - 1, 1])],
        [Chunk([PICKED], 1, [], GREEDY, seat=seat, continues=True) for seat in range(2)],
    ]

    def work(peers):
        ops = speaker.program(interpreter, peers)
        return [ops.launch(chunks) for chunks in steps][-1]()

    known = [Chunk([token], 1, [], GREEDY) for token in (VOCAB - 1, 1)]
    assert on_ranks(Layout(2), work) == [speaker.program(interpreter, Peers()).launch(known)()] * 2


def test_a_stage_runs_ahead_of_the_next_and_only_the_last_picks(kit):
    table, middle, head = torch.randn(VOCAB, WIDTH), torch.randn(WIDTH, WIDTH) / 6, torch.randn(VOCAB, WIDTH) / 6
    steps = [[prompt(kit.rows - 1, GREEDY), prompt(1, GREEDY)], [prompt(2)], [], [prompt(1, GREEDY)]]
    finished = [threading.Event() for _ in range(3)]

    def work(peers):
        ops, stage, last = kit.program(peers), peers.stages.index, peers.stages.size - 1
        x = ops.ranks.receive(WIDTH) if stage else ops.embed(kit.packed(table))
        if stage == last // 2:
            x = ops.matmul(x, kit.packed(middle))
        ops.ranks.send(x) if stage < last else ops.sample(ops.keep_sampled(x), kit.packed(head))
        assert not stage or finished[stage - 1].wait(100)
        picks = [wait() for wait in [ops.launch(chunks) for chunks in steps]]
        finished[stage].set()
        return picks

    nothing = [[None] * len(chunks) for chunks in steps]
    assert on_ranks(Layout(pipeline=3), work) == [nothing, nothing, work(Peers())]


class Mixture:
    """A layer of experts, of which a rank takes its share. Adapter 0 changes them unless there are several replicas."""

    def __init__(self, kit, style, *, adds=True, sampled=False):
        self.kit, self.adds, self.sampled = kit, adds, sampled
        self.layer, self.table = Layer(STYLES[style], kit.packed, WIDTH, INNER), torch.randn(VOCAB, WIDTH)
        self.table[0] = torch.nan
        self.patches = [random_patch(stack.matrix(0), 0, stack.outputs, 2) for stack in self.layer.mlps()[:2]]

    def outputs(self, peers, steps):
        count = (lambda chunk: chunk.sampled_rows) if self.sampled else lambda chunk: len(chunk.tokens)
        return outputs(*self.program(peers), steps, count)

    def program(self, peers):
        ops, layer, rank, layout = self.kit.program(peers), self.layer, peers.rank, peers.rank.layout
        x = ops.embed(self.kit.packed(self.table))
        x = ops.keep_sampled(x) if self.sampled else x
        choices, add_to = layer.route(ops, x), ops.add(x, x) if self.adds else None
        if layout.whole_experts:
            counts = shares(layer.style.experts, layout.replicas * layout.tensor)
            mlps, patches = self._share(own_run(counts, rank.replica * layout.tensor + rank.slice))
            out = ops.ranks.mix_dealt(x, choices, mlps, counts, add_to=add_to)
        else:
            cuts = shares(INNER, layout.tensor), shares(WIDTH, layout.tensor)
            mlps, patches = self._share(slice(None), *(own_run(cut, rank.slice) for cut in cuts))
            out = ops.ranks.mix_sliced(x, choices, mlps, *cuts, add_to=add_to)
        ops.adapters.place(0, ops.adapters.pack(patches, self.kit.precision))
        return ops, out

    def _share(self, experts, inner=slice(None), outputs=slice(None)):
        layer, stacks, patches = self.layer, [], []
        rows = torch.arange(2 * INNER).view(2, -1)[:, inner].flatten(), torch.arange(WIDTH)[outputs]
        wholes = zip((layer.gate_and_up, layer.down), layer.biases or (None, None), self.patches, rows, strict=True)
        for weights, bias, patch, own in wholes:
            packed = [self.kit.packed(weight[own]) for weight in weights[experts]]
            data = torch.stack([matrix.data for matrix in packed])
            stacks.append(Projections(data, *packed[0][1:], None if bias is None else bias[experts][:, own].flatten()))
            patches += [patch._replace(matrix=stacks[-1].matrix(n), up=patch.up[own]) for n in range(len(data))]
        return ExpertMlps(*stacks, layer.style.activation, layer.style.weighs_input), patches


def assert_slices_mix_as_one(mixture, layout):
    rows = mixture.kit.rows
    steps = [[prompt(rows // 2, GREEDY), prompt(rows // 2 - 1, GREEDY, adapter=0)], [], [prompt(1)]]
    expected = mixture.outputs(Peers(), steps)
    assert expected.isfinite().all(1).float().mean() >= 0.5
    assert all(same_bits(rows, expected) for rows in on_ranks(layout, lambda peers: mixture.outputs(peers, steps)))


every_cut = pytest.mark.parametrize("whole", [False, True], ids=["sliced", "dealt"])


@every_cut
@pytest.mark.parametrize("style", STYLES)
def test_slices_mix_as_one_device(style, whole):
    mixture = Mixture(cpu_kit(runnable_paths()[0]), style, adds=style != "jamba", sampled=style == "gemma4")
    assert_slices_mix_as_one(mixture, Layout(3, whole_experts=whole))


@every_cut
@pytest.mark.parametrize("format", ["bfloat16", "int4"])
def test_slices_mix_as_one_device_on_every_path(path, format, whole):
    assert_slices_mix_as_one(Mixture(cpu_kit(path, format), "gpt-oss"), Layout(2, whole_experts=whole))


@pytest.mark.parametrize(("style", "whole"), [("llama4", False), ("mixtral", True)])
def test_slices_mix_as_one_gpu(interpreter, style, whole):
    assert_slices_mix_as_one(Mixture(interpreter, style), Layout(2, whole_experts=whole))


def assert_replicas_mix_as_if_alone(mixture, layout, lengths):
    """`lengths` has each replica's tokens in each pass. A chunk of two has no sampled row."""
    steps = [[[prompt(rows, None if rows == 2 else GREEDY)] if rows else [] for rows in own] for own in lengths]
    expected = [mixture.outputs(Peers(), own) for own in steps]
    assert torch.cat(expected).isfinite().all(1).float().mean() >= 0.5
    found = on_ranks(layout, lambda peers: mixture.outputs(peers, steps[peers.rank.replica]))
    assert all(same_bits(rows, expected[rank.replica]) for rank, rows in zip(layout.all_ranks, found, strict=True))


@pytest.mark.parametrize("sampled", [False, True], ids=["tokens", "samples"])
@pytest.mark.parametrize(("tensor", "replicas"), [(1, 3), (2, 2)])
def test_a_replica_has_the_bits_of_one_device_whatever_the_others_have(tensor, replicas, sampled):
    mixture = Mixture(cpu_kit(runnable_paths()[0]), "deepseek-v3", sampled=sampled)
    lengths = [[400, 0, 1, 0, 2, 400], [3, 0, 0, 70, 2, 400], [0, 0, 9, 1, 0, 400]][:replicas]
    assert_replicas_mix_as_if_alone(mixture, Layout(tensor, 1, replicas, True), lengths)


def test_a_replica_has_the_bits_of_one_gpu_whatever_the_others_have(interpreter):
    """Each expert takes its inputs in an order of its own."""
    coded = {}

    def packed(weight):
        if len(weight) == VOCAB:
            return interpreter.packed(weight)
        if (key := weight.numpy().tobytes()) not in coded:
            coded[key] = random_matrix(CODINGS["gptq"], *weight.shape)[0]
        return coded[key]

    mixture = Mixture(interpreter._replace(packed=packed), "mixtral")
    assert_replicas_mix_as_if_alone(mixture, Layout(2, 1, 2, True), [[5, 0], [1, 1]])


def test_gpus_capture_the_same_exchanges_and_make_each_once_before(interpreter, monkeypatch):
    """NCCL connects outside a capture, and needs all of a circle to be capturing if one is."""
    mixture, calls, graphs = Mixture(interpreter, "mixtral"), [], []

    @contextmanager
    def capture(graph, capture_error_mode):
        before = calls.copy()
        yield
        graphs.append(calls[len(before) :])
        assert graphs[-1] == before
        calls.clear()

    def note(name, circle, x, out=None):
        calls.append((name, x.nbytes))
        if name == "gather":
            out.view(circle.size, *x.shape).copy_(x)

    for name in ("gather", "merge", "merge_apart"):
        monkeypatch.setattr(Circle, name, lambda *arguments, name=name: note(name, *arguments))
    monkeypatch.setattr(Launch, "run", lambda launch: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    for rank in Layout(2, 1, 2, True).all_ranks:
        ops, _ = mixture.program(Peers(rank))
        ops.capture_graphs()
    assert graphs == graphs[: len(ops.recorder.sizes)] * 4
    assert all([name for name, _ in graph] == ["gather", "merge_apart", "merge"] for graph in graphs)


def test_a_pass_with_no_rows_anywhere_computes_nothing_of_the_one_before():
    layer, table = Layer(STYLES["mixtral"], cpu.packed), cpu.packed(torch.randn(VOCAB, WIDTH))
    mlps, steps = layer.mlps(), [[], [prompt(50)], []]

    def work(peers):
        ops = CpuProgram(runnable_paths()[0], StepLimits(50, 50), 1, progress := memoryview(bytearray(8)), peers=peers)
        own = own_run([3, 2], peers.replicas.index)
        held = ExpertMlps(*(stack._replace(data=stack.data[own]) for stack in mlps[:2]), "silu")
        ops.ranks.mix_dealt(x := ops.embed(table), layer.route(ops, x), held, [3, 2])
        counts = [0]
        for chunks in steps:
            ops.run(chunks)
            counts.append(progress.cast("Q")[0])
        return [after - before for before, after in pairwise(counts)]

    assert all(first == last < busy for first, busy, last in on_ranks(Layout(1, 1, 2, True), work))


def test_shares_that_do_not_fit_the_layout_are_refused(kit):
    ops = kit.program(Peers(Rank(Layout(2, 2), stage=1, slice=1)))
    x, layer = ops.ranks.receive(WIDTH), Layer(STYLES["mixtral"], kit.packed)
    for reason, record in {
        "each of 2 slices needs a share": lambda: ops.ranks.gather(x, [WIDTH] * 3),
        "share is 5, not 37": lambda: ops.ranks.gather(x, [WIDTH, 5]),
        "share is 21, not 22": lambda: ops.ranks.embed(kit.packed(torch.ones(22, 4)), [22, 21]),
        "nobody to send to": lambda: ops.ranks.send(x),
        "5 experts must be dealt": lambda: ops.ranks.mix_dealt(x, layer.route(ops, x), layer.mlps(), [2, 2]),
        "the matrices of 2 experts": lambda: ops.ranks.mix_dealt(x, layer.route(ops, x), layer.mlps(), [3, 2]),
    }.items():
        with pytest.raises(ValueError, match=reason):
            record()
