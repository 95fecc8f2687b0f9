"""What a model's modules hold in place of their matrices, which exist only packed, in the arena."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import functional

from greenroom.models.fallback.stage import Handle, Unsupported, current_stage


class StandIn:
    """Sends the products and look-ups that it is used in to the stage, and refuses any other use."""

    dtype = torch.float32
    requires_grad = False

    def __init__(self, handle: Handle, shape: torch.Size, device: torch.device) -> None:
        self.handle = handle
        self.shape = shape
        self.device = device

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Tensor:
        if function not in _USES:
            names = ", ".join(arg.handle.parameter for arg in args if isinstance(arg, cls)) or "a matrix"
            raise Unsupported(f"it uses {names} in torch's {function.__name__}")
        return _USES[function](*args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Unsupported(f"it uses {self.handle.parameter}.{name}")

    def __getitem__(self, index: object) -> NoReturn:
        raise Unsupported(f"it takes a slice of {self.handle.parameter}")

    def t(self) -> "StandIn":
        handle = self.handle._replace(transposed=not self.handle.transposed)
        return StandIn(handle, torch.Size(reversed(self.shape)), self.device)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def is_floating_point(self) -> bool:
        return True

    T = property(t)
    float = type = to


def _linear(x: Tensor, weight: StandIn, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    return current_stage.get().multiply(x.reshape(-1, inputs), weight.handle, bias).view(*x.shape[:-1], outputs)


def _embedding(ids: Tensor, table: StandIn, *, max_norm: float | None = None, **for_training: Any) -> Tensor:
    if max_norm is not None:
        raise Unsupported(f"{table.handle.parameter} has a max_norm")
    return current_stage.get().look_up(ids.flatten(), table.handle).view(*ids.shape, -1)


_USES: dict[Callable[..., Any], Callable[..., Tensor]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: lambda bias, x, weight: _linear(x, weight.t(), bias),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], lambda x, weight: _linear(x, weight.t())),
}
