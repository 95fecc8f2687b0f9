"""The layers that families share. Building one declares its weights, and calling it issues its operations."""

from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.models.cache import KeysAndValues
from greenroom.models.errors import ModelError
from greenroom.models.weights import Matrix, Vector, Weights


class Linear:
    """One projection, or several of the same input, stacked so that they are a single matmul."""

    def __init__(
        self,
        weights: Weights,
        outputs_by_name: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        sensitive: bool = False,
    ) -> None:
        self.widths = list(outputs_by_name.values())
        matrices = {f"{name}.weight": size for name, size in outputs_by_name.items()}
        self.matrix = Matrix(weights, matrices, inputs, sensitive=sensitive)
        self.bias = Vector(weights, {f"{name}.bias": size for name, size in outputs_by_name.items()}) if bias else None

    def __call__(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        return ops.matmul(x, self.matrix.packed, self.bias.data if self.bias else None, add_to=add_to)

    def each(self, ops: Operations, x: Tensor) -> tuple[Tensor, ...]:
        """The result of each stacked projection."""
        return self(ops, x).split_with_sizes(self.widths, dim=1)


class Vocabulary(Linear):
    """A vector for each token. It serves as the embedding, as the head, or as both if they are tied."""

    def __init__(self, weights: Weights, name: str, tokens: int, width: int) -> None:
        super().__init__(weights, {name: tokens}, width, sensitive=True)

    def look_up(self, ops: Operations) -> Tensor:
        return ops.embed(self.matrix.packed)

    def sample(self, ops: Operations, x: Tensor) -> None:
        ops.sample(x, self.matrix.packed)


class RmsNorm:
    def __init__(self, weights: Weights, name: str, width: int, epsilon: float) -> None:
        self.weight = Vector(weights, {f"{name}.weight": width})
        self.epsilon = epsilon

    def __call__(self, ops: Operations, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight.data, self.epsilon)


class Attention:
    """Grouped-query attention with rotary positions. Its caller applies `output`, to the rows that it still needs."""

    def __init__(self, weights: Weights, name: str, *, kv: KeysAndValues, width: int, heads: int, bias: bool) -> None:
        if heads % kv.kv_heads:
            raise ModelError(f"{heads} attention heads can't be shared evenly among {kv.kv_heads} KV heads")
        query_width, kv_width = heads * kv.head_dim, kv.kv_heads * kv.head_dim
        projections = {f"{name}.q_proj": query_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.qkv = Linear(weights, projections, width, bias=bias, sensitive=True)
        self.output = Linear(weights, {f"{name}.o_proj": width}, query_width, bias=bias)
        self.kv = kv

    def __call__(self, ops: Operations, x: Tensor, angles: Tensor) -> Tensor:
        queries, keys, values = self.qkv.each(ops, x)
        pages = self.kv.pages
        ops.rope_and_store(queries, keys, values, angles, pages)
        return ops.attend(queries, pages, scale=pages.head_dim**-0.5)


class GatedMlp:
    def __init__(self, weights: Weights, name: str, *, width: int, inner: int, activation: str, bias: bool) -> None:
        if activation not in ("silu", "swish"):
            raise ModelError(f"the activation {activation!r} is not supported; only silu is")
        self.gate_and_up = Linear(weights, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, width, bias=bias)
        self.down = Linear(weights, {f"{name}.down_proj": width}, inner, bias=bias)

    def __call__(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        gate, up = self.gate_and_up.each(ops, x)
        return self.down(ops, ops.activate(gate, "silu", up), add_to=add_to)
