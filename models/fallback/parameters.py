"""The tensors that a model's modules expect from a checkpoint, and what we put in their places."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from greenroom.models.fallback.stage import Handle
from greenroom.models.fallback.stand_in import StandIn


class Parameter:
    """One tensor, which tying may have put in several modules. Saved buffers count too."""

    def __init__(self, name: str, tensor: Tensor, owner: nn.Module) -> None:
        self.names = [name]
        self.shape = tensor.shape
        # A norm may have a weight for each head, and experts a bias each.
        self.is_matrix = (
            isinstance(tensor, nn.Parameter)
            and sum(size > 1 for size in tensor.shape) > 1
            and "Norm" not in type(owner).__name__
            and not name.endswith("bias")
        ) or (isinstance(owner, nn.Linear | nn.Embedding) and tensor.dim() == 2)


def find_parameters(model: nn.Module) -> dict[str, Parameter]:
    """Keyed by their first names."""
    found: dict[int, Parameter] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in found:
            found[id(tensor)].names.append(name)
        elif tensor.is_floating_point() or isinstance(tensor, nn.Parameter):
            found[id(tensor)] = Parameter(name, tensor, model.get_submodule(name.rpartition(".")[0]))
    return {parameter.names[0]: parameter for parameter in found.values()}


def furnish(
    model: nn.Module, parameters: Mapping[str, Parameter], vector_of: Callable[[str], Tensor], device: torch.device
) -> None:
    """Gives the model a stand-in for each matrix, and `vector_of(name)` for each other parameter."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device))
    for first_name, parameter in parameters.items():
        value: Any
        if parameter.is_matrix:
            value = StandIn(Handle(first_name, transposed=False), parameter.shape, device)
        else:
            value = vector_of(first_name).view(parameter.shape)
        for path, _, name in (name.rpartition(".") for name in parameter.names):
            module = model.get_submodule(path)
            (module._parameters if name in module._parameters else module._buffers)[name] = value
