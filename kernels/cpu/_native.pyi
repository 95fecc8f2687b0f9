"""The module built from native/. It takes memory as addresses and checks nothing: go through the launchers."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

BUILD: str
HUGE_PAGE_BYTES: int
PAGE_TOKENS: int
SLICE_ROWS: int
WAVE_VISITS: int

class Precision(enum.Enum):
    BFLOAT16 = 0
    FLOAT16 = 1
    FLOAT32 = 2
    INT8 = 3
    INT4 = 4
    LOSSLESS = 5

class Rows(enum.Enum):
    TOKENS = 0
    SAMPLES = 1

class Reach(enum.Enum):
    FULL = 0
    SLIDING = 1
    CHUNKED = 2
    CROSS = 3

class KVCoding(enum.Enum):
    NONE = 0
    FP8 = 1
    INT8 = 2
    NVFP4 = 3

class Activation(enum.Enum):
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    RELU = 3
    RELU2 = 4
    SIGMOID = 5

class Matrix:
    def __init__(self, address: int, precision: Precision, outputs: int, inputs: int, /) -> None: ...

class Element(enum.Enum):
    UINT4 = 0
    UINT8 = 1
    E2M1 = 2
    E4M3 = 3

class ScaleType(enum.Enum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    E8M0 = 3
    E4M3 = 4

class Coding:
    def __init__(
        self, element: Element, group: int, scale: ScaleType, zero_points: bool, reordered: bool, rounds_inputs: bool, /
    ) -> None: ...

class CodedRows:
    def __init__(
        self, count: int, codes_address: int, scales_address: int, zeros_address: int, row_scales_address: int, /
    ) -> None: ...

class Activations:
    def __init__(self, address: int, stride: int, width: int, /) -> None: ...

class KVPages:
    def __init__(
        self,
        address: int,
        precision: Precision,
        coding: KVCoding,
        page_stride: int,
        group: int,
        heads: int,
        head_dim: int,
        reach: Reach,
        window: int,
        /,
    ) -> None: ...

class LatentPages:
    def __init__(
        self,
        address: int,
        precision: Precision,
        coding: KVCoding,
        page_stride: int,
        group: int,
        rank: int,
        rotary_dim: int,
        /,
    ) -> None: ...

class Mapping:
    def __init__(self, fd: int, size_bytes: int, writable: bool) -> None: ...
    def array(self) -> NDArray[np.uint8]: ...
    def collapse(self, offset_bytes: int, /) -> bool: ...
    def populate(self) -> None: ...
    def close(self) -> None: ...

class Edits:
    def __init__(
        self,
        allowed: bytes | None,
        biases: bytes,
        banned: Sequence[int],
        counts: Sequence[tuple[int, int]],
        repetition_penalty: float,
        frequency_penalty: float,
        presence_penalty: float,
        rivals: int,
        /,
    ) -> None: ...

class Sampling:
    def __init__(
        self,
        seed: int,
        choice: int,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        top_logprobs: int,
        edits: Edits | None,
        /,
    ) -> None: ...

class Patch:
    def __init__(
        self,
        matrix_address: int,
        first_output: int,
        outputs: int,
        rank: int,
        inputs: int,
        scale: float,
        down_address: int,
        up_address: int,
        /,
    ) -> None: ...

class Adapter:
    def __init__(self, precision: Precision, patches: Sequence[Patch], /) -> None: ...
    @property
    def size_bytes(self) -> int: ...

class Chunk:
    def __init__(
        self,
        tokens: Sequence[int],
        start: int,
        horizons: Sequence[int],
        page_tables: Sequence[Sequence[int]],
        samplings: Sequence[Sampling],
        targets: Sequence[int],
        target_top: int,
        regime: int,
        adapter: Adapter | None,
        /,
    ) -> None: ...

class Logprobs:
    chosen: float
    top: list[tuple[int, float]]
    rank: int

class Outcome:
    token: int
    of_token: Logprobs | None
    of_target: Logprobs | None

class Routing:
    def __init__(
        self, top: int, sigmoid: bool, normalize: bool, scale: float, groups: int, top_groups: int, group_best: int, /
    ) -> None: ...

class Choices:
    def __init__(self, experts_address: int, weights_address: int, top: int, among: int, /) -> None: ...

class Projections:
    def __init__(self, first: Matrix, stride_bytes: int, bias_address: int, /) -> None: ...

class Gating:
    def __init__(self, kind: Activation, alpha: float, limit: float, /) -> None: ...

class StateSlots:
    def __init__(self, address: int, stride: int, elements: int, group: int, /) -> None: ...

class HeadScan:
    def __init__(
        self,
        values: Activations,
        steps: Activations,
        keys: Activations,
        queries: Activations,
        log_rates_address: int,
        step_bias_address: int,
        groups: int,
        state: StateSlots,
        out: Activations,
        /,
    ) -> None: ...

class OpenStep:
    def __init__(self, chunks: Sequence[Chunk], /) -> None: ...
    def outcomes(self) -> list[Outcome]: ...

class Program:
    def __init__(self, path: str, threads: int, progress_address: int, /) -> None: ...
    def run(self, chunks: Sequence[Chunk], /) -> list[Outcome]: ...
    def size(self) -> int: ...
    def run_some(self, step: OpenStep, first: int, end: int, /) -> None: ...
    def embed(self, table: Matrix, by_position: bool, scale: float, out: Activations, /) -> None: ...
    def matmul(
        self, rows: Rows, x: Activations, weight: Matrix, bias_address: int, accumulate: bool, out: Activations, /
    ) -> None: ...
    def norm(
        self,
        rows: Rows,
        x: Activations,
        span: int,
        centered: bool,
        epsilon: float,
        weight_address: int,
        bias_address: int,
        weight_size: int,
        accumulate: bool,
        out: Activations,
        /,
    ) -> None: ...
    def activate(
        self, rows: Rows, x: Activations, kind: Activation, times: Activations, out: Activations, /
    ) -> None: ...
    def combine(self, rows: Rows, x: Activations, y: Activations, multiply: bool, out: Activations, /) -> None: ...
    def position_scales(self, period: int, factor: float, out: Activations, /) -> None: ...
    def rope_angles(self, frequencies_address: int, regimes: int, scale: float, out: Activations, /) -> None: ...
    def rope(self, x: Activations, angles: Activations, head_dim: int, /) -> None: ...
    def rope_and_store(
        self, queries: Activations, keys: Activations, values: Activations, angles: Activations, cache: KVPages, /
    ) -> None: ...
    def attend(
        self,
        queries: Activations,
        cache: KVPages,
        scale: float,
        softcap: float,
        sinks_address: int,
        out: Activations,
        /,
    ) -> None: ...
    def route(
        self,
        rows: Rows,
        logits: Activations,
        routing: Routing,
        correction_address: int,
        scales_address: int,
        out: Choices,
        /,
    ) -> None: ...
    def mix_experts(
        self,
        rows: Rows,
        x: Activations,
        choices: Choices,
        gate_and_up: Projections,
        down: Projections,
        gating: Gating,
        weighs_input: bool,
        accumulate: bool,
        inner: Activations,
        results: Activations,
        out: Activations,
        /,
    ) -> None: ...
    def project_heads(
        self, rows: Rows, x: Activations, first: Matrix, head_bytes: int, out: Activations, /
    ) -> None: ...
    def store_latents(self, latents: Activations, keys: Activations, cache: LatentPages, /) -> None: ...
    def attend_latents(
        self, queries: Activations, rotary_queries: Activations, cache: LatentPages, scale: float, out: Activations, /
    ) -> None: ...
    def keep_sampled(self, x: Activations, out: Activations, /) -> None: ...
    def sample(
        self, x: Activations, head: Matrix, bias_address: int, softcap: float, logits: Activations, /
    ) -> None: ...
    def guess(self, x: Activations, head: Matrix, token_ids_address: int, logits: Activations, /) -> None: ...
    def embed_own(self, table: Matrix, first_token: int, scale: float, out: Activations, /) -> None: ...
    def compute_logits(
        self, first: int, x: Activations, head: Matrix, bias_address: int, logits: Activations, /
    ) -> None: ...
    def pick_tokens(self, first: int, logits: Activations, softcap: float, /) -> None: ...
    def project_choices(
        self,
        rows: Rows,
        pooled_rows_address: int,
        x: Activations,
        choices: Choices,
        projections: Projections,
        gates: bool,
        gating: Gating,
        weighs: bool,
        wave: Activations,
        out: Activations,
        /,
    ) -> None: ...
    def convolve(
        self, x: Activations, weight_address: int, bias_address: int, state: StateSlots, out: Activations, /
    ) -> None: ...
    def selective_scan(
        self,
        x: Activations,
        steps: Activations,
        keys: Activations,
        queries: Activations,
        log_rates_address: int,
        skip_address: int,
        state: StateSlots,
        out: Activations,
        /,
    ) -> None: ...
    def grouped_scan(self, scan: HeadScan, skip_address: int, min_step: float, max_step: float, /) -> None: ...
    def delta_rule(self, scan: HeadScan, strengths: Activations, /) -> None: ...

class Probe:
    def __init__(self, path: str, threads: int, /) -> None: ...
    def read_memory(self) -> float: ...
    def multiply_add(self) -> float: ...

def runnable_paths() -> list[str]: ...
def matrix_bytes(precision: Precision, outputs: int, inputs: int, /) -> int: ...
def pack_matrix(address: int, precision: Precision, outputs: int, target: Matrix, first_output: int, /) -> None: ...
def coded_matrix(address: int, outputs: int, inputs: int, coding: Coding, /) -> Matrix: ...
def coded_bytes(matrix: Matrix, /) -> int: ...
def pack_coded(rows: CodedRows, target: Matrix, first_output: int, /) -> None: ...
def pack_order(order_address: int, target: Matrix, /) -> None: ...
def widen_vector(address: int, precision: Precision, count: int, target_address: int, /) -> None: ...
