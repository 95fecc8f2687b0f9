"""What a model's code runs on: a rehearsal, or the kernels.

The code sees a step as one sequence, whose rows are all the step's tokens, each with its own position. That is right
for everything but attention, which the stage does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

# torch's elementwise loops take two vectors at a time, and do what is left by other arithmetic. Whatever a row's
# width, this many rows leave nothing over. On a GPU, fewer rows would be reduced in another order.
ROW_MULTIPLE = 32


class Unsupported(Exception):
    """Why the fallback can't run a model."""


class Handle(NamedTuple):
    """Names a matrix of [outputs, inputs] among the model's parameters."""

    parameter: str
    transposed: bool


@dataclass
class Mask:
    """Goes to the attention layers in place of a tensor."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # Of batch, head, query position and key position.
    window: int | None

    @classmethod
    def __torch_function__(cls, *call: object) -> NoReturn:
        raise Unsupported("it applies or changes its attention mask itself, outside transformers' attention interface")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.__torch_function__()


class AttentionCall(NamedTuple):
    queries: Tensor  # [row, head, dim], as are the next two.
    keys: Tensor
    values: Tensor
    mask: object
    causal: bool
    arguments: dict[str, Any]

    @property
    def sinks(self) -> Tensor | None:
        return self.arguments.get("s_aux")


class Stage(ABC):
    """One forward pass. Tensors have a row for each token, and then the padding, which repeats the last."""

    def __init__(self, tokens: Sequence[int], positions: Sequence[int], device: torch.device) -> None:
        self.rows = len(tokens)
        self.tokens, self._positions = (padded(torch.tensor(x, device=device)) for x in (tokens, positions))

    @abstractmethod
    def multiply(self, x: Tensor, matrix: Handle, bias: Tensor | None) -> Tensor:
        """`x @ matrix.T + bias`."""

    @abstractmethod
    def look_up(self, ids: Tensor, table: Handle) -> Tensor:
        """The table's row for each id."""

    @abstractmethod
    def attend(self, call: AttentionCall) -> Tensor:
        """[row, head, dim]."""

    @abstractmethod
    def mix_experts(self, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """What one of transformers' modules of experts computes, given its router's choice."""

    def play(self, model: Any, **arguments: Any) -> Any:
        tokens, positions = self.tokens[None], self._positions[None]
        # With no mask, transformers would search the positions for the starts of sequences.
        usual = {"position_ids": positions, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        with self._made_current(), one_thread(), torch.no_grad():
            return model(input_ids=tokens, **usual | arguments)

    @contextmanager
    def _made_current(self) -> Iterator[None]:
        previous = current_stage.set(self)
        try:
            yield
        finally:
            current_stage.reset(previous)


current_stage: ContextVar[Stage] = ContextVar("current_stage")


def padded(x: Tensor) -> Tensor:
    """A copy, with the last row repeated up to a multiple of ROW_MULTIPLE."""
    return torch.cat([x, x[-1:].expand(-len(x) % ROW_MULTIPLE, *x.shape[1:])])


@contextmanager
def one_thread() -> Iterator[None]:
    """torch's threads would cut a loop at places that depend on its length, and compete with ours."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
