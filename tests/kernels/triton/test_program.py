import contextlib
from functools import partial
from itertools import product

import pytest
import torch
import triton

from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import KVPages
from greenroom.kernels.step import NOT_FINITE, PICKED, Chunk, Draft
from greenroom.kernels.triton import replay
from greenroom.kernels.triton.chips import INTERPRETED
from greenroom.kernels.triton.inputs import Layout
from greenroom.kernels.triton.program import Program
from greenroom.kernels.triton.recorder import Launch
from greenroom.kernels.triton.sizes import Rows, Size, ladder
from greenroom.messages.model import PAGE_TOKENS
from greenroom.messages.sampling import Sampling
from tests.drafting import Speaker, decode, speculate
from tests.kernels.test_adapters import random_patch
from tests.kernels.triton.programs import DEVICE, HALF, assert_close, packed, placed, program, run, same_bits

GREEDY = Sampling(temperature=0, top_logprobs=0)
VOCAB, WIDTH = 50, 16


class Model:
    """One layer of attention."""

    def __init__(self, rows=4):
        torch.manual_seed(0)
        self.progress = memoryview(bytearray(8))
        self.pages = placed(torch.full((4, 1, 2 * PAGE_TOKENS * WIDTH), torch.nan, dtype=HALF))
        self.ops = ops = Program(StepLimits(rows, 32, seats=2), DEVICE, HALF, self.progress)
        table, qkv, head = (packed(torch.randn(outputs, WIDTH).to(HALF) / 2) for outputs in (VOCAB, 3 * WIDTH, VOCAB))
        queries, keys, values = ops.matmul(ops.embed(table), qkv).chunk(3, 1)
        ops.rope_and_store(queries, keys, values, None, cache := KVPages(self.pages, 0, WIDTH))
        ops.sample(ops.keep_sampled(ops.attend(queries, cache, 0.25)), head)


def prompts():
    return [Chunk([5, 6, 7], 0, [[2]], GREEDY, seat=1), Chunk([9], 0, [[0]], GREEDY, seat=0)]


def test_a_pick_feeds_a_later_step_before_the_host_has_seen_it():
    ops = Model().ops
    first = run(ops, prompts())
    then = [Chunk([first[1].token], 1, [[0]], GREEDY), Chunk([first[0].token], 3, [[2]], GREEDY)]
    expected = [first, [None], run(ops, then)]
    assert len({first[0].token, first[1].token, 0}) == 3

    ops = Model().ops
    carried = [chunk._replace(tokens=[PICKED], seat=seat, continues=True) for seat, chunk in enumerate(then)]
    waits = [ops.launch(chunks) for chunks in (prompts(), [Chunk([1], 0, [[3]], None)], carried)]
    assert [wait() for wait in waits] == expected


@pytest.mark.parametrize("most_rows", [64, 0], ids=["as decodes", "in blocks"])
def test_a_seat_goes_on_after_right_and_wrong_drafts(most_rows, monkeypatch):
    """The first drafts reach into a second page and are all wrong, and the next ones move the seat into it."""
    monkeypatch.setattr("greenroom.kernels.triton.inputs._MOST_VERIFYING_ROWS", most_rows)
    ops = Model(16).ops

    def speaker(pages, seat):
        return Speaker(range(13), lambda *_: [pages], VOCAB, seat=seat)

    expected = decode(partial(run, ops), speaker([0, 1], 0), 7)
    guesses = [(0, 0), (4, 0), (3, 3), (0, 0)]
    assert speculate(partial(run, ops), [speaker([3, 2], 1)], expected, guesses) == [expected]


def test_a_pick_waits_in_its_seat_while_another_seat_verifies():
    ops = Model().ops
    first = run(ops, prompts())
    verifying = Chunk([first[0].token, 1], 3, [[2]], GREEDY, seat=1, continues=True, drafts=[Draft()])
    expected = [run(ops, [verifying]), run(ops, [Chunk([first[1].token], 1, [[0]], GREEDY)])]
    steps = prompts(), [verifying], [Chunk([PICKED], 1, [[0]], GREEDY, seat=0, continues=True)]
    waits = [ops.launch(chunks) for chunks in steps]
    assert [wait() for wait in waits] == [first, *expected]


@pytest.mark.parametrize(
    ("lengths", "seats", "decodes"), [([5, 1], 64, True), ([5] * 13, 128, False), ([16] * 3, 32, False)]
)
def test_few_drafts_run_as_decodes_and_blocks_cover_each_row_once(lengths, seats, decodes):
    ops = program(128, seats=seats)
    chunks = [Chunk([0] * length, 3 * length, [], GREEDY, drafts=[Draft()] * (length - 1)) for length in lengths]
    assert size_if_covered(ops, chunks).decodes == decodes


def test_a_failed_pick_feeds_a_token_that_exists():
    ops = program(1, seats=1)
    table = torch.randn(3, 4)
    embedded = ops.embed(packed(table))
    ops.sample(ops.keep_sampled(embedded), packed(torch.full((3, 4), torch.nan)))
    assert run(ops, [Chunk([2], 0, [], GREEDY, seat=0)])[0].token == NOT_FINITE
    run(ops, [Chunk([PICKED], 1, [], GREEDY, seat=0, continues=True)])
    assert same_bits(embedded, table[:1])


@pytest.fixture
def calls(monkeypatch):
    """The launches that go through Triton. With no GPU, a stand-in for CUDA's graphs replays what it has captured."""
    calls, capturing, run_launch = [], [], Launch.run

    def launch(self):
        calls.append(self)
        capturing[-1].launches.append(self) if capturing else run_launch(self)

    class Graph:
        def __init__(self):
            self.launches = []

        def replay(self):
            for captured in self.launches:
                run_launch(captured)

    @contextlib.contextmanager
    def capture(graph, capture_error_mode):
        capturing.append(graph)
        yield
        capturing.pop()

    class Event:
        record = synchronize = query = staticmethod(lambda: True)

    monkeypatch.setattr(Launch, "run", launch)
    if INTERPRETED:
        for name, stand_in in {"CUDAGraph": Graph, "graph": capture, "Event": Event}.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
    return calls


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_preparing_writes_no_page_and_leaves_nothing_to_compile(calls):
    steps = [prompts(), [Chunk([1], 3, [[2]], GREEDY)], [Chunk([2], page % 2, [[page]], None) for page in range(3)]]
    unprepared, model = Model().ops, Model()
    expected = [run(unprepared, chunks) for chunks in steps]
    assert calls
    before = model.pages.clone()
    model.ops.capture_graphs()
    assert same_bits(model.pages, before)
    calls.clear()
    assert [run(model.ops, chunks) for chunks in steps] == expected
    assert not calls


def test_one_graph_serves_rows_that_are_given_between_steps_under_way(calls):
    ops = program(4, HALF)
    rows = ops.given(8)
    assert (rows.dtype, ops.given(8, exact=True).dtype, rows.any()) == (HALF, torch.float32, False)
    total = ops.matmul(rows, packed(torch.eye(8).to(HALF)), add_to=placed(torch.zeros(4, 8, dtype=HALF)))
    ops.capture_graphs()
    calls.clear()
    for count in 3, 2:  # Both are padded to 4.
        rows[:count], rows[count:] = torch.full((count, 8), count), torch.nan
        wait = ops.launch([Chunk([0] * count, 0, [], None)])
    wait()
    assert not calls
    assert total.tolist() == [[value] * 8 for value in (5, 5, 3, 0)]


def test_one_graph_serves_adapters_that_are_placed_between_steps_under_way(calls):
    ops, matrix, x = program(1, adapters=1), packed(torch.zeros(8, 8)), torch.randn(1, 8)
    total = ops.matmul(placed(x), matrix, add_to=placed(torch.zeros(1, 8)))
    ops.capture_graphs()
    calls.clear()
    patches = [random_patch(matrix, 0, 8, rank) for rank in (3, 20)]
    for adapter in [ops.adapters.pack([patch], "float32") for patch in patches]:
        ops.adapters.place(0, adapter)
        wait = ops.launch([Chunk([0], 0, [], None, adapter=0)])
    wait()
    assert not calls
    assert_close(total, sum(patch.scale * x @ patch.down.T @ patch.up.T for patch in patches))


@pytest.mark.skipif(not INTERPRETED, reason="it needs a device that works only while the host looks")
def test_progress_rises_while_a_long_step_moves_and_not_while_it_hangs(calls, monkeypatch):
    model = Model()
    counter, readings = model.ops._progress, []
    graphs = replay.Graphs(DEVICE, counter)
    beats = [launch for launch in replay.with_beats([None] * 64, graphs._pulse) if launch]
    work = iter([*beats, None, None])

    def query(_):
        readings.append(counter.value)
        if launch := next(work, False):
            launch.run()
        return launch is False

    monkeypatch.setattr(torch.cuda.Event, "query", query)
    graphs.mark(Size(16, 1, 1, decodes=False))()
    assert readings == [0, 1, 2, 3, 4, 4, 4]


def test_a_launch_that_needs_too_much_shared_memory_loses_stages_until_it_fits(calls):
    tried = []

    def kernel(num_stages, **_):
        tried.append(num_stages)
        if num_stages > most:
            raise triton.OutOfResources(num_stages, most, "shared memory")

    graphs, size = replay.Graphs(DEVICE, Model().ops._progress), Size(1, 1, 1, decodes=True)
    launches, most = [Launch({(1,): kernel}, (1,), (), {"num_stages": 4})], 2
    graphs.capture(size, launches)
    assert (tried[:3], calls[-1].options) == ([4, 3, 2], {"num_stages": 2})
    most = 0
    with pytest.raises(triton.OutOfResources):
        graphs.capture(size, launches)


def test_progress_rises_with_each_step():
    model = Model()
    run(model.ops, prompts())
    assert any(model.progress)


@pytest.mark.parametrize(("most_tokens", "most_chunks"), [(1, 1), (20, 20), (1000, 37), (8192, 256)])
def test_every_step_has_a_size_and_sizes_are_few(most_tokens, most_chunks):
    sizes = ladder(most_tokens, most_chunks)
    assert len(set(sizes)) == len(sizes) < 30
    for tokens, chunks in product({1, 2, 17, 300, most_tokens}, {1, 3, most_chunks}):
        if chunks <= tokens <= most_tokens and chunks <= most_chunks:
            for samples in (0, chunks, tokens):
                size = next(size for size in sizes if size.holds(Size(tokens, chunks, samples, tokens == chunks)))
                assert size.tokens <= max(16, 2 * tokens)
                assert size.decodes == (tokens == chunks)


@pytest.mark.parametrize(("short", "long", "uneven"), [(100, 30_000, True), (30_000, 30_000, False), (1, 900, False)])
def test_one_long_context_among_short_ones_has_a_size_of_its_own(short, long, uneven):
    _, size = program(32, positions=32_768).upload([Chunk([0], start, [], None) for start in [long, *[short] * 20]])
    assert size == Size(32, 32, 32, True, uneven)


@pytest.mark.parametrize("lengths", [[2] * 32, [5] * 12, [64], [1, 9, 1, 4, 2]])
def test_blocks_cover_each_row_once(lengths):
    size_if_covered(program(64), [Chunk([0] * length, 3 * length, [], None) for length in lengths])


def size_if_covered(ops, chunks):
    lists = ops.recorder.inputs.singles(), ops.recorder.inputs.blocks(4)
    _, size = ops.upload(chunks)
    blocks = [block for each in lists for block in each.words[: 4 * each.most(size)].view(-1, 4).tolist()]
    covered = sorted((row + i, position + i) for count, row, position, _ in blocks for i in range(count))
    assert covered == list(enumerate(Layout(chunks).positions.tolist()))
    return size


def test_a_step_of_too_many_chunks_is_refused():
    with pytest.raises(ValueError, match="at most 40 chunks, not 41"):
        program(64, seats=40).launch([Chunk([0], 0, [], None)] * 41)


def test_a_buffer_is_reused_once_its_last_view_has_died():
    ops = program(4)
    view = ops.add(placed(torch.ones(4, 8)), 1.0)[:, 4:]
    address = view.data_ptr() - 16
    other = ops.recorder.new(Rows.TOKENS, 8)
    assert other.data_ptr() != address
    del view
    assert ops.recorder.new(Rows.TOKENS, 8).data_ptr() == address
