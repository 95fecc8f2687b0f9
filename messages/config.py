"""What the operator chose."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from greenroom.messages.base import Value
from greenroom.messages.kv_events import KvEventsConfig
from greenroom.messages.layout import MAX_RANKS, Layout
from greenroom.messages.model import KVCoding, Quantization
from greenroom.messages.speculation import Speculation
from greenroom.messages.tiers import ReplicaRole

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# vLLM's names for the formats of checkpoints that are already quantized, which need no flag.
_StoredFormat = Literal[
    "awq", "awq_marlin", "gptq", "gptq_marlin", "fp8", "compressed-tensors", "mxfp4", "modelopt", "modelopt_fp4"
]
QuantizationFlag = Literal[Quantization, _StoredFormat]
EvictionPolicy = Literal["lru", "lfu", "priority"]
RoutingPolicy = Literal["cache_aware", "least_loaded", "round_robin"]
KvTransportName = Literal["shm", "tcp"]
MAX_REPLICAS = 64  # On one machine.
MAX_PLACED_REPLICAS = 1024  # On Ray.
KEY_VARIABLES = ("GREENROOM_API_KEY", "VLLM_API_KEY")
# The options that are the server's, and so the same for all its models.
SERVER_WIDE = (
    "host",
    "port",
    "allowed_media_domains",
    "memory_budget_bytes",
    "load_timeout",
    "api_key",
    "api_key_file",
    "rate_limit_requests",
    "rate_limit_tokens",
    "max_num_queued_reqs",
    "max_buffered_bytes",
    "request_timeout",
    "client_timeout",
    "allowed_origins",
    "allow_chaos",
    "ssl_certfile",
    "ssl_keyfile",
    "shutdown_timeout",
    "hang_timeout",
    "ray_address",
    "cluster_key_file",
    "orphan_timeout",
    "record",
    "log_level",
    "log_format",
    "otlp_traces_endpoint",
)


class Options(Value, frozen=True):
    """The one source of `greenroom serve`'s flags and of their reference page. Each model has its own."""

    model: Annotated[str, Meta(description="A Hugging Face name or a checkpoint folder, or several.")] = DEFAULT_MODEL
    revision: Annotated[str | None, Meta(description="The hub branch, tag or commit to download.")] = None
    served_model_name: Annotated[str | None, Meta(description="The name clients ask for. Default: MODEL.")] = None
    host: Annotated[str, Meta(description="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="The port to listen on. 0 picks a free one.")] = 8000
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        Meta(description="cuda takes the visible GPUs in order, ROCm's too. auto is cuda if torch finds one."),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Meta(
            description="Precision of the weights and the KV cache. auto follows the checkpoint. float16 needs a GPU."
        ),
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "dummy"], Meta(description="dummy reads no weights, and runs the config with random ones.")
    ] = "auto"
    trust_remote_code: Annotated[
        bool, Meta(description="Run the Python files that the checkpoint names for its model, config or tokenizer.")
    ] = False
    quantization: Annotated[
        QuantizationFlag | None,
        Meta(description="Quantize the weights while loading: lossless, int8 or int4. The others only check a format."),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3", "int8", "nvfp4"],
        Meta(description="Quantize the KV cache, to hold more tokens. auto follows --dtype. fp8_e4m3 is fp8."),
    ] = "auto"
    max_model_len: Annotated[
        Annotated[int, Meta(ge=16)] | None,
        Meta(description="Tokens in one prompt and its answer. Default: the model's context length."),
    ] = None
    max_num_seqs: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(description="Sequences that run at once. Default: 64, or 256 on a GPU."),
    ] = None
    max_num_batched_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 17)] | None,
        Meta(description="Tokens in one step. Default: 64 a thread, from 128 to 2048, or 4096 on a GPU."),
    ] = None
    max_num_encoder_input_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 20)] | None,
        Meta(description="Patches of images or audio that one step encodes. Default: as many as its tokens."),
    ] = None
    encoder_cache_bytes: Annotated[
        int, Meta(ge=0, le=1 << 60, description="Size of the cache of encoded images and audio.")
    ] = 128 << 20
    allowed_media_domains: Annotated[
        tuple[str, ...], Meta(description="A host that media URLs may name. Repeat it for more. Default: none.")
    ] = ()
    kv_cache_memory_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 60)] | None,
        Meta(description="Size of the KV cache, such as 512M or 4G. Default on a CPU: half of what the weights leave."),
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1, description="The share of a GPU's memory to use. The KV cache gets what is left of it.")
    ] = 0.9
    memory_budget_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 60)] | None,
        Meta(description="The memory that all loaded models share. Default: all that is available."),
    ] = None
    lazy_load: Annotated[
        bool, Meta(description="Load a model at its first request, and unload it when another needs the room.")
    ] = False
    idle_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=1e9)] | None,
        Meta(description="Seconds with no request after which a model is unloaded, or sooner if room is needed."),
    ] = None
    load_timeout: Annotated[
        float, Meta(gt=0, le=1e9, description="Seconds that a request waits for its model to load, and for room.")
    ] = 300.0
    kv_offloading_size: Annotated[
        Annotated[float, Meta(ge=0, le=1 << 20)] | None,
        Meta(description="GiB of host memory that keeps pages after the device has evicted them. Default: none."),
    ] = None
    kv_disk_folder: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="A folder that keeps cached pages, for after their eviction or a restart."),
    ] = None
    kv_disk_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 60)] | None, Meta(description="The most to keep there. Default: 16G.")
    ] = None
    cache_eviction_policy: Annotated[
        EvictionPolicy, Meta(description="Which cached pages go first: lru, lfu, or by their requests' priority.")
    ] = "lru"
    cache_retention_share: Annotated[
        float, Meta(ge=0, le=1, description="The share of the KV cache that clients may ask to have evicted last.")
    ] = 0.5
    kv_events_config: Annotated[
        KvEventsConfig | None,
        Meta(description="Where to publish KV events for routers, as JSON. They hold prompts. Default: off."),
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(description="Compute threads of each executor. Default: they share the cores that the server may use."),
    ] = None
    tensor_parallel_size: Annotated[
        int, Meta(ge=1, le=MAX_RANKS, description="Devices that each hold a slice of every layer.")
    ] = 1
    pipeline_parallel_size: Annotated[
        int, Meta(ge=1, le=MAX_RANKS, description="Stages, each of which holds a run of the layers.")
    ] = 1
    enable_expert_parallel: Annotated[
        bool, Meta(description="Deal whole experts out among a stage's devices, and among those of all replicas.")
    ] = False
    data_parallel_size: Annotated[
        int,
        Meta(ge=1, le=MAX_PLACED_REPLICAS, description="Replicas of the model, which share out the cores and memory."),
    ] = 1
    routing_policy: Annotated[
        RoutingPolicy, Meta(description="Which replica gets a request: cache_aware, least_loaded or round_robin.")
    ] = "cache_aware"
    prefill_replicas: Annotated[
        int,
        Meta(ge=0, le=MAX_PLACED_REPLICAS, description="How many replicas compute prompts for the rest to decode."),
    ] = 0
    kv_transport: Annotated[
        KvTransportName | None,
        Meta(description="How pages go from those to the rest: shm or tcp. Default: shm, or tcp between machines."),
    ] = None
    ray_address: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="Put the replicas on a Ray cluster: its head's HOST:PORT, or auto."),
    ] = None
    cluster_key_file: Annotated[
        str | None, Meta(description="A file with the replicas' key, on each node. Also GREENROOM_CLUSTER_KEY.")
    ] = None
    replica_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535 - MAX_PLACED_REPLICAS)] | None,
        Meta(description="On Ray, each replica listens on this port plus its number. Default: any free port."),
    ] = None
    orphan_timeout: Annotated[
        float, Meta(ge=1, le=1e9, description="Seconds that replicas on Ray wait after their last gateway is killed.")
    ] = 300.0
    speculative_config: Annotated[
        Speculation | None,
        Meta(description='How to draft tokens, as JSON. {"method": "none"} turns it off. Default: ngram.'),
    ] = None
    chat_template: Annotated[
        str | None, Meta(description="A Jinja file, or the template itself. Default: the checkpoint's.")
    ] = None
    tool_call_parser: Annotated[
        str | None, Meta(description="The format of tool calls. Default: what the chat template shows.")
    ] = None
    reasoning_parser: Annotated[
        str | None, Meta(description="The format of reasoning. Default: what the chat template shows.")
    ] = None
    lora_modules: Annotated[
        tuple[str, ...],
        Meta(description="LoRA adapters, each as name=path. A path is a folder or a Hugging Face name."),
    ] = ()
    lora_folder: Annotated[
        str | None, Meta(description="Let clients load adapters from within this folder, and unload any.")
    ] = None
    max_loras: Annotated[int, Meta(ge=1, le=256, description="Adapters that are in memory, and can run, at once.")] = 8
    api_key: Annotated[
        tuple[str, ...], Meta(description="A key that clients must send. Repeat it for more. Also GREENROOM_API_KEY.")
    ] = ()
    api_key_file: Annotated[str | None, Meta(description="A file with one key on each line.")] = None
    rate_limit_requests: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 60)] | None, Meta(description="Requests a minute for each key.")
    ] = None
    rate_limit_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 60)] | None,
        Meta(description="Prompt and output tokens a minute for each key."),
    ] = None
    max_num_queued_reqs: Annotated[
        int, Meta(ge=1, le=1 << 20, description="Sequences that wait or run, past which the answer is 503.")
    ] = 4096
    max_buffered_bytes: Annotated[
        int,
        Meta(ge=1 << 20, le=1 << 60, description="Size of open requests, or of unread replies, past which it is 503."),
    ] = 1 << 30
    request_timeout: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None, Meta(description="Seconds after which a request ends with a 504.")
    ] = None
    client_timeout: Annotated[
        float, Meta(gt=0, le=1e6, description="Seconds that a client may idle, or stall in sending or in reading.")
    ] = 75.0
    allowed_origins: Annotated[
        tuple[str, ...], Meta(description="An origin whose pages may call the API, or *. Repeat it for more.")
    ] = ()
    allow_chaos: Annotated[
        bool, Meta(description="Let whoever may call the API kill actors, with buttons on the web page.")
    ] = False
    ssl_certfile: Annotated[str | None, Meta(description="A PEM certificate chain, to serve HTTPS.")] = None
    ssl_keyfile: Annotated[str | None, Meta(description="Its private key, unless that is in the same file.")] = None
    shutdown_timeout: Annotated[
        float, Meta(ge=0, description="Seconds that open requests get to finish after SIGTERM.")
    ] = 20.0
    hang_timeout: Annotated[
        float, Meta(ge=1, description="Seconds with no progress after which an actor is replaced.")
    ] = 5.0
    record: Annotated[str | None, Meta(description="A folder in which to journal every message, prompts included.")] = (
        None
    )
    record_max_bytes: Annotated[
        int, Meta(ge=1 << 20, le=1 << 60, description="Size of the journal, past which its oldest part is deleted.")
    ] = 1 << 30
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="debug follows each request through the actors.")
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], Meta(description="json makes all that the server prints lines of JSON, on stderr.")
    ] = "text"
    otlp_traces_endpoint: Annotated[
        str | None, Meta(description="An OpenTelemetry collector that gets a trace of each request. Default: none.")
    ] = None

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def unloads(self) -> bool:
        return self.lazy_load or self.idle_timeout is not None

    @property
    def layout(self) -> Layout:
        replicas = self.data_parallel_size if self.enable_expert_parallel else 1
        return Layout(self.tensor_parallel_size, self.pipeline_parallel_size, replicas, self.enable_expert_parallel)

    @property
    def kv_coding(self) -> KVCoding | None:
        if self.kv_cache_dtype == "auto":
            return None
        return "fp8" if self.kv_cache_dtype == "fp8_e4m3" else self.kv_cache_dtype

    def role_of(self, index: int = 0) -> ReplicaRole | None:
        """That of one of the replicas that a server starts with. The first ones prefill."""
        if not (self.prefill_replicas or self.kv_transport):
            return None
        return "prefill" if index < self.prefill_replicas else "decode"

    def roles(self, count: int) -> list[ReplicaRole | None]:
        """Those of so many replicas, after a `scale`. As many prefill as at the start, if that leaves one to decode."""
        return [*map(self.role_of, range(count - 1)), self.role_of(self.data_parallel_size - 1)]

    def in_role(self, role: ReplicaRole | None) -> "Options":
        """The options of one cast, whose `role_of()` is this."""
        if role is None:
            return self
        return replace(self, prefill_replicas=int(role == "prefill"), kv_transport=self.kv_transport or "shm")
