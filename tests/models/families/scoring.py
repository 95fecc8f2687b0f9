"""The logprobs of known tokens, straight from a runner."""

import random

import torch

from greenroom.models.runner import NO_ADAPTER, Chunk
from tests.models.families.cases import VOCAB_SIZE
from tests.models.tables import Tables


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def regime_for(info, tokens):
    return int(info.short_rope_tokens is not None and tokens > info.short_rope_tokens)


def score(arena, runner, tokens, adapter=NO_ADAPTER):
    """For each position, the ids and logprobs of the token that follows it and of the 20 likeliest."""
    tables = Tables(arena.info.cache_groups, range(arena.pages)).for_chunk(0, len(tokens))
    regime = regime_for(arena.info, len(tokens))
    chunk = Chunk(tokens, 0, tables, None, targets=tokens[1:], target_top=20, regime=regime, adapter=adapter)
    (pick,) = runner.run([chunk])
    pairs = [[(token, score.chosen), *score.top] for token, score in zip(tokens[1:], pick.scores, strict=True)]
    ids, logprobs = torch.tensor(pairs, dtype=torch.float64).unbind(-1)
    return ids.long(), logprobs
