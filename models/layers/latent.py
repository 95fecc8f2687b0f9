"""Multi-head latent attention, as DeepSeek has it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from greenroom.kernels.operations import Operations
from greenroom.kernels.operations.latent import rows_per_head
from greenroom.models.cache import Cache
from greenroom.models.config import Count, SmallCount
from greenroom.models.errors import ModelError
from greenroom.models.layers.linear import Linear
from greenroom.models.layers.norms import RmsNorm
from greenroom.models.layers.protocols import Shared
from greenroom.models.layers.standard import StandardConfig
from greenroom.models.parts import Part
from greenroom.models.rope import yarn_magnitude
from greenroom.models.share import Cut
from greenroom.models.weights import Matrix, Weights

_INNER_NORM_EPSILON = 1e-6  # These two norms ignore rms_norm_eps.


class LatentConfig(StandardConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    q_lora_rank: Count | None = 1536
    kv_lora_rank: SmallCount = 512
    qk_nope_head_dim: SmallCount = 128
    qk_rope_head_dim: SmallCount = 64
    v_head_dim: SmallCount = 128
    rope_interleave: bool = True

    @property
    def attention_scale(self) -> float:
        """YaRN's lengthening applies to all of a query and a key, and not only to the part that turns."""
        rope = self.scaling()
        magnitude = yarn_magnitude(rope.factor or 1, rope.mscale_all_dim) if rope.rope_type != "default" else 1.0
        return float(magnitude**2 * (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5)

    def rotary_last(self, rows: Tensor, *, heads: int) -> Tensor:
        """Moves the rows that turn from the end of each head to the end of all, paired as RoPE's kernels pair them."""
        plain, rotary = torch.unflatten(rows, 0, (heads, -1)).tensor_split([-self.qk_rope_head_dim], 1)
        rotary = torch.cat([rotary[:, ::2], rotary[:, 1::2]], 1) if self.rope_interleave else rotary
        return torch.cat([plain.flatten(0, 1), rotary.flatten(0, 1)])


class HeadMatrices(Matrix):
    """The keys' or the values' half of kv_b_proj. The keys' half is transposed, as it is applied to the queries."""

    def __init__(self, config: LatentConfig, weights: Weights, name: str, heads: Cut, *, of_keys: bool) -> None:
        rank, key_dim = config.kv_lora_rank, config.qk_nope_head_dim
        self.outputs, inputs = (rank, key_dim) if of_keys else (config.v_head_dim, rank)
        head_rows = rows_per_head(self.outputs)

        def view(stored: Tensor) -> Tensor:
            keys, values = torch.unflatten(stored, 0, (heads, -1)).tensor_split([key_dim], 1)
            return torch.nn.functional.pad(keys.mT if of_keys else values, (0, 0, 0, head_rows - self.outputs))

        self._heads, self._key_dim, self._of_keys = heads, key_dim, of_keys
        shape = heads * (key_dim + config.v_head_dim), rank
        part = Part(f"{name}.kv_b_proj.weight", shape, view=view, rows=heads * head_rows)
        super().__init__(weights, [part], inputs, least_bits=8, cut=heads.times(head_rows))

    def __call__(self, ops: Operations, x: Tensor) -> Tensor:
        return ops.latent.project_heads(x, self.packed, self.outputs)

    def split_factors(self, down: Tensor, up: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """For kv_b_proj's gain of `up @ down`: each head's first row, and the factors of what that head gains."""
        transposed_down = down.T.contiguous()
        for head, rows in enumerate(up.chunk(self._heads)):
            keys, values = rows.tensor_split([self._key_dim])
            factors = (keys.T, transposed_down) if self._of_keys else (down, values)
            yield head * rows_per_head(self.outputs), *factors


class LatentAttention:
    def __init__(self, config: LatentConfig, weights: Weights, name: str, cache: Cache, layer: int) -> None:
        heads, rank, rotary_dim = config.num_attention_heads, config.kv_lora_rank, config.qk_rope_head_dim
        if config.kv_heads != heads:
            raise ModelError(f"latent attention needs num_key_value_heads to be {heads}, not {config.kv_heads}")
        heads, _ = weights.share.heads(heads, heads)  # Every slice makes and keeps all the latents.
        self.rank, self.rotary_dim, self.scale = rank, rotary_dim, config.attention_scale
        self.rope = config.rope(head_dim=rotary_dim)
        self.room = cache.latents(layer, rank, rotary_dim)

        def projection(suffix: str, heads: Cut, plain_dim: int, inputs: int, *, bias: bool) -> Linear:
            widths = [heads.times(plain_dim), heads.times(rotary_dim)]
            reorder = partial(config.rotary_last, heads=heads)
            stored, reorders = {f"{name}.{suffix}": sum(widths)}, {f"{name}.{suffix}": reorder}
            return Linear(weights, stored, inputs, bias=bias, least_bits=8, widths=widths, reorder=reorders)

        width, bias, query_rank = config.hidden_size, config.attention_bias, config.q_lora_rank
        self.narrowing: tuple[Linear, RmsNorm] | None = None
        if query_rank:
            down = Linear(weights, {f"{name}.q_a_proj": query_rank}, width, bias=bias, least_bits=8)
            self.narrowing = down, RmsNorm(weights, f"{name}.q_a_layernorm", query_rank, _INNER_NORM_EPSILON)
        suffix = "q_b_proj" if query_rank else "q_proj"
        self.queries = projection(suffix, heads, config.qk_nope_head_dim, query_rank or width, bias=False)
        self.latents = projection("kv_a_proj_with_mqa", Cut.of(1), rank, width, bias=bias)
        self.latent_norm = RmsNorm(weights, f"{name}.kv_a_layernorm", rank, _INNER_NORM_EPSILON)
        self.to_latents = HeadMatrices(config, weights, name, heads, of_keys=True)
        self.to_values = HeadMatrices(config, weights, name, heads, of_keys=False)
        self.to_hidden = Linear(weights, {f"{name}.o_proj": width}, heads.times(config.v_head_dim), bias=bias)

    def __call__(self, ops: Operations, x: Tensor, shared: Shared) -> Tensor:
        latents, keys = self.latents.each(ops, x)
        for step in self.narrowing or ():
            x = step(ops, x)
        queries, rotary_queries = self.queries.each(ops, x)
        for rotary in keys, rotary_queries:
            ops.rope(rotary, shared(self.rope), self.rotary_dim)
        pages = self.room.pages
        ops.latent.store(self.latent_norm(ops, latents), keys, pages)
        return ops.latent.attend(self.to_latents(ops, queries), rotary_queries, pages, self.scale)

    def output(self, ops: Operations, x: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        return self.to_hidden(ops, self.to_values(ops, x), add_to=add_to)
