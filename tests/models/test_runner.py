"""The same bits under any load."""

import random
from collections import Counter
from typing import get_args

import pytest

from greenroom.kernels.cpu.paths import PATH_VARIABLE, runnable_paths
from greenroom.messages.model import Quantization, pages_for
from greenroom.messages.sampling import Sampling, pack_biases
from greenroom.models.errors import ModelError
from greenroom.models.runner import Chunk
from tests.checkpoints import TINY_CONFIG, tiny_checkpoint
from tests.models.arena import Arena

VOCAB = TINY_CONFIG["vocab_size"]
GREEDY = Sampling(temperature=0, top_logprobs=5)
FORMATS = [{"dtype": "bfloat16"}, {"dtype": "float32"}, *({"quantization": name} for name in get_args(Quantization))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), attention_bias=True)


@pytest.fixture(params=[(path, form) for path in runnable_paths() for form in FORMATS], ids=str)
def arena(request, folder, monkeypatch):
    path, form = request.param
    monkeypatch.setenv(PATH_VARIABLE, path)
    with Arena(folder, pages=512, **form) as arena:
        arena.fill_kv_with_nan()
        yield arena


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def generate(runner, requests, pages, next_size, new_tokens=4):
    """Runs (prompt, sampling) pairs together, each in chunks of `next_size()`, and returns their picks."""
    pages = iter(pages)
    tables = [[next(pages) for _ in range(pages_for(len(prompt) + new_tokens))] for prompt, _ in requests]
    picks, computed = [[] for _ in requests], [0] * len(requests)
    while running := [i for i in range(len(requests)) if len(picks[i]) < new_tokens]:
        chunks = []
        for i in running:
            (prompt, sampling), output = requests[i], [pick.token for pick in picks[i]]
            start, tokens = computed[i], prompt + output
            computed[i] = min(len(tokens), start + next_size())
            sampling = sampling if computed[i] == len(tokens) else None
            chunks.append(Chunk(tokens[start : computed[i]], start, [tables[i]], sampling, counts=Counter(output)))
        for i, pick in zip(running, runner.run(chunks), strict=True):
            picks[i] += [pick] if pick else []
    return picks


def test_picks_are_the_same_alone_or_in_any_batch_chunking_pages_and_threads(arena):
    rng = random.Random(1)
    samplings = [GREEDY, Sampling(seed=7, top_logprobs=3), Sampling(top_p=0.8, presence_penalty=1, top_logprobs=0)]
    lengths = [1, 15, 16, 17, 127, 128, 129, 257, 530] + [rng.randrange(1, 90) for _ in range(24)]
    requests = [(random_tokens(length, i), samplings[i % 3]) for i, length in enumerate(lengths)]
    runner = arena.runner(threads=1)
    alone = [generate(runner, [request], range(512), lambda: 256)[0] for request in requests]
    assert all(pick.token >= 0 for picks in alone for pick in picks)
    for threads, largest in [(1, 1), (2, 9), (3, 60), (2, 300)]:
        arena.fill_kv_with_nan()
        runner, pages = arena.runner(threads=threads, max_step_tokens=4096), rng.sample(range(512), 512)
        assert generate(runner, requests, pages, lambda largest=largest: rng.randint(1, largest)) == alone


def test_sequences_that_share_pages_pick_as_if_they_did_not(arena):
    runner, prefix = arena.runner(), random_tokens(288)
    tails = [random_tokens(1 + i % 3 * (i % 5), i) for i in range(21)]
    shared_pages = [(18, 18, 18, 17, 9, 8, 0)[i % 7] for i in range(21)]
    alone = [runner.run([Chunk(prefix + tail, 0, [range(19)], GREEDY)])[0] for tail in tails]
    chunks = []
    for i, (tail, shared) in enumerate(zip(tails, shared_pages, strict=True)):
        table = [*range(shared), *range(20 * (i + 1), 20 * (i + 1) + 19 - shared)]
        if shared < 18:
            runner.run([Chunk(prefix[16 * shared :], 16 * shared, [table], None)])
        chunks.append(Chunk(tail, 288, [table], GREEDY))
    assert runner.run(chunks) == alone


@pytest.mark.parametrize("size", [7, 200])
def test_targets_score_with_the_bits_of_a_pick_under_any_chunking(arena, size):
    runner, tokens, pages = arena.runner(), random_tokens(150), [range(10)]
    forced = [Sampling(temperature=0, top_logprobs=2, logit_bias=pack_biases({token: 1e3})) for token in tokens[1:]]
    picked = [runner.run([Chunk([tokens[i]], i, pages, forced[i])])[0].logprobs for i in range(149)]
    scores = []
    for start in range(0, 150, size):
        targets = tokens[start + 1 : start + size + 1]
        (pick,) = runner.run([Chunk(tokens[start : start + size], start, pages, None, targets=targets, target_top=2)])
        scores += pick.scores
    assert scores == picked


@pytest.mark.parametrize(
    ("chunk", "complaint"),
    [
        (Chunk([], 0, [[0]], None), "empty"),
        (Chunk([VOCAB], 0, [[0]], None), f"token id {VOCAB}"),
        (Chunk([-1], 0, [[0]], None), "token id -1"),
        (Chunk([1], 16, [[0]], None), "need 2 pages"),
        (Chunk([1], 0, [[256]], None), "page 256"),
        (Chunk([1], 0, [], None), "1 page tables"),
        (Chunk([1], 2048, [range(200)], None), "outside 0 to 2048"),
        (Chunk([1] * 513, 0, [range(200)], None), "at most 512 tokens"),
    ],
)
def test_a_bad_chunk_is_refused_and_the_runner_goes_on(folder, chunk, complaint):
    with Arena(folder) as arena:
        runner, good = arena.runner(), Chunk([1, 2], 0, [[0]], GREEDY)
        before = runner.run([good])
        with pytest.raises(ValueError, match=complaint):
            runner.run([chunk])
        assert runner.run([good]) == before


def test_progress_rises_during_a_step(folder):
    with Arena(folder) as arena:
        arena.runner().run([Chunk([1], 0, [[0]], GREEDY)])
        assert arena.progress.cast("Q")[0] > TINY_CONFIG["num_hidden_layers"]


@pytest.mark.skipif(len(runnable_paths()) < 2, reason="needs two kernel paths")
def test_a_runner_refuses_an_arena_of_another_kernel_path(folder, monkeypatch):
    with Arena(folder) as arena:
        monkeypatch.setenv(PATH_VARIABLE, "portable")
        with pytest.raises(ModelError, match="packed for kernel build"):
            arena.runner()
