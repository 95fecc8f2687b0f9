"""Act-order. Inputs are put in a matrix's order before its matmul, whose loads can then stay wide."""

import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.triton.packing import Matrix
from greenroom.kernels.triton.recorder import Activations, Recorder
from greenroom.kernels.triton.sizes import Rows

_COLUMNS = 1024


def ordered_for(recorder: Recorder, x: Tensor, rows: Rows, weight: Matrix) -> Activations:
    source = recorder.activations(x, rows, weight.inputs)
    if weight.order is None:
        return source
    out = recorder.activations(recorder.new(rows, weight.inputs), rows)
    _launch(recorder, rows, source, out.data, weight.order, 0, None, top=1, row_choices=1)
    return out


def ordered_for_experts(
    recorder: Recorder, x: Tensor, rows: Rows, experts: Activations, order: Tensor, order_stride: int, row_choices: int
) -> Tensor:
    """A row for each choice, in its own expert's order. So many choices share each row of `x`."""
    top, source = experts.stride, Activations(x, x.stride(0), experts.rows)
    out = recorder.scratch((len(experts.data) * top, len(order)), x.dtype)
    _launch(recorder, rows, source, out, order, order_stride, experts.data, top=top, row_choices=row_choices)
    return out


def _launch(
    recorder: Recorder,
    rows: Rows,
    x: Activations,
    out: Tensor,
    order: Tensor,
    order_stride: int,
    experts: Tensor | None,
    *,
    top: int,
    row_choices: int,
) -> None:
    recorder.launch(
        _reorder,
        lambda size: (size.of(rows) * (len(out) // recorder.limits.tokens), triton.cdiv(len(order), _COLUMNS)),
        *(x, out, order, order_stride, experts, len(order)),
        TOP=top,
        ROW_CHOICES=row_choices,
        COLUMNS=_COLUMNS,
    )


@triton.jit
def _reorder(
    x, out, order, order_stride, experts, width, TOP: tl.constexpr, ROW_CHOICES: tl.constexpr, COLUMNS: tl.constexpr
):
    choice, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if choice < tl.load(x.rows) * TOP:
        start = 0 if experts is None else tl.maximum(tl.load(experts + choice), 0).to(tl.int64) * order_stride
        source = tl.load(order + start + column, column < width, 0)
        tl.store(
            out + choice * width + column, tl.load(x.data + choice // ROW_CHOICES * x.stride + source), column < width
        )
