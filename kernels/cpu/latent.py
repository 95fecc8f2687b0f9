"""The launchers of latent attention."""

from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.cpu import _native
from greenroom.kernels.cpu._native import Rows
from greenroom.kernels.cpu.pages import latent_pages
from greenroom.kernels.cpu.recorder import Recorder
from greenroom.kernels.operations.latent import LatentOperations, LatentPages, rows_per_head
from greenroom.kernels.operations.tensors import PackedMatrix


class Latent(LatentOperations):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def project_heads(self, x: Tensor, weight: PackedMatrix, outputs: int) -> Tensor:
        recorder, rows, heads = self._recorder, self._recorder.rows_of(x), x.shape[-1] // weight.inputs
        require(weight.outputs == heads * rows_per_head(outputs) > 0, "each head needs a matrix")
        head_bytes = len(weight.data) // heads
        out = recorder.new(rows, heads * outputs)
        recorder.native.project_heads(
            rows,
            recorder.activations(x, rows, heads * weight.inputs),
            recorder.matrix(weight._replace(data=weight.data[:head_bytes], outputs=outputs)),
            head_bytes,
            recorder.activations(out, rows),
        )
        return out

    def store(self, latents: Tensor, keys: Tensor, cache: LatentPages) -> None:
        self._recorder.native.store_latents(
            self._tokens(latents, cache.rank), self._tokens(keys, cache.rotary_dim), latent_pages(self._recorder, cache)
        )

    def attend(self, queries: Tensor, rotary_queries: Tensor, cache: LatentPages, scale: float) -> Tensor:
        require(scale > 0, "attention's scale must be positive")
        pages, heads = latent_pages(self._recorder, cache), queries.shape[-1] // cache.rank
        out = self._recorder.new(Rows.TOKENS, queries.shape[-1])
        self._recorder.native.attend_latents(
            self._tokens(queries, heads * cache.rank),
            self._tokens(rotary_queries, heads * cache.rotary_dim),
            pages,
            scale,
            self._tokens(out, heads * cache.rank),
        )
        return out

    def _tokens(self, x: Tensor, width: int) -> _native.Activations:
        return self._recorder.activations(x, Rows.TOKENS, width)
