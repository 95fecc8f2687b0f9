"""Records a model's operations as launches of Triton kernels, and replays them for each step."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from greenroom.kernels import device as devices
from greenroom.kernels.checks import require
from greenroom.kernels.device import Picks
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import Activation, KVPages, PackedMatrix
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton import attention, matmul, rope, rowwise
from greenroom.kernels.triton.adapters import Adapters
from greenroom.kernels.triton.chips import INTERPRETER, Chip, chip_of
from greenroom.kernels.triton.experts import Experts
from greenroom.kernels.triton.inputs import Layout
from greenroom.kernels.triton.latent import Latent
from greenroom.kernels.triton.patching import Patcher
from greenroom.kernels.triton.ranks import Ranks
from greenroom.kernels.triton.recorder import Recorder
from greenroom.kernels.triton.recurrent import Recurrent
from greenroom.kernels.triton.replay import Graphs, OneByOne
from greenroom.kernels.triton.sampler import Sampler
from greenroom.kernels.triton.sizes import Rows, Size


class Program(devices.Program):
    """A `chip` other than the device's own is for compiling only."""

    def __init__(
        self,
        limits: StepLimits,
        device: torch.device,
        dtype: torch.dtype,
        progress: memoryview,
        chip: Chip | None = None,
        peers: Peers | None = None,
    ) -> None:
        self.recorder = Recorder(limits, device, dtype, chip or chip_of(device))
        require(self.recorder.chip != INTERPRETER or dtype != torch.bfloat16, "Triton's interpreter has no bfloat16")
        self.adapters: Adapters = Adapters(self.recorder)
        self.sampler = Sampler(self.recorder, self.adapters)
        self.experts: Experts = Experts(self.recorder, self.adapters)
        self.latent = Latent(self.recorder, self.adapters)
        self.recurrent = Recurrent(self.recorder)
        self.ranks: Ranks = Ranks(self, self.recorder, self.experts, self.sampler, peers)
        self._limits = limits
        self._progress = ctypes.c_uint64.from_buffer(progress)
        self._replay: OneByOne | Graphs = OneByOne(self.recorder.launches, device, self._progress)

    def prepare(self) -> None:
        self.adapters.reserve()
        if self.recorder.device.type == "cuda":
            self.capture_graphs()

    def capture_graphs(self) -> None:
        graphs = Graphs(self.recorder.device, self._progress)
        for size, launches in self.recorder.launches.items():
            self.recorder.inputs.upload(Layout([]), size)
            graphs.capture(size, launches)
        self._replay = graphs

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        layout, size = self.upload(chunks)
        self._replay.start(size)
        nothing: Picks = [None] * len(chunks)
        read = nothing.copy if self.ranks.sends else self.sampler.fetch(layout)
        wait = self._replay.mark(size)

        def collect() -> Picks:
            wait()
            return read()

        return collect

    def upload(self, chunks: Sequence[Chunk]) -> tuple[Layout, Size]:
        self._limits.check(chunks)
        layout = Layout(chunks)
        needed = self.ranks.agree(layout.size)
        size = next(size for size in self.recorder.sizes if size.holds(needed))
        self.recorder.inputs.upload(layout, size)
        return layout, size

    def embed(self, table: PackedMatrix, scale: float = 1.0) -> Tensor:
        self._limits.vocab_size = min(self._limits.vocab_size, table.outputs)
        return rowwise.embed(self.recorder, table, self.recorder.inputs.tokens, scale)

    def embed_positions(self, table: PackedMatrix) -> Tensor:
        self._limits.positions = min(self._limits.positions, table.outputs)
        return rowwise.embed(self.recorder, table, self.recorder.inputs.positions, 1.0)

    def given(self, width: int, *, exact: bool = False) -> Tensor:
        """The host's copies and the steps share one stream, so a copy can't overtake a step that is under way."""
        dtype = torch.float32 if exact else self.recorder.dtype
        return torch.zeros((self._limits.tokens, width), dtype=dtype, device=self.recorder.device)

    def matmul(
        self, x: Tensor, weight: PackedMatrix, bias: Tensor | None = None, *, add_to: Tensor | None = None
    ) -> Tensor:
        out = self.recorder.new(self.recorder.rows_of(x), weight.outputs) if add_to is None else add_to
        matmul.matmul(self.recorder, x, weight, bias, out, add=add_to is not None)
        Patcher(self.adapters, x, weight).add(out)
        return out

    def rms_norm(
        self, x: Tensor, weight: Tensor | None, epsilon: float, *, span: int | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        return rowwise.norm(self.recorder, x, weight, None, epsilon, span or x.shape[-1], add_to, centered=False)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        return rowwise.norm(self.recorder, x, weight, bias, epsilon, x.shape[-1], None, centered=True)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        return rowwise.activate(self.recorder, x, kind, times)

    def add(self, x: Tensor, y: Tensor | float) -> Tensor:
        return rowwise.combine(self.recorder, x, y, multiply=False)

    def multiply(self, x: Tensor, y: Tensor | float) -> Tensor:
        return rowwise.combine(self.recorder, x, y, multiply=True)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return rowwise.concatenate(self.recorder, parts)

    def scale_by_position(self, x: Tensor, period: int, factor: float) -> Tensor:
        return rowwise.scale_by_position(self.recorder, x, period, factor)

    def rope_angles(self, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        return rope.rope_angles(self.recorder, frequencies, scale)

    def rope(self, x: Tensor, angles: Tensor, head_dim: int) -> None:
        rope.rope(self.recorder, x, angles, head_dim)

    def rope_and_store(
        self, queries: Tensor, keys: Tensor, values: Tensor, angles: Tensor | None, cache: KVPages
    ) -> None:
        rope.rope_and_store(self.recorder, queries, keys, values, angles, cache)

    def attend(
        self,
        queries: Tensor,
        cache: KVPages,
        scale: float,
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return attention.attend(self.recorder, queries, cache, scale, softcap, sinks)

    def keep_sampled(self, x: Tensor) -> Tensor:
        source = self.recorder.tokens(x).data
        return rowwise.gather(self.recorder, source, self.recorder.inputs.sampled_rows, Rows.SAMPLES)

    def sample(self, x: Tensor, head: PackedMatrix, bias: Tensor | None = None, softcap: float | None = None) -> None:
        self._limits.vocab_size = min(self._limits.vocab_size, head.outputs)
        self.sampler.record(x, head, bias, softcap)

    def guess(self, x: Tensor, head: PackedMatrix, token_ids: Tensor | None = None) -> None:
        self._limits.guesses = True
        self.sampler.record(x, head, None, None, token_ids)
