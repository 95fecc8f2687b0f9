"""An answer as Anthropic's message, whole or as events."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from greenroom.gateway.anthropic.body import CreateMessage
from greenroom.gateway.anthropic.conversation import HOUR_S
from greenroom.gateway.anthropic.signatures import sign
from greenroom.gateway.blocks import ToolCall, blocks
from greenroom.gateway.http.resume import Ticket
from greenroom.messages.requests import Delta, Job
from greenroom.messages.structure import Content, Thought

Json = dict[str, Any]


class Reply:
    def __init__(self, body: CreateMessage, ticket: Ticket, served_name: str, job: Job) -> None:
        self._body = body
        self._ticket = ticket
        self._served_name = served_name
        self._job = job
        self._hides_thought = body.thinking.display == "omitted"
        self._deltas: list[Delta] = []
        self._opened: list[Content | Thought | ToolCall] = []  # How each of the stream's blocks began.
        self._hidden: list[str] = []

    def whole(self, deltas: Sequence[Delta]) -> Json:
        self._deltas += deltas
        return self._message([self._block(block) for block in self._shown(deltas)]) | self._ending()

    def events(self, delta: Delta) -> Iterator[Json]:
        self._deltas.append(delta)
        if delta.index == 0:  # Only the first token tells how much of the prompt was cached.
            yield {"type": "message_start", "message": self._message([])}
        for block in self._shown([delta]):
            if self._is_new(block):
                yield from self._stop_block()
                self._opened.append(block)
                yield self._block_event("start", content_block=self._empty_block(block))
            yield from self._extend_block(block)
        if delta.finish_reason:
            yield from self._stop_block()
            yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
            yield {"type": "message_stop"}

    def _shown(self, deltas: Sequence[Delta]) -> list[Content | Thought | ToolCall]:
        return blocks(deltas) if self._body.max_tokens else []

    def _is_new(self, block: Content | Thought | ToolCall) -> bool:
        if isinstance(block, ToolCall):
            return block.name is not None
        return not self._opened or type(self._opened[-1]) is not type(block)

    def _extend_block(self, block: Content | Thought | ToolCall) -> Iterator[Json]:
        match block:
            case Content():
                yield self._block_event("delta", delta={"type": "text_delta", "text": block.text})
            case Thought() if self._hides_thought:
                self._hidden.append(block.text)
            case Thought():
                yield self._block_event("delta", delta={"type": "thinking_delta", "thinking": block.text})
            case ToolCall() if block.arguments:
                yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": block.arguments})

    def _stop_block(self) -> Iterator[Json]:
        if not self._opened:
            return
        if isinstance(self._opened[-1], Thought):
            signature, self._hidden = sign("".join(self._hidden)), []
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": signature})
        yield self._block_event("stop")

    def _block_event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._opened) - 1, **fields}

    def _empty_block(self, block: Content | Thought | ToolCall) -> Json:
        match block:
            case Content():
                return {"type": "text", "text": ""}
            case Thought():
                return {"type": "thinking", "thinking": "", "signature": ""}
            case ToolCall():
                call_id = self._ticket.derive_id("toolu", block.number)
                return {"type": "tool_use", "id": call_id, "name": block.name, "input": {}}

    def _block(self, block: Content | Thought | ToolCall) -> Json:
        match block:
            case Content():
                filling: Json = {"text": block.text}
            case Thought() if self._hides_thought:
                filling = {"signature": sign(block.text)}
            case Thought():
                filling = {"thinking": block.text, "signature": sign("")}
            case ToolCall():
                filling = {"input": _input(block.arguments)}
        return self._empty_block(block) | filling

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self._ticket.nonce}",
            "type": "message",
            "role": "assistant",
            "model": self._served_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            "seed": self._ticket.seed,
            "system_fingerprint": self._ticket.fingerprint,
        }

    def _ending(self) -> Json:
        last, sequence = self._deltas[-1], None
        if last.finish_reason == "length" or not self._body.max_tokens:
            reason = "max_tokens" if len(self._deltas) >= self._body.max_tokens else "model_context_window_exceeded"
        elif isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        else:
            reason = "tool_use" if any(isinstance(block, ToolCall) for block in blocks(self._deltas)) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's three counts of input add up to the prompt."""
        cached_tokens = self._deltas[0].cached_tokens
        written_tokens, hour_tokens = (self._job.written_tokens(cached_tokens, ttl_s) for ttl_s in (0, HOUR_S))
        return {
            "input_tokens": len(self._job.prompt_ids) - cached_tokens - written_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": written_tokens,
            "cache_creation": {
                "ephemeral_5m_input_tokens": written_tokens - hour_tokens,
                "ephemeral_1h_input_tokens": hour_tokens,
            },
            "output_tokens": min(len(self._deltas), self._body.max_tokens),
        }


def _input(arguments: str) -> Json:
    """It has to be an object, even if the model was cut off or wrote something else."""
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}
