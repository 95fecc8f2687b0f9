"""An answer as a response object, and as the events that build it. Both depend on the request and its ticket alone."""

from collections import deque
from collections.abc import Iterable
from itertools import count

from greenroom.gateway.blocks import Block, ToolCall, blocks
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.resume import Ticket
from greenroom.gateway.logprobs import with_alternatives
from greenroom.gateway.responses.body import CreateResponse
from greenroom.gateway.responses.output import (
    CallOutput,
    CustomCallOutput,
    Json,
    MessageOutput,
    Output,
    ReasoningOutput,
    Step,
)
from greenroom.gateway.responses.shapes import Echoed, ResponseUsage, Status
from greenroom.gateway.responses.tools import Toolbox
from greenroom.messages.requests import Delta, Job, Scoring
from greenroom.messages.structure import Content, Thought


class Reply:
    """Call `open`, `add` for each delta, `close`, and then `announce` or `fail`. Events gather in `unsent`."""

    def __init__(self, body: CreateResponse, ticket: Ticket, served_name: str) -> None:
        self.id = f"resp_{ticket.nonce}"
        self.body = body
        self.ticket = ticket
        self.opened = False
        self.unsent: deque[Json] = deque()
        self._served_name = served_name
        self._toolbox = Toolbox(body.tools)
        self._numbers = count()
        self._status: Status = "in_progress"
        self._error: Json | None = None
        self._job: Job | None = None
        self._outputs: list[Output] = []
        self._unspent: list[Scoring] = []  # Of tokens whose text is still held back.
        self._cached_tokens = self._output_tokens = self._reasoning_tokens = 0

    def open(self, job: Job | None) -> None:
        """A response that is cancelled before the model has accepted it has no job."""
        self.opened, self._job = True, job
        self._emit("created", {"response": self.document()})
        self._emit("in_progress", {"response": self.document()})

    def add(self, delta: Delta) -> None:
        assert self._job
        self._cached_tokens += delta.cached_tokens
        if not self.body.generates:
            self._status = "completed"
            return
        self._output_tokens += 1
        if delta.scoring and delta.token not in self._job.stopping.eos_ids:
            self._unspent.append(delta.scoring)
        for block in blocks([delta]):
            self._write(block)
        if delta.finish_reason:
            self._status = "completed" if delta.finish_reason == "stop" else "incomplete"
            if not self._outputs:
                self._begin(MessageOutput(self._next_id("msg")))

    def close(self) -> None:
        if not self.opened:
            self.open(None)
        if self._status == "in_progress":
            self._status = "cancelled"
        self._end_item("completed" if self._status == "completed" else "incomplete")

    def announce(self) -> None:
        """OpenAI has no event for a cancelled response, and a client waits for one that it knows."""
        self._emit("completed" if self._status == "completed" else "incomplete", {"response": self.document()})

    def fail(self, error: ApiError) -> None:
        self._status, self._error = "failed", {"code": "server_error", "message": error.message}
        for output in self._outputs[-1:]:
            output.status = "incomplete"
        self._emit("failed", {"response": self.document()})

    def document(self) -> Json:
        body = self.body
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.ticket.created_s,
            "model": self._served_name,
            "status": self._status,
            "error": self._error,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [output.item() for output in self._outputs],
            "usage": None if self._status == "in_progress" else self.usage(),
            "seed": self.ticket.seed,
            "system_fingerprint": self.ticket.fingerprint,
            "temperature": self._job.sampling.temperature if self._job else body.temperature,
            "top_p": self._job.sampling.top_p if self._job else body.top_p,
            "tools": self._toolbox.specs,
            "background": False,
            **{name: getattr(body, name) for name in Echoed.__annotations__},
        }

    def usage(self) -> ResponseUsage:
        input_tokens = len(self._job.prompt_ids) if self._job else 0
        written_tokens = self._job.written_tokens(self._cached_tokens) if self._job else 0
        return {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": written_tokens},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": input_tokens + self._output_tokens,
        }

    def _write(self, block: Block) -> None:
        current = self._outputs[-1] if self._outputs else None
        scorings, self._unspent = self._unspent, []
        match block:
            case Content() if not isinstance(current, MessageOutput):
                self._begin(MessageOutput(self._next_id("msg")))
                scorings = _spelling(block.text, scorings) if current else scorings
            case Thought():
                self._reasoning_tokens = self._output_tokens
                if not isinstance(current, ReasoningOutput):
                    self._begin(ReasoningOutput(self._next_id("rs")))
            case ToolCall(name=str(name)):
                target = self._toolbox.target(name)
                kind, prefix = (CustomCallOutput, "ctc") if target.custom else (CallOutput, "fc")
                self._begin(kind(self._next_id(prefix), self.ticket.derive_id("call", 0, block.number), target))
        if text := block.arguments if isinstance(block, ToolCall) else block.text:
            self._emit_steps(self._outputs[-1].extend(text, list(map(with_alternatives, scorings))))

    def _next_id(self, prefix: str) -> str:
        return self.ticket.derive_id(prefix, len(self._outputs))

    def _begin(self, output: Output) -> None:
        self._end_item("completed")
        self._outputs.append(output)
        self._emit_item("added")
        self._emit_steps(output.opening())

    def _end_item(self, status: str) -> None:
        if self._outputs:
            self._outputs[-1].status = status
            self._emit_steps(self._outputs[-1].closing())
            self._emit_item("done")

    def _emit_item(self, step: str) -> None:
        self._emit(f"output_item.{step}", {"output_index": len(self._outputs) - 1, "item": self._outputs[-1].item()})

    def _emit_steps(self, steps: Iterable[Step]) -> None:
        for name, fields in steps:
            self._emit(name, {"item_id": self._outputs[-1].id, "output_index": len(self._outputs) - 1, **fields})

    def _emit(self, name: str, fields: Json) -> None:
        self.unsent.append({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})


def _spelling(text: str, scorings: list[Scoring]) -> list[Scoring]:
    """The last tokens, as many as spell the text. Those before them were the markup that ended another item."""
    missing_bytes, first = len(text.encode()), len(scorings)
    while missing_bytes > 0 and first:
        first -= 1
        missing_bytes -= len(scorings[first].chosen.data)
    return scorings[first:]
