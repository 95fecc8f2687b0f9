"""SmolLM2-135M, whose nine heads and three KV heads divide by three."""

import pytest
import torch
from tokenizers import Tokenizer

from greenroom.kernels.step import Chunk
from greenroom.messages.layout import Layout
from tests.checkpoints import real_checkpoint
from tests.models.families.scoring import score
from tests.models.shares.layouts import ONE, name_of, result_of
from tests.models.test_accuracy import TEXT, theirs


@pytest.fixture(scope="module")
def real():
    folder = real_checkpoint()
    tokens = tuple(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids[:40])

    def work(arena):
        runner = arena.runner(threads=1, max_model_len=len(tokens), max_step_tokens=len(tokens))
        if arena.peers.rank.stage < arena.peers.rank.layout.pipeline - 1:
            return runner.run([Chunk(tokens, 0, [range(arena.pages)], None)])
        return [x.tolist() for x in score(arena, runner, tokens)]

    return folder, tokens, work, result_of(ONE, folder, work)


@pytest.mark.parametrize("layout", [Layout(3), Layout(1, 2)], ids=name_of)
def test_it_has_the_bits_of_one_device_and_is_within_a_thousandth_of_transformers(real, layout):
    folder, tokens, work, on_one_device = real
    ids, logprobs = result_of(layout, folder, work)
    assert [ids, logprobs] == on_one_device
    expected = theirs(folder, "float32", tokens).gather(1, torch.tensor(ids))
    assert (torch.tensor(logprobs) - expected).abs().max() < 1e-3
