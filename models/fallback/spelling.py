"""Where a checkpoint keeps each parameter: under the model's name for it, or as transformers would save it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, revert_weight_conversion

from greenroom.models.fallback.parameters import Parameter
from greenroom.models.fallback.stage import Handle, Unsupported
from greenroom.models.parts import Part, transposed


class Spelling:
    def __init__(self, model: Any, parameters: Mapping[str, Parameter]) -> None:
        self._parameters = parameters
        self._prefix = f"{model.base_model_prefix}."
        held = {name: torch.empty(x.shape, device="meta") for x in parameters.values() for name in x.names}
        saved = {id(tensor): name for name, tensor in revert_weight_conversion(model, held).items()}
        self._renamed = {name: saved[id(tensor)] for name, tensor in held.items() if id(tensor) in saved}
        converted = held.keys() - self._renamed.keys()
        if converted:
            _check_conversions(model)
        # The tensors that a parameter is stacked from.
        self._pieces = {
            name: [
                Part(piece, tuple(x.shape)) for piece, x in revert_weight_conversion(model, {name: held[name]}).items()
            ]
            for name in converted
        }

    def part(self, handle: Handle, expert: int | None = None) -> Part:
        name, parameter = handle.parameter, self._parameters[handle.parameter]
        shape, view = tuple(parameter.shape), transposed if handle.transposed else None
        first = Part(name, shape, expert, view)
        if name in self._pieces:
            pieces = self._pieces[name] if expert is None else self._pieces[name][expert :: shape[0]]
            rows, *row = first.selected_shape
            if view or sum(x.shape[0] for x in pieces) != rows or any(list(x.shape[1:]) != row for x in pieces):
                raise Unsupported(f"checkpoints keep {name} in pieces that are not its rows")
            return replace(first, otherwise=tuple(pieces))
        names = [*(self._renamed[tied] for tied in parameter.names), *parameter.names]
        part = None
        for spelled in reversed(dict.fromkeys([*names, *(x.removeprefix(self._prefix) for x in names)])):
            part = replace(first, name=spelled, otherwise=(part,) if part else ())
        return part or first


def _check_conversions(model: Any) -> None:
    """Others would move a tensor's values about, which its name and shape don't show."""
    for conversion in get_model_conversion_mapping(model):
        for operation in getattr(conversion, "operations", ()):
            if not isinstance(operation, Concatenate | MergeModulelist):
                raise Unsupported(f"transformers loads its checkpoints through {type(operation).__name__}")
