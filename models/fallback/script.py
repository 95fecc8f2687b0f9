"""What every forward pass of a model asks of us, and how each request is read from the model's own terms."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from greenroom.messages.model import AttentionKind
from greenroom.models.fallback.stage import AttentionCall, Handle, Mask, Unsupported

_IMPLEMENTED_ARGUMENTS = {"scaling", "softcap", "s_aux", "sliding_window"}
# A model hands its own arguments on to every layer, and these say nothing about attention.
_IDLE_ARGUMENTS = {"position_ids", "position_embeddings", "cache_position", "use_cache", "return_dict"}
_EXPERT_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "relu", "relu2")
_PROBE = torch.tensor([2.0**-12, 2.0**100, -80.0, -9.0, -2.0, 0.0, 0.5, 4.0, 25.0])


class AttentionLayer(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int  # Enough for both keys and values, and even.
    kind: AttentionKind
    window: int
    scale: float
    softcap: float | None
    has_sinks: bool


class ExpertLayer(NamedTuple):
    gate_and_up: Handle
    down: Handle
    top: int
    activation: str


class Head(NamedTuple):
    """The logits are `softcap * tanh(scale * (x @ matrix.T + bias) / softcap)`."""

    matrix: Handle
    has_bias: bool
    scale: float = 1.0
    softcap: float | None = None


@dataclass
class Script:
    embeddings: set[str] = field(default_factory=set)  # The tables that tokens index.
    other_tables: set[str] = field(default_factory=set)  # Such as one of positions.
    products: set[Handle] = field(default_factory=set)
    attention: list[AttentionLayer] = field(default_factory=list)  # In the order of the calls.
    experts: dict[str, ExpertLayer] = field(default_factory=dict)  # By the name of their down projection.
    head: Head | None = None


def read_attention(call: AttentionCall) -> AttentionLayer:
    given = {name for name, value in call.arguments.items() if isinstance(value, Tensor) or value}
    if unknown := given - _IMPLEMENTED_ARGUMENTS - _IDLE_ARGUMENTS:
        raise Unsupported(f"its attention takes {', '.join(sorted(unknown))}, which ours doesn't implement")
    (_, heads, key_dim), (_, kv_heads, value_dim) = call.queries.shape, call.values.shape
    head_dim = max(key_dim, value_dim)
    scale, softcap = float(call.arguments.get("scaling") or key_dim**-0.5), call.arguments.get("softcap") or None
    kind, window = _reach(call)
    return AttentionLayer(heads, kv_heads, head_dim + head_dim % 2, kind, window, scale, softcap, "s_aux" in given)


def _reach(call: AttentionCall) -> tuple[AttentionKind, int]:
    """Tries a mask's rule on the positions around its edges."""
    if call.mask is None and call.causal:
        window = call.arguments.get("sliding_window")
        return ("sliding", window) if window else ("full", 0)
    if isinstance(call.mask, Mask):
        window = call.mask.window or 0
        key = (torch.tensor([0, window, 2 * window, 1 << 24])[:, None] + torch.arange(-2, 3)).flatten().clamp_min(0)
        query, zero = key[:, None], torch.tensor(0)
        rules: dict[AttentionKind, Tensor] = {"full": key >= 0}
        if window:
            rules |= {"sliding": key > query - window, "chunked": key >= query // window * window}
        for kind, near in rules.items():
            if torch.equal(call.mask.sees(zero, zero, query, key), near & (key <= query)):
                return kind, window
    if not call.causal:
        raise Unsupported("its attention looks ahead, as an encoder's does")
    raise Unsupported("its attention has a mask or a bias of its own")


def read_experts(module: Any, top: int) -> ExpertLayer:
    if module.has_gate and not module.has_bias and not getattr(module, "has_post_expert_norm", False):
        gate = _PROBE[2:].repeat_interleave(len(_PROBE) - 2)
        up = _PROBE[2:].repeat(len(_PROBE) - 2)
        gated = module._apply_gate(torch.cat([gate, up])[None])
        for name in _EXPERT_ACTIVATIONS:
            if torch.allclose(gated, ACT2FN[name](gate) * up, rtol=1e-5, atol=1e-5):
                up_handle, down_handle = (
                    (matrix.t() if module.is_transposed else matrix).handle
                    for matrix in (module.gate_up_proj, module.down_proj)
                )
                return ExpertLayer(up_handle, down_handle, top, name)
    raise Unsupported(f"its {type(module).__name__} are not plain gated MLPs")


def check_choice(rising: Tensor, experts: int) -> None:
    """The kernels check nothing."""
    if not ((rising[:, 0] >= 0) & (rising[:, -1] < experts) & (rising.diff() > 0).all(1)).all():
        raise Unsupported("its router may choose an expert twice, or one that it doesn't have")


def probe_logits(vocab_size: int) -> Tensor:
    return _PROBE[torch.arange(vocab_size) % len(_PROBE)]


def read_head(head: Head, probe: Tensor, logits: Tensor) -> Head:
    """From the logits that a model returned when its head gave the probe."""
    if logits.shape == probe.shape:
        scale, largest = float(logits[0] / probe[0]), float(logits[1])
        softcap = largest if largest < 2**50 else None
        expected = probe * scale if softcap is None else (probe * scale / softcap).tanh() * softcap
        if scale > 0 and torch.allclose(logits, expected, rtol=1e-5, atol=1e-6):
            return head._replace(scale=scale, softcap=softcap)
    raise Unsupported("it changes its logits by more than a scale and a soft cap")
