"""A step's chunks on their way to the native program, and its picks on their way back."""

from collections.abc import Mapping, Sequence
from itertools import islice

from greenroom.kernels.cpu import _native
from greenroom.kernels.step import INT32_MAX, NOT_FINITE, Chunk, Pick, Steer
from greenroom.messages.sampling import Logprobs, Sampling


def native_chunks(chunks: Sequence[Chunk], adapters: Mapping[int, _native.Adapter | None]) -> list[_native.Chunk]:
    return [_native_chunk(chunk, adapters.get(chunk.adapter)) for chunk in chunks]


def picks_of(chunks: Sequence[Chunk], outcomes: list[_native.Outcome]) -> list[Pick | None]:
    remaining = iter(outcomes)
    return [_pick(chunk, list(islice(remaining, chunk.sampled_rows))) for chunk in chunks]


def _native_chunk(chunk: Chunk, adapter: _native.Adapter | None) -> _native.Chunk:
    samplings = [] if chunk.sampling is None else [_native_sampling(steer, chunk.sampling) for steer in chunk.steers()]
    scoring = chunk.targets, chunk.target_top
    return _native.Chunk(
        chunk.tokens, chunk.start, chunk.horizons, chunk.pages, samplings, *scoring, chunk.regime, adapter
    )


def _native_sampling(steer: Steer, sampling: Sampling) -> _native.Sampling:
    edits = None
    if steer.changes_logits(sampling):
        edits = _native.Edits(
            steer.allowed,
            sampling.logit_bias,
            steer.banned,
            list((steer.counts or {}).items()),
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
            steer.rivals,
        )
    return _native.Sampling(
        sampling.seed,
        sampling.choice,
        sampling.temperature,
        min(sampling.top_k, INT32_MAX),
        sampling.top_p,
        sampling.min_p,
        -1 if sampling.top_logprobs is None else sampling.top_logprobs,
        edits,
    )


def _pick(chunk: Chunk, outcomes: list[_native.Outcome]) -> Pick | None:
    if not chunk.drafts:
        return _one_pick(outcomes) if outcomes else None
    known = len(outcomes) - len(chunk.drafts)
    return _one_pick(outcomes[:known]).verify(chunk.drafted, (_one_pick([outcome]) for outcome in outcomes[known:]))


def _one_pick(outcomes: list[_native.Outcome]) -> Pick:
    if any(outcome.token == NOT_FINITE for outcome in outcomes):
        return Pick(NOT_FINITE, None)
    last = outcomes[-1]
    scores = tuple(_logprobs(outcome.of_target) for outcome in outcomes if outcome.of_target)
    return Pick(last.token, _logprobs(last.of_token) if last.of_token else None, scores)


def _logprobs(logprobs: _native.Logprobs) -> Logprobs:
    return Logprobs(logprobs.chosen, tuple(logprobs.top), logprobs.rank)
