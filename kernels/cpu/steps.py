"""A step's chunks on their way to the native program, and its picks on their way back."""

from collections.abc import Mapping, Sequence
from itertools import islice

from greenroom.kernels.cpu import _native
from greenroom.kernels.step import INT32_MAX, NOT_FINITE, Chunk, Pick
from greenroom.messages.sampling import Logprobs, Sampling


def native_chunks(chunks: Sequence[Chunk], adapters: Mapping[int, _native.Adapter | None]) -> list[_native.Chunk]:
    return [_native_chunk(chunk, adapters.get(chunk.adapter)) for chunk in chunks]


def picks_of(chunks: Sequence[Chunk], outcomes: list[_native.Outcome]) -> list[Pick | None]:
    remaining = iter(outcomes)
    return [_pick(list(islice(remaining, chunk.sampled_rows))) for chunk in chunks]


def _native_chunk(chunk: Chunk, adapter: _native.Adapter | None) -> _native.Chunk:
    sampling = None if chunk.sampling is None else _native_sampling(chunk, chunk.sampling)
    return _native.Chunk(
        chunk.tokens, chunk.start, chunk.pages, sampling, chunk.targets, chunk.target_top, chunk.regime, adapter
    )


def _native_sampling(chunk: Chunk, sampling: Sampling) -> _native.Sampling:
    edits = None
    if chunk.allowed is not None or sampling.logit_bias or chunk.banned or chunk.counts:
        edits = _native.Edits(
            chunk.allowed,
            sampling.logit_bias,
            chunk.banned,
            list((chunk.counts or {}).items()),
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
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


def _pick(outcomes: list[_native.Outcome]) -> Pick | None:
    if not outcomes:
        return None
    if any(outcome.token == NOT_FINITE for outcome in outcomes):
        return Pick(NOT_FINITE, None)
    last = outcomes[-1]
    scores = tuple(_logprobs(outcome.of_target) for outcome in outcomes if outcome.of_target)
    return Pick(last.token, _logprobs(last.of_token) if last.of_token else None, scores)


def _logprobs(logprobs: _native.Logprobs) -> Logprobs:
    return Logprobs(logprobs.chosen, tuple(logprobs.top), logprobs.rank)
