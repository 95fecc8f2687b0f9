"""Random routers and experts, for the tests of each device."""

from dataclasses import dataclass

import torch

from greenroom.kernels import reference
from greenroom.kernels.operations.experts import ClampedSwiglu, ExpertMlps, Projections, Routing
from greenroom.kernels.reference import experts as reference_experts


@dataclass(frozen=True)
class Style:
    routing: Routing
    experts: int
    activation: str | ClampedSwiglu = "silu"
    biased: bool = False
    corrected: bool = False
    scaled: bool = False
    weighs_input: bool = False


STYLES = {
    "mixtral": Style(Routing(2), 5),
    "jamba": Style(Routing(3, normalize=False), 11),
    "deepseek-v2": Style(Routing(3, normalize=False, scale=1.7, groups=4, top_groups=2), 12),
    "deepseek-v3": Style(Routing(4, "sigmoid", scale=2.5, groups=5, top_groups=3, group_best=2), 15, corrected=True),
    "gpt-oss": Style(Routing(3), 6, ClampedSwiglu(1.702, 0.9), biased=True),
    "llama4": Style(Routing(1, "sigmoid", normalize=False), 3, weighs_input=True),
    "gemma4": Style(Routing(7), 7, "gelu_tanh", scaled=True),
}


class Layer:
    """`pack(weight)` is the device's, and `place(vector)` puts a vector where it can read it."""

    def __init__(self, style, pack, width=37, inner=21, place=lambda vector: vector):
        count = style.experts
        self.style, self.pack, self.place = style, pack, lambda vector: None if vector is None else place(vector)
        self.router = torch.randn(count, width) / width**0.5
        self.gate_and_up = torch.randn(count, 2 * inner, width) / width**0.5
        self.down = torch.randn(count, width, inner) / inner**0.5
        self.bias = torch.randn(count) if style.biased else None
        self.biases = (torch.randn(count, 2 * inner), torch.randn(count, width)) if style.biased else None
        # Some are below zero, so that a closed group's zero would beat an open expert.
        self.correction = torch.randn(count) / 4 - 1 if style.corrected else None
        self.scales = torch.rand(count) + 0.5 if style.scaled else None

    def route(self, ops, x):
        vectors = {name: self.place(getattr(self, name)) for name in ("bias", "correction", "scales")}
        return ops.experts.route(x, self.pack(self.router), self.style.routing, **vectors)

    def mlps(self):
        stacks = map(self._projections, (self.gate_and_up, self.down), self.biases or (None, None))
        return ExpertMlps(*stacks, self.style.activation, self.style.weighs_input)

    def __call__(self, ops, x, add_to=None):
        return ops.experts.mix(x, self.route(ops, x), self.mlps(), add_to=add_to)

    def expected_choices(self, x):
        logits = reference.matmul(x, self.router, self.bias)
        return reference_experts.route(logits, self.style.routing, self.correction, self.scales)

    def expected(self, x):
        options = {"biases": self.biases, "weighs_input": self.style.weighs_input}
        choices = self.expected_choices(x)
        return reference_experts.mix(x, choices, self.gate_and_up, self.down, self.style.activation, **options)

    def _projections(self, matrices, bias):
        packed = [self.pack(matrix) for matrix in matrices]
        data = torch.nn.functional.pad(torch.stack([matrix.data for matrix in packed]), (0, 64))[:, :-64]
        return Projections(data, *packed[0][1:], None if bias is None else self.place(bias.flatten()))
