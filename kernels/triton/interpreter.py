"""Adjusts Triton's interpreter, which runs kernels on a CPU with NumPy."""

import dataclasses
from typing import Any

import numpy as np
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder


def adjust() -> None:
    # A third of its time would go to testing integers for overflow, with results that it then ignores.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    interpreter_builder.create_dot = _dot_in_order
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        """Triton 3.6 makes a loop's bound with `int` of an array, which NumPy refuses from 2.4 on."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


def _dot_in_order(left: Any, right: Any, total: Any, *_: object) -> Any:
    """Its own `tl.dot` calls BLAS, whose bits depend on where a row lies in its tile. Those of tensor cores don't."""
    columns, rows = np.moveaxis(left.data, -1, 0)[..., None], np.moveaxis(right.data, -2, 0)[..., None, :]
    products = np.multiply(columns.astype(total.data.dtype), rows.astype(total.data.dtype, order="C"), order="C")
    products[0] += total.data
    return TensorHandle(np.add.reduce(products), total.dtype.scalar)
