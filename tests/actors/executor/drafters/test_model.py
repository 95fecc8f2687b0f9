"""A model that drafts for itself makes the target's every pick, so any wrong token shows a fault in the drafter."""

import json
import random
from math import log

import psutil
import pytest

from greenroom.actors.executor.checkpoints import open_checkpoint
from greenroom.actors.executor.drafters import model
from greenroom.actors.executor.drafters.drafter import Ask
from greenroom.actors.executor.drafters.model import DraftModel
from greenroom.actors.executor.lane import Bookmark
from greenroom.actors.executor.steering import Steering
from greenroom.kernels.noise import exponential_noise, noise_key
from greenroom.messages.config import Options
from greenroom.messages.sampling import Sampling, pack_biases
from greenroom.messages.speculation import Speculation
from greenroom.messages.steps import Grammar, Rules, Terms
from greenroom.models.errors import ModelError
from greenroom.models.registry import find_device
from greenroom.models.runner import Chunk, Runner
from tests.checkpoints import tiny_checkpoint

PAGES, STEP_TOKENS = 64, 24
GREEDY = Sampling(temperature=0)
SLIDING = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 20}


def opened(target, draft, quantization="lossless", **options):
    speculation = Speculation("draft_model", model=str(draft), quantization=quantization)
    options = Options(speculative_config=speculation, **{"device": "cpu"} | options)
    return open_checkpoint(options, target, find_device(options.device))


def runner_of(checkpoint, threads=1):
    sizes = {"kv_pages": PAGES, "max_model_len": 256, "max_step_tokens": STEP_TOKENS, "threads": threads}
    weights = checkpoint.load_privately(1)
    runner = Runner(checkpoint.manifest, checkpoint.device, weights, progress=memoryview(bytearray(8)), **sizes)
    runner.blueprint.cache.memory[:] = 0xFF  # NaN.
    runner.drafted_rows, launch = [], runner.draft.launch

    def count_and_launch(chunks):
        runner.drafted_rows.append(sum(len(chunk.tokens) for chunk in chunks))
        return launch(chunks)

    runner.draft.launch = count_and_launch
    return runner


class Alternating:
    """A grammar of odd and even tokens in turn."""

    def __init__(self, grammar): ...

    def mask(self, output_ids):
        return bytes([0x55 << len(output_ids) % 2]) * 64


class Stream:
    def __init__(self, runner, name, tokens, pages, sampling=GREEDY, rules=None):
        self.runner, self.id, self.tokens, self.tables = runner, name, list(tokens), [list(pages)]
        self.terms = Terms(sampling, len(tokens), rules=rules or Rules())
        self.steering, self.bookmark, self.computed = Steering(self.terms, Alternating), Bookmark(), 0

    def ask(self, most_tokens=4):
        return Ask(self.id, self.tokens, most_tokens, self.tables, self.terms, self.steering, self.bookmark)

    def decode(self, count):
        """The target's next tokens, one at a time and with no draft."""
        while (start := self.computed) + STEP_TOKENS < len(self.tokens):
            self.computed += STEP_TOKENS
            self.runner.run([Chunk(self.tokens[start : self.computed], start, self.tables, None)])
        for _ in range(count):
            allowed, start = self.steering.allowed(self.tokens), self.computed
            steer = allowed, self.steering.banned(self.tokens, allowed), self.steering.counts(self.tokens)
            (pick,) = self.runner.run([Chunk(self.tokens[start:], start, self.tables, self.terms.sampling, *steer)])
            self.computed = len(self.tokens)
            self.tokens.append(pick.token)
        return self.tokens[len(self.tokens) - count :]


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 500), k=length)


def check_drafts(drafter, *streams, tokens=4):
    for stream, draft in zip(streams, drafter.propose([stream.ask(tokens) for stream in streams]), strict=True):
        assert draft.tokens == stream.decode(tokens)
        assert len(draft.chances) == tokens and all(0 < chance <= 1 for chance in draft.chances)


@pytest.fixture
def runner(tiny_model):
    return runner_of(opened(tiny_model, tiny_model))


@pytest.fixture(autouse=True)
def _never_unsure(monkeypatch, request):
    if "unsure" not in request.node.name:
        monkeypatch.setattr(model, "_LEAST_REACH", 0)


def test_it_makes_the_targets_picks_under_every_setting_and_in_one_pass_a_token(runner):
    settings = [
        (GREEDY, None),
        (Sampling(seed=1, choice=2), None),
        (Sampling(seed=-2, temperature=1.4, top_k=30, top_p=0.8, min_p=0.01), None),
        (
            Sampling(seed=3, logit_bias=pack_biases({7: 12.0, 9: 11.0}), frequency_penalty=1.5, repetition_penalty=1.2),
            None,
        ),
        (Sampling(seed=4), Rules(allowed_ids=(5, 6, 7, 8), bad_words=((5, 6), (7, 7), (8,)))),
        (Sampling(seed=5), Rules(grammar=Grammar("", ()))),
    ]
    streams = [
        Stream(runner, str(index), prompt(3 + 4 * index, index), range(8 * index, 8 * index + 8), *setting)
        for index, setting in enumerate(settings)
    ]
    drafter = DraftModel(runner)
    for _ in range(8):
        runner.drafted_rows.clear()
        check_drafts(drafter, *streams)
        for stream in streams:
            stream.decode(1)
    assert runner.drafted_rows == [12, 6, 6, 6]


def test_it_takes_back_wrong_guesses_and_reads_what_it_missed(runner):
    drafter, stream, rng = DraftModel(runner), Stream(runner, "a", prompt(30), range(16)), random.Random(0)
    for missed in 0, 1, 15, 16, 17, 40, 2, 0:
        (draft,) = drafter.propose([stream.ask(6)])
        right = rng.randrange(5)
        stream.tokens += [*draft.tokens[:right], (draft.tokens[right] + 1) % 500]
        stream.decode(missed)
        check_drafts(drafter, stream)


def test_a_new_drafter_reads_only_the_pages_that_no_draft_has_filled_in(runner):
    first = Stream(runner, "a", prompt(40), range(8))
    check_drafts(DraftModel(runner), first)
    first.decode(26)  # Pages 2 and 3 fill up with no draft, and are shared as they are.
    for name, pages, unread in ("b", [20, 21], 70 - 32), ("c", [30, 31], 70 - 64):
        runner.drafted_rows.clear()
        stream = Stream(runner, name, first.tokens, [0, 1, 2, 3, *pages])
        stream.computed = 64
        check_drafts(DraftModel(runner), stream)
        assert sum(runner.drafted_rows) == unread + 3


@pytest.mark.parametrize("other_tokens", [3, 40])
def test_a_page_that_has_had_another_owner_is_read_again(runner, other_tokens):
    for tokens in prompt(40), prompt(other_tokens, seed=1), prompt(40):
        check_drafts(DraftModel(runner), Stream(runner, "a", tokens, range(8)))


def test_a_long_backlog_takes_as_many_steps_whether_or_not_its_kv_is_there(runner):
    for rows in [96, 96, 11], [0, 15, 11]:
        drafter, stream, found = DraftModel(runner), Stream(runner, "a", prompt(200), range(16)), []
        for tokens in 0, 0, 4:
            runner.drafted_rows.clear()
            assert len(drafter.propose([stream.ask()])[0].tokens) == tokens
            found.append(sum(runner.drafted_rows))
        assert found == pytest.approx(rows, abs=16)


def test_it_stops_when_it_is_unsure(runner):
    sure = Stream(runner, "sure", prompt(9), range(4), Sampling(seed=1), Rules(allowed_ids=(5,)))
    drafts = DraftModel(runner).propose([sure.ask(7), Stream(runner, "unsure", prompt(9), range(4, 8)).ask(7)])
    assert [len(draft.tokens) for draft in drafts] == [7, 1]


def test_the_hosts_noise_is_the_samplers(runner):
    for seed in range(-10, 10):
        sampling = Sampling(seed, choice=3, temperature=0.7, top_k=20, top_logprobs=20)
        (pick,), key = runner.run([Chunk(prompt(5), 0, [[0]], sampling)]), noise_key(seed, 3, 5)
        assert pick.token == max(pick.logprobs.top, key=lambda x: x[1] / 0.7 - log(exponential_noise(key, x[0])))[0]


def test_the_two_models_share_their_threads(tiny_model):
    before = {thread.id for thread in psutil.Process().threads()}
    runner = runner_of(opened(tiny_model, tiny_model), threads=9)
    assert 8 <= len({thread.id for thread in psutil.Process().threads()} - before) < 16
    check_drafts(DraftModel(runner), Stream(runner, "a", prompt(9), range(4)))


def test_it_drafts_through_triton(tiny_model):
    runner = runner_of(opened(tiny_model, tiny_model, None, device="cuda", dtype="float32"))
    check_drafts(DraftModel(runner), Stream(runner, "a", prompt(17), range(4), Sampling(seed=1)), tokens=2)


@pytest.mark.parametrize("config", [{"vocab_size": 400}, {"vocab_size": 900}, {"head_dim": 64}, SLIDING])
def test_a_draft_of_another_shape_leaves_the_targets_tokens_alone(tiny_model, tmp_path, runner, config):
    sampling = Sampling(seed=1, logit_bias=pack_biases({505: 1.0}), repetition_penalty=1.1)
    other = runner_of(opened(tiny_model, tiny_checkpoint(tmp_path, seed=1, **config), None))
    assert other.draft.info.quantization == "int8"
    plain, drafted = (
        Stream(x, "a", prompt(30), range(8), sampling, Rules(bad_words=((501,),))) for x in (runner, other)
    )
    drafter, guesses = DraftModel(other), []
    for _ in range(20):
        guesses += drafter.propose([drafted.ask()])[0].tokens
        assert drafted.decode(2) == plain.decode(2)
    assert guesses and max(guesses) < runner.info.vocab_size


def test_what_cannot_draft_is_refused_with_the_reason(tiny_model, tmp_path):
    short = tiny_checkpoint(tmp_path / "short", max_position_embeddings=64)
    with pytest.raises(ModelError, match=r"--speculative-config: .* context of 64 .* add --max-model-len 64"):
        opened(tiny_model, short)
    assert opened(tiny_model, short, max_model_len=64).info.draft.context_tokens == 64

    foreign = tiny_checkpoint(tmp_path / "foreign")
    tokenizer = json.loads((foreign / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (foreign / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ModelError, match=r"another vocabulary: its token \d+ is 'b', and the model's is 'a'"):
        opened(tiny_model, foreign)

    with pytest.raises(ModelError, match="MistralForCausalLM has no such layer"):
        opened(tiny_checkpoint(tmp_path / "sliding", **SLIDING), tiny_model)

    mamba = tiny_checkpoint(tmp_path / "mamba")
    config = {"architectures": ["MambaForCausalLM"], "vocab_size": 509, "hidden_size": 32, "num_hidden_layers": 1}
    (mamba / "config.json").write_text(json.dumps(config | {"model_type": "mamba"}))
    with pytest.raises(ModelError, match="MambaForCausalLM can't draft: its recurrent state"):
        opened(tiny_model, mamba, None, load_format="dummy")
