"""What operations take, other than plain tensors."""

from typing import Literal, NamedTuple

from torch import Tensor

from greenroom.kernels.operations.codes import Coding
from greenroom.messages.model import AttentionKind, KVCoding, Precision, Quantization

WeightFormat = Precision | Quantization | Coding
Activation = Literal["silu", "gelu_tanh", "gelu", "relu", "relu2", "sigmoid"]


class PackedMatrix(NamedTuple):
    """A weight of [outputs, inputs], in the layout that its device reads fastest."""

    data: Tensor  # Bytes.
    outputs: int
    inputs: int
    format: WeightFormat


class KVPages(NamedTuple):
    """One layer's keys and values."""

    data: Tensor  # [page, head, elements]. The order of a head's elements is the device's own.
    group: int  # Which of a chunk's page tables leads to them.
    head_dim: int
    kind: AttentionKind = "full"
    window: int = 0  # In tokens, for all kinds but full.
    coding: KVCoding | None = None  # With one, the elements are bytes: `vector_bytes` for each key and each value.
