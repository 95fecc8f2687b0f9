"""The layout of coded weights, which `expansion.py` reads. All of it is 32-bit words, the least that a GPU loads ahead.

    codes       [output, line, word]   A line is 64 bytes.
    headers     [word, output]         A group's scale, with its zero point in the upper half. Without zero points, the
                                       groups of a line may share a word. One scale for a whole row joins the row's.
    zeros       [group, output]        In the upper half too, if the scale fills its header.
    row scales  [output]
    order       [input]                If the coding has one.

A tensor core's thread multiplies inputs 2t and 2t + 1 of every 8, where t is 0 to 3. So a line has four words of thread
0's codes, then thread 1's, and so on. The two of a pair lie 16 bits apart, where one shift and one mask extract both.
Each run of 16 inputs takes the same place in 8 words, which also suits sm_80, where a thread has 4 inputs of the 16.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from greenroom.kernels.operations.codes import ELEMENT_BITS, CodedRows, Coding

LINE_WORDS = 16  # Sections start at lines too, as Triton makes wide loads only at offsets that are multiples of 16.

_SCALE_BITS = {"e4m3": 8, "e8m0": 8, "float16": 16, "bfloat16": 16, "float32": 32}
_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Coded(NamedTuple):
    """What a kernel needs to know of a coded matrix, beside its first word."""

    element: tl.constexpr
    bits: tl.constexpr
    line_inputs: tl.constexpr
    group: tl.constexpr
    header_groups: tl.constexpr
    scale: tl.constexpr  # "row" if the headers have none.
    zero_points: tl.constexpr
    outputs: int
    inputs: int
    headers_at: int
    zeros_at: int
    row_scales_at: int


class Layout:
    def __init__(self, outputs: int, inputs: int, coding: Coding) -> None:
        coding.check(inputs)
        self.outputs, self.inputs, self.coding = outputs, inputs, coding
        self._bits = ELEMENT_BITS[coding.element]
        self._line_inputs = 32 * LINE_WORDS // self._bits
        groups, self._header_groups = coding.groups(inputs), 1
        self._scale = coding.scale if groups > 1 else "row"
        if groups > 1 and not coding.zero_points and self._line_inputs % coding.group == 0:
            self._header_groups = min(self._line_inputs // coding.group, 32 // _SCALE_BITS[coding.scale])
        self.size_words = 0
        self._codes = self._section(outputs, triton.cdiv(inputs, self._line_inputs) * LINE_WORDS)
        self._headers = self._section(triton.cdiv(groups, self._header_groups), outputs)
        self._zeros = self._section(groups if coding.zero_points and self._scale == "float32" else 0, outputs)
        self._row_scales = self._section(outputs)
        self._order = self._section(inputs if coding.reordered else 0)

    @property
    def coded(self) -> Coded:
        element, group, _, zero_points, _ = self.coding
        group = 2**30 if self._scale == "row" else group
        constants = element, self._bits, self._line_inputs, group, self._header_groups, self._scale, zero_points
        starts = self._headers.start, self._zeros.start, self._row_scales.start
        return Coded._make((*map(tl.constexpr, constants), self.outputs, self.inputs, *starts))

    def order(self, words: Tensor) -> Tensor | None:
        return self._order.of(words) if self.coding.reordered else None

    def pack(self, rows: CodedRows, words: Tensor, first_output: int) -> None:
        """The work is done where the words are."""
        rows.check(self.coding, self.inputs)
        place, scales = slice(first_output, first_output + len(rows.codes)), rows.scales.to(words.device)
        self._codes.of(words)[place] = self._lines(rows.codes.to(words.device))
        headers = _scale_bits(scales, self._scale)
        if rows.zeros is not None:
            zeros = rows.zeros.to(words.device, torch.int32) << 16
            if self._scale == "float32":
                self._zeros.of(words)[:, place] = zeros.T
            else:
                headers |= zeros
        self._headers.of(words)[:, place] = _joined(headers, self._header_groups).T
        row_scales = scales.new_ones(len(scales)) if rows.row_scales is None else rows.row_scales.to(words.device)
        row_scales = row_scales * scales[:, 0] if self._scale == "row" else row_scales
        self._row_scales.of(words).view(torch.float32)[place] = row_scales

    def _lines(self, codes: Tensor) -> Tensor:
        lines = pad(codes, (0, -self.inputs % self._line_inputs))
        # A line's inputs are [far word, place in a half, near word, thread, half].
        # Its codes are [thread, near word, far word, half, place in it].
        ordered = lines.reshape(len(codes), -1, 2, 16 // self._bits, 2, 4, 2).permute(0, 1, 5, 4, 2, 6, 3).flatten(1)
        return (ordered[:, ::2] | ordered[:, 1::2] << 4 if self._bits == 4 else ordered).view(torch.int32)

    def _section(self, *shape: int) -> "_Section":
        section = _Section(self.size_words, torch.Size(shape))
        self.size_words += triton.cdiv(section.shape.numel(), LINE_WORDS) * LINE_WORDS
        return section


class _Section(NamedTuple):
    start: int
    shape: torch.Size

    def of(self, words: Tensor) -> Tensor:
        return words[self.start : self.start + self.shape.numel()].view(self.shape)


def _scale_bits(scales: Tensor, kind: str) -> Tensor:
    match kind:
        case "row":
            return torch.zeros_like(scales, dtype=torch.int32)
        case "float32":
            return scales.view(torch.int32)
        case "e8m0":
            return scales.view(torch.int32) >> 23
        case "e4m3":
            return scales.to(torch.float8_e4m3fn).view(torch.uint8).int()
    return scales.to(_HALVES[kind]).view(torch.int16).int() & 0xFFFF


def _joined(items: Tensor, count: int) -> Tensor:
    """So many neighbours share each word equally, the first in its lowest bits."""
    shifts = torch.arange(0, 32, 32 // count, dtype=torch.int32, device=items.device)
    return (pad(items, (0, -items.shape[1] % count)).reshape(len(items), -1, count) << shifts).sum(2, dtype=torch.int32)
