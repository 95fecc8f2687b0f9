"""The sampler's host side: it sends each sample's settings, records the launches, and reads the picks."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.device import Picks
from greenroom.kernels.noise import noise_key
from greenroom.kernels.operations import PackedMatrix
from greenroom.kernels.step import NO_SEAT, NOT_FINITE, Chunk, Pick, Steer, biases_of
from greenroom.kernels.triton import sampling as kernels
from greenroom.kernels.triton.adapters import Adapters
from greenroom.kernels.triton.inputs import Integers, Layout
from greenroom.kernels.triton.matmul import matmul_in
from greenroom.kernels.triton.ordering import ordered_for
from greenroom.kernels.triton.patching import Patcher
from greenroom.kernels.triton.recorder import Activations, Recorder
from greenroom.kernels.triton.sampling import Settings
from greenroom.kernels.triton.sizes import SLICE_ROWS, Rows, Size
from greenroom.kernels.triton.transfers import download, upload
from greenroom.messages.sampling import MAX_TOP_LOGPROBS, Logprobs, Sampling

_GREEDY_BELOW_TEMPERATURE = 1e-5
_FIELDS = np.dtype([(name, "f8" if kind is float else "i8") for name, kind in Settings.__annotations__.items()])


class Scores(NamedTuple):
    """Both are [sample, its target or its pick, 1 + MAX_TOP_LOGPROBS]."""

    logprobs: Tensor  # That token's, and then those of the likeliest tokens.
    tokens: Tensor  # That token's rank, and then the likeliest tokens.


class Slices(NamedTuple):
    """For a head that is one slice of several."""

    vocab: int
    gathering: Callable[[Tensor, Tensor], Callable[[int], None]]  # From its logits and the whole: what moves some rows.


class Sampler:
    def __init__(self, recorder: Recorder, adapters: Adapters) -> None:
        self._recorder = recorder
        self._adapters = adapters
        self._vocab = 0
        self._edits: Tensor | None = None
        rows, device = recorder.limits.tokens, recorder.device
        self._picks = torch.zeros(rows, dtype=torch.int32, device=device)
        shape = rows, 2, 1 + MAX_TOP_LOGPROBS
        self._scores = Scores(torch.zeros(shape, device=device), torch.zeros(shape, dtype=torch.int32, device=device))
        words = recorder.inputs.feed("settings", rows * _FIELDS.itemsize // 4, self._settings)
        kinds = (torch.float64 if kind is float else torch.int64 for kind in Settings.__annotations__.values())
        self._columns = Settings._make(words.view(kind)[index:] for index, kind in enumerate(kinds))

    def record(
        self,
        x: Tensor,
        head: PackedMatrix,
        bias: Tensor | None,
        softcap: float | None,
        token_ids: Tensor | None = None,
        slices: Slices | None = None,
    ) -> None:
        require(softcap is None or softcap > 0, "a softcap must be positive")
        recorder, count = self._recorder, self._recorder.inputs.count(Rows.SAMPLES)
        self._vocab = vocab = slices.vocab if slices else head.outputs
        require(vocab <= kernels.MAX_VOCAB, f"a vocabulary has at most {kernels.MAX_VOCAB} tokens")
        slice_rows, stride = min(SLICE_ROWS, recorder.limits.tokens), vocab + -vocab % 16
        logits = Activations(recorder.scratch((2, slice_rows, stride), torch.float32), stride, count)
        edited_offset = slice_rows * stride
        weight = recorder.matrix(head)
        operands = ordered_for(recorder, x, Rows.SAMPLES, weight), weight, recorder.vector(bias, head.outputs)
        token_ids = recorder.vector(token_ids, vocab)
        patcher, softcap = Patcher(self._adapters, x, head), softcap and float(softcap)
        block = min(8192, max(512, triton.next_power_of_2(vocab)))  # Sums follow it, so it can't depend on the step.
        options = {"BLOCK": block, "num_warps": max(4, block // 512)}
        own, gather = logits, None
        if slices:
            own = Activations(recorder.scratch((slice_rows, head.outputs), torch.float32), head.outputs, count)
            gather = slices.gathering(own.data, logits.data[0, :, :vocab])
        for size in recorder.sizes:
            for first in range(0, size.samples, slice_rows):
                rows = range(first, min(size.samples, first + slice_rows))
                matmul_in(recorder, size, rows, *operands, own, softcap=None if self._adapters.slots else softcap)
                if self._adapters.slots:
                    patcher.add_in(size, rows, own, softcap)
                if gather:
                    recorder.call_in(size, partial(gather, len(rows)))
                shared = logits, first, vocab, self._columns
                recorder.launch_in(size, kernels.edit, (len(rows),), *shared, edited_offset, **options)
                picking = edited_offset, token_ids, self._picks, recorder.inputs.seat_picks
                recorder.launch_in(size, kernels.pick, (len(rows),), *shared, *picking, **options)
                recorder.launch_in(size, kernels.score, (len(rows), 2), *shared, self._picks, self._scores, **options)

    def fetch(self, layout: Layout) -> Callable[[], Picks]:
        """Queues the copies of a step's results. What it returns reads them, once the device has got that far."""
        samples, wanted = layout.size.samples, [_Wanted.of(chunk, self._vocab) for chunk in layout.chunks]
        picks = download(self._picks[:samples])
        scored = samples if any(chunk.targets or chunk.token_top is not None for chunk in wanted) else 0
        scores = Scores(*(download(tensor[:scored]) for tensor in self._scores))
        lasts = layout.last_samples.tolist()

        def read() -> Picks:
            tokens = picks.tolist()
            return [chunk.pick(tokens, scores, last) for chunk, last in zip(wanted, lasts, strict=True)]

        return read

    def _settings(self, layout: Layout, _: Size) -> Integers:
        rows: list[Settings] = []
        edits: dict[int, bytes] = {}
        for chunk in layout.chunks if self._vocab else ():
            rows += [Settings(target=target, target_top=chunk.target_top) for target in chunk.targets]
            if chunk.sampling is not None:
                scored = rows.pop() if len(chunk.targets) == len(chunk.tokens) else Settings()
                first = chunk.start + len(chunk.tokens) - len(chunk.drafts) + self._recorder.limits.guesses
                for position, steer in enumerate(chunk.steers(), first):
                    if steer.changes_logits(chunk.sampling):
                        edits[len(rows)] = _edits(steer, chunk.sampling, self._vocab)
                    rows.append(_with_sampling(scored, chunk, chunk.sampling, position, self._vocab))
        settings = np.array(rows, _FIELDS)
        if edits:
            # They have no useful bound, so each step has memory of its own for them. Freeing the last step's is safe,
            # since whatever reuses it is queued behind that step.
            joined = np.frombuffer(bytearray().join(edits.values()), np.uint8)
            self._edits = torch.empty(len(joined), dtype=torch.uint8, device=self._recorder.device)
            upload(joined, self._edits)
            offsets = np.cumsum([0, *map(len, edits.values())])[:-1]
            settings["edits"][list(edits)] = self._edits.data_ptr() + offsets
        return settings.view(np.int32)


class _Wanted(NamedTuple):
    """What reading a chunk's results needs to know, as the chunk itself may have changed by then."""

    samples: int
    targets: int
    target_top: int
    token_top: int | None
    drafted: tuple[int, ...]

    @staticmethod
    def of(chunk: Chunk, vocab: int) -> "_Wanted":
        top = None if chunk.sampling is None else chunk.sampling.top_logprobs
        tops = min(chunk.target_top, vocab), top and min(top, vocab)
        return _Wanted(chunk.sampled_rows, len(chunk.targets), *tops, tuple(chunk.drafted))

    def pick(self, tokens: list[int], scores: Scores, last: int) -> Pick | None:
        if not self.samples:
            return None
        first, known = last + 1 - self.samples, last - len(self.drafted)
        if NOT_FINITE in tokens[first : known + 1]:
            return Pick(NOT_FINITE, None)
        of_targets = _logprobs(scores, slice(first, first + self.targets), 0, self.target_top) if self.targets else ()
        pick = self._pick_at(known, tokens, scores, of_targets)
        return pick.verify(self.drafted, (self._pick_at(at, tokens, scores) for at in range(known + 1, last + 1)))

    def _pick_at(self, sample: int, tokens: list[int], scores: Scores, of_targets: tuple[Logprobs, ...] = ()) -> Pick:
        if self.token_top is None or tokens[sample] < 0:
            return Pick(tokens[sample], None, of_targets)
        return Pick(tokens[sample], _logprobs(scores, slice(sample, sample + 1), 1, self.token_top)[0], of_targets)


def _logprobs(scores: Scores, samples: slice, which: int, top: int) -> tuple[Logprobs, ...]:
    rows = zip(*(tensor[samples, which, : 1 + top].tolist() for tensor in scores), strict=True)
    return tuple(
        Logprobs(chosen, tuple(zip(tokens, logprobs, strict=True)), rank)
        for (chosen, *logprobs), (rank, *tokens) in rows
    )


def _with_sampling(scored: Settings, chunk: Chunk, sampling: Sampling, position: int, vocab: int) -> Settings:
    greedy = sampling.temperature < _GREEDY_BELOW_TEMPERATURE
    return Settings(
        target=scored.target,
        target_top=scored.target_top,
        token_top=-1 if sampling.top_logprobs is None else sampling.top_logprobs,
        picks=1,
        seat=NO_SEAT if chunk.drafts else chunk.seat,
        noise_key=0 if greedy else _signed(noise_key(sampling.seed, sampling.choice, position)),
        gain=0.0 if greedy else max(math.log2(math.e) / sampling.temperature, 1e-30),
        top_k=sampling.top_k if sampling.top_k < vocab else 0,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
    )


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


def _edits(steer: Steer, sampling: Sampling, vocab: int) -> bytes:
    """In the layout that `sampling.edit` reads."""
    biases = biases_of(sampling)
    if banned := [*set(steer.banned)]:  # A token is listed once, since the kernel edits them side by side.
        biases = np.hstack([biases[:, ~np.isin(biases[0], banned)], [banned, [-math.inf] * len(banned)]])
    counts, mask = steer.counts or {}, b"" if steer.allowed is None else steer.allowed[: -(-vocab // 8)]
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    header = -1 if steer.allowed is None else len(mask), biases.shape[1], len(counts), *penalties, steer.rivals
    numbers = np.concatenate([header, *biases, [*counts, *counts.values()]], dtype=np.float64)
    return numbers.tobytes() + mask + bytes(-len(mask) % 8)
