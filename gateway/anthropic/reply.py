"""An answer as Anthropic's message, whole or as events."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from greenroom.gateway.anthropic import shapes
from greenroom.gateway.anthropic.body import CreateMessage
from greenroom.gateway.anthropic.conversation import HOUR_S
from greenroom.gateway.anthropic.signatures import sign
from greenroom.gateway.blocks import Block, ToolCall, blocks
from greenroom.gateway.http.resume import Ticket
from greenroom.messages.base import UNREADABLE
from greenroom.messages.requests import Delta, Job
from greenroom.messages.structure import Content, Thought


class Reply:
    def __init__(self, body: CreateMessage, ticket: Ticket, served_name: str, job: Job) -> None:
        self._body = body
        self._ticket = ticket
        self._served_name = served_name
        self._job = job
        self._hides_thought = body.thinking.display == "omitted"
        self._deltas: list[Delta] = []
        self._opened: list[Block] = []  # How each of the stream's blocks began.
        self._hidden: list[str] = []

    def whole(self, deltas: Sequence[Delta]) -> shapes.MessageReply:
        self._deltas += deltas
        return self._message([self._block(block) for block in self._shown(deltas)], self._ending())

    def events(self, delta: Delta) -> Iterator[shapes.Event]:
        self._deltas.append(delta)
        if delta.index == 0:  # Only the first token tells how much of the prompt was cached.
            yield shapes.MessageStart(self._message([], shapes.Ending(None, None)))
        for block in self._shown([delta]):
            if self._is_new(block):
                yield from self._stop_block()
                self._opened.append(block)
                yield shapes.BlockStart(self._index, self._empty_block(block))
            yield from self._extend_block(block)
        if delta.finish_reason:
            yield from self._stop_block()
            yield shapes.MessageDelta(self._ending(), self._usage())
            yield shapes.MessageStop()

    @property
    def _index(self) -> int:
        return len(self._opened) - 1

    def _shown(self, deltas: Sequence[Delta]) -> list[Block]:
        return blocks(deltas) if self._body.max_tokens else []

    def _is_new(self, block: Block) -> bool:
        if isinstance(block, ToolCall):
            return block.name is not None
        return not self._opened or type(self._opened[-1]) is not type(block)

    def _extend_block(self, block: Block) -> Iterator[shapes.Event]:
        match block:
            case Content():
                yield shapes.BlockDelta(self._index, shapes.TextDelta(block.text))
            case Thought() if self._hides_thought:
                self._hidden.append(block.text)
            case Thought():
                yield shapes.BlockDelta(self._index, shapes.ThinkingDelta(block.text))
            case ToolCall() if block.arguments:
                yield shapes.BlockDelta(self._index, shapes.InputDelta(block.arguments))

    def _stop_block(self) -> Iterator[shapes.Event]:
        if not self._opened:
            return
        if isinstance(self._opened[-1], Thought):
            signature, self._hidden = sign("".join(self._hidden)), []
            yield shapes.BlockDelta(self._index, shapes.SignatureDelta(signature))
        yield shapes.BlockStop(self._index)

    def _empty_block(self, block: Block) -> shapes.ContentBlock:
        match block:
            case Content():
                return shapes.TextBlock("")
            case Thought():
                return shapes.ThinkingBlock("", "")
            case ToolCall():
                return self._tool_use(block, {})

    def _block(self, block: Block) -> shapes.ContentBlock:
        match block:
            case Content():
                return shapes.TextBlock(block.text)
            case Thought() if self._hides_thought:
                return shapes.ThinkingBlock("", sign(block.text))
            case Thought():
                return shapes.ThinkingBlock(block.text, sign(""))
            case ToolCall():
                return self._tool_use(block, _input(block.arguments))

    def _tool_use(self, call: ToolCall, arguments: dict[str, Any]) -> shapes.ToolUseBlock:
        return shapes.ToolUseBlock(self._ticket.derive_id("toolu", call.number), call.name or "", arguments)

    def _message(self, content: list[shapes.ContentBlock], ending: shapes.Ending) -> shapes.MessageReply:
        return shapes.MessageReply(
            id=f"msg_{self._ticket.nonce}",
            role="assistant",
            model=self._served_name,
            content=content,
            stop_reason=ending.stop_reason,
            stop_sequence=ending.stop_sequence,
            usage=self._usage(),
            seed=self._ticket.seed,
            system_fingerprint=self._ticket.fingerprint,
        )

    def _ending(self) -> shapes.Ending:
        last = self._deltas[-1]
        if last.finish_reason == "length" or not self._body.max_tokens:
            spent = len(self._deltas) >= self._body.max_tokens
            return shapes.Ending("max_tokens" if spent else "model_context_window_exceeded", None)
        if isinstance(last.stop_reason, str):
            return shapes.Ending("stop_sequence", last.stop_reason)
        called = any(isinstance(block, ToolCall) for block in blocks(self._deltas))
        return shapes.Ending("tool_use" if called else "end_turn", None)

    def _usage(self) -> shapes.MessageUsage:
        cached_tokens = self._deltas[0].cached_tokens
        written_tokens, hour_tokens = (self._job.written_tokens(cached_tokens, ttl_s) for ttl_s in (0, HOUR_S))
        return shapes.MessageUsage(
            input_tokens=len(self._job.prompt_ids) - cached_tokens - written_tokens,
            cache_read_input_tokens=cached_tokens,
            cache_creation_input_tokens=written_tokens,
            cache_creation=shapes.CacheCreation(written_tokens - hour_tokens, hour_tokens),
            output_tokens=min(len(self._deltas), self._body.max_tokens),
        )


def _input(arguments: str) -> dict[str, Any]:
    """It has to be an object, even if the model was cut off or wrote something else."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except UNREADABLE:
        return {}
