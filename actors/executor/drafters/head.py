"""Drafting with a head that reads the model's hidden states: EAGLE-3, or a multi-token layer.

A head's KV at a position depends on the next token too, and a page is shared by its own tokens alone. So a sequence
that parts from another right at the end of a page inherits one row that was made for the other. That can make its
drafts a little worse, and nothing else.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from greenroom.actors.executor.drafters.drafter import Ask, Computed, Draft, Drafter
from greenroom.kernels.step import Chunk
from greenroom.messages.sampling import Sampling
from greenroom.models.heads.head import Mounted
from greenroom.models.runner import Runner


class _Tip(NamedTuple):
    """The last position of a sequence that the model has computed."""

    position: int
    state: Tensor


class HeadDrafter(Drafter):
    follows = True

    def __init__(self, target: Runner) -> None:
        assert target.draft and isinstance(target.draft.blueprint.model, Mounted)
        assert target.info.whole_group is not None
        self._runner, self._head, self._group = target.draft, target.draft.blueprint.model, target.info.whole_group
        self._token_ids = self._head.token_ids()
        self._tips: dict[str, _Tip] = {}

    def follow(self, computed: Sequence[Computed]) -> None:
        """Writes the head's KV from the model's own states, over whatever drafting left there.

        No chunk has a pick, so the pass ends with attention.
        """
        chunks, states, first_row = [], [], 0
        for sequence_id, chunk, kept, tokens in computed:
            if following := tokens[chunk.start + 1 : chunk.start + 1 + kept]:
                chunks.append(Chunk(following, chunk.start, [chunk.pages[self._group]], None, regime=chunk.regime))
                states.append(self._head.model_states[first_row : first_row + len(following)])
                self._tips[sequence_id] = _Tip(chunk.start + len(following) - 1, states[-1][-1].clone())
            first_row += len(chunk.tokens)
        if chunks:
            torch.cat(states, out=self._head.given_states[: sum(map(len, states))])
            self._runner.run(chunks)

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        """The first pass does each tip's row again, which writes the same bits."""
        tokens: dict[str, list[int]] = {ask.id: [] for ask in asks}
        chances: dict[str, list[float]] = {ask.id: [] for ask in asks}
        going = [(ask, tip.state) for ask in asks if (tip := self._tip_of(ask))]
        while going:
            torch.stack([state for _, state in going], out=self._head.given_states[: len(going)])
            picks = self._runner.run([self._chunk(ask, tokens[ask.id]) for ask, _ in going])
            went, going = going, []
            for (ask, _), pick, state in zip(went, picks, self._head.guessed_states[: len(went)], strict=True):
                if pick and pick.logprobs:  # It has none if its logits aren't finite.
                    tokens[ask.id].append(self._token_ids[pick.token])
                    chances[ask.id].append(math.exp(pick.logprobs.chosen))
                    if len(tokens[ask.id]) < ask.most_tokens:
                        going.append((ask, state))
        return [Draft(tokens[ask.id], chances[ask.id]) for ask in asks]

    def forget(self, sequence_id: str) -> None:
        self._tips.pop(sequence_id, None)

    def _tip_of(self, ask: Ask) -> _Tip | None:
        tip = self._tips.get(ask.id)
        return tip if tip and tip.position == len(ask.tokens) - 2 else None

    def _chunk(self, ask: Ask, drafted: Sequence[int]) -> Chunk:
        token, position = (drafted or ask.tokens)[-1], len(ask.tokens) - 2 + len(drafted)
        sampling = _for_head(ask.terms.sampling)
        return Chunk([token], position, [ask.tables[self._group]], sampling, regime=ask.terms.regime)


def _for_head(sampling: Sampling) -> Sampling:
    """The model's noise and filters, so that a like distribution gives a like pick. A bias would name other tokens."""
    return replace(sampling, logit_bias=b"", top_logprobs=0)
