"""A request's way around the ring: gateway, tokenizer, gateway, scheduler, detokenizer, gateway."""

from typing import Any, Literal

from greenroom.messages.base import Message, Value
from greenroom.messages.sampling import Logprobs, Sampling

FinishReason = Literal["stop", "length"]


class Text(Value, frozen=True, tag=True):
    text: str
    add_special_tokens: bool = True


class TokenIds(Value, frozen=True, tag=True):
    ids: tuple[int, ...]


class Chat(Value, frozen=True, tag=True):
    """A conversation, as chat templates take it. Each `content` is a list of typed parts."""

    messages: tuple[dict[str, Any], ...]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_arguments: dict[str, Any] | None = None


Prompt = Text | TokenIds | Chat


class Settings(Value, frozen=True):
    """What the client asked for. None stands for the model's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    top_logprobs: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = ""


class Request(Message, frozen=True):
    """A protocol to the gateway's core, and on to the tokenizer: one answer is wanted. Seed and time are fixed."""

    id: str
    prompt: Prompt
    settings: Settings
    seed: int = 0
    choice: int = 0
    created_s: int = 0  # The time that chat templates see. A resumed request keeps it.
    arrived_ns: int = 0  # Its place in the queue.
    gateway: int = 0  # The epoch of the gateway that holds it.


class Stopping(Value, frozen=True):
    """Where an answer ends, and what of the ending its text shows."""

    max_tokens: int
    eos_ids: tuple[int, ...] = ()
    stop_ids: tuple[int, ...] = ()
    strings: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special: bool = True

    def reason(self, token: int, output_tokens: int) -> FinishReason | None:
        """Whether the answer ends with this token, stop strings aside."""
        if token in self.eos_ids or token in self.stop_ids:
            return "stop"
        return "length" if output_tokens >= self.max_tokens else None


class Job(Value, frozen=True):
    """A request that the model can run, with every default filled in."""

    prompt_ids: tuple[int, ...]
    sampling: Sampling
    stopping: Stopping
    cache_salt: str = ""


class Encoded(Message, frozen=True):
    """Tokenizer to gateway, in answer to a Request."""

    id: str
    job: Job


class Sequence(Message, frozen=True):
    """Gateway to scheduler: a request's whole state. A later attempt replaces an earlier one."""

    id: str
    attempt: int
    gateway: int
    arrived_ns: int
    job: Job
    output_ids: tuple[int, ...] = ()
    solo: bool = False  # Until its next token it runs in steps of its own, so that a crash has one suspect.


class Cancel(Message, frozen=True):
    """Protocol to gateway, to scheduler, to detokenizer: forget this request."""

    id: str


class Begin(Message, frozen=True):
    """Scheduler to detokenizer, ahead of an attempt's first Token."""

    id: str
    attempt: int
    gateway: int
    stopping: Stopping
    output_ids: tuple[int, ...] = ()


class Token(Message, frozen=True):
    """Scheduler to detokenizer, for each token sampled."""

    id: str
    index: int
    token: int
    logprobs: Logprobs | None = None
    cached_tokens: int = 0  # On the first token only.


class Scored(Value, frozen=True):
    token: int
    data: bytes
    logprob: float


class Delta(Message, frozen=True):
    """Detokenizer to gateway, and on to the protocol: one token, and the text that it makes certain."""

    id: str
    attempt: int
    index: int
    token: int
    text_offset: int
    text: str
    held: int = 0  # How many characters before this token's own were still held back for a stop string.
    chosen: Scored | None = None
    top: tuple[Scored, ...] = ()
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    cached_tokens: int = 0


class Failed(Message, frozen=True):
    """Towards the protocol, from the actor that ends a request with an error."""

    id: str
    kind: Literal["invalid", "internal", "unavailable"]
    reason: str
    param: str | None = None
    attempt: int = 0  # Set by the detokenizer. What the tokenizer says holds for every attempt.
