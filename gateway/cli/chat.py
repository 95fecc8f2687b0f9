"""`greenroom chat`."""

import asyncio
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Annotated, Any, TextIO

import aiohttp
import typer

from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.own_server import own_server, refuse_server_flags, with_server_flags
from greenroom.gateway.cli.printable import printable
from greenroom.gateway.cli.remote import ApiKey, Port, Remote, Url
from greenroom.gateway.cli.replies import Refusal, cause, read_events

_HELP = '''\
/clear        Forget the conversation.
/undo         Forget the last question and its answer.
/retry        Answer the last question again.
/system TEXT  Set the system prompt. With no text, remove it.
/exit         Leave, as Ctrl-D does. Ctrl-C stops an answer.
"""           Begin or end a message of several lines.'''
_FULL = "The conversation has filled the model's context. /clear starts afresh, and /undo forgets the last turn."
_FENCE = '"""'
_MOST_RESUMES = 20


@with_server_flags
def chat(
    model: Annotated[
        str | None, typer.Argument(help="A model to run for this chat. With --url or --port, the name to ask for.")
    ] = None,
    url: Url = None,
    port: Port = None,
    api_key: ApiKey = None,
    system_prompt: Annotated[str, typer.Option("--system-prompt", "--system", help="The system prompt.")] = "",
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the answers repeatable.")] = None,
    **flags: Any,
) -> None:
    """Chat in the terminal, with a running server or with MODEL."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    with ExitStack() as stack:
        if model and url is None and port is None:
            remote = stack.enter_context(own_server(model, flags))
        else:
            refuse_server_flags(flags)
            remote = Remote.running(url, port, api_key)
        given = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
        fields = {name: value for name, value in given.items() if value is not None}
        session = Session(remote, {"model": asyncio.run(remote.choose_model(model)), **fields}, system_prompt)
        session.run()
    if session.failures and not sys.stdin.isatty():
        raise CommandError(f"{session.failures} of the messages got no whole answer")


@dataclass
class Answer:
    """It is shown as it grows: reasoning on stderr, so that stdout has the answer alone."""

    text: str = ""
    finish_reason: str | None = None
    tokens: int = 0
    _unended: TextIO | None = None  # The stream whose line is open.

    @property
    def begun(self) -> bool:
        return self._unended is not None

    def take(self, event: dict[str, Any]) -> None:
        self.tokens = (event.get("usage") or {}).get("completion_tokens", self.tokens)
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                self._show(sys.stderr, _dim(("" if self._unended is sys.stderr else "Thinking: ") + printable(thought)))
            if content := delta.get("content"):
                self.text += content
                self._show(sys.stdout, printable(content))
            self.finish_reason = choice.get("finish_reason") or self.finish_reason

    def end_line(self) -> None:
        if self._unended:
            print(file=self._unended, flush=True)

    def _show(self, stream: TextIO, text: str) -> None:
        if self._unended is not stream:
            self.end_line()
        self._unended = stream
        print(text, end="", file=stream, flush=True)


class Session:
    def __init__(self, remote: Remote, fields: dict[str, Any], system_prompt: str) -> None:
        self.failures = 0
        self._remote = remote
        self._fields = fields
        self._system_prompt = system_prompt
        self._turns: list[tuple[str, str]] = []

    def run(self) -> None:
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  # Gives `input` its line editing and history.
            _note(f"Chatting with {self._fields['model']}. /help lists the commands, and Ctrl-D leaves.")
        for command, text in _inputs():
            match command:
                case None:
                    self._ask(text, self._turns)
                case "exit" | "quit":
                    return
                case "clear":
                    self._turns = []
                    _note("The conversation is forgotten.")
                case "undo" | "retry" if not self._turns:
                    _note("Nothing has been asked yet.")
                case "undo":
                    self._turns.pop()
                    _note("The last turn is forgotten.")
                case "retry":
                    self._ask(self._turns[-1][0], self._turns[:-1])
                case "system":
                    self._system_prompt = text
                    _note(f"The system prompt is {'set' if self._system_prompt else 'removed'}.")
                case name:
                    _note(_HELP if name == "help" else f"There is no command /{name}.\n{_HELP}")

    def _ask(self, question: str, earlier: list[tuple[str, str]]) -> None:
        """What was shown of an answer is kept, even if it was cut short. A question with none is forgotten."""
        said = [("system", self._system_prompt)] if self._system_prompt else []
        said += [pair for asked, answered in earlier for pair in (("user", asked), ("assistant", answered))]
        messages = [{"role": role, "content": content} for role, content in (*said, ("user", question))]
        answer = Answer()
        try:
            try:
                asyncio.run(self._stream(messages, answer))
            finally:
                answer.end_line()
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            _note("Stopped.")
        except Refusal as refusal:
            self.failures += 1
            _note(f"error: {refusal}")
            if earlier and re.search(r"context (length|size)", str(refusal)):
                _note(_FULL)
        if answer.finish_reason == "length":
            _note("Cut short by --max-tokens." if answer.tokens >= self._fields.get("max_tokens", 1e99) else _FULL)
        if answer.text or answer.finish_reason:
            self._turns = [*earlier, (question, answer.text)]

    async def _stream(self, messages: list[dict[str, str]], answer: Answer) -> None:
        body = {**self._fields, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        url, headers, problem = f"{self._remote.url}/v1/chat/completions", dict[str, str](), "the stream ended early"
        async with self._remote.session() as http:
            for _ in range(_MOST_RESUMES):
                try:
                    async with http.post(url, json=body, headers=headers) as reply:
                        async for event in read_events(reply):
                            if event.data is None:
                                return
                            answer.take(event.data)
                            headers |= {"Last-Event-ID": event.id} if event.id else {}
                except aiohttp.ClientError as error:
                    problem = cause(error)
                if answer.finish_reason:
                    return
                if answer.begun and not headers:  # Only a server that numbers its events can take a stream up again.
                    break
                await asyncio.sleep(0.1)
        raise Refusal(f"the connection to the server failed: {problem}")


def _inputs() -> Iterator[tuple[str | None, str]]:
    """A command's name and its text, or None and a message. Each line is one, unless it is between fences."""
    fenced: list[str] | None = None
    while True:
        try:
            line = input(("> " if fenced is None else ". ") if sys.stdin.isatty() and sys.stdout.isatty() else "")
        except EOFError:
            break
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            _note("\nCtrl-D leaves.")
            fenced = None
            continue
        line = line.removeprefix("\ufeff").removesuffix("\r")
        if line.strip() == _FENCE:
            yield from [(None, "\n".join(fenced))] if fenced else ()
            fenced = [] if fenced is None else None
        elif fenced is not None:
            fenced.append(line)
        elif command := re.fullmatch(r"/([a-z]+)(\s.*)?", line.strip()):
            yield command[1], (command[2] or "").strip()
        elif line.strip():
            yield None, line.strip()
    if sys.stdin.isatty():
        print(file=sys.stderr)
    elif fenced:
        yield None, "\n".join(fenced)


def _note(text: str) -> None:
    print(_dim(printable(text)), file=sys.stderr, flush=True)


def _dim(text: str) -> str:
    return typer.style(text, dim=True) if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else text
