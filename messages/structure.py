"""The shape of an answer: the tools and constraint that a client asks for, and the pieces that come back."""

from typing import Any, Literal

from greenroom.messages.base import Value


class Tool(Value, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Toolset(Value, frozen=True):
    tools: tuple[Tool, ...] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    named: str | None = None  # Exactly one call, of this tool, whatever `choice` says.
    parallel: bool = True


class Constraint(Value, frozen=True):
    """`spec` is a schema, nothing, a pattern, a list of strings, Lark or GBNF text, or a structural tag."""

    kind: Literal["json", "json_object", "regex", "choice", "grammar", "structural_tag"]
    spec: Any = None


class Reading(Value, frozen=True):
    """Tokenizer to detokenizer: all that it takes to parse one answer."""

    calls: str | None = None  # The format's name. None leaves what looks like a call in the content.
    reasoning: str | None = None
    begins: Literal["turn", "thought", "answer"] = "turn"  # Where the prompt left off.
    tools: tuple[Tool, ...] = ()
    constrained: bool = False  # An answer that doesn't open with a call is content, to the letter.


class Content(Value, frozen=True, tag=True):
    text: str


class Thought(Value, frozen=True, tag=True):
    text: str


class CallStart(Value, frozen=True, tag=True):
    index: int
    name: str


class CallArguments(Value, frozen=True, tag=True):
    index: int
    text: str


Piece = Content | Thought | CallStart | CallArguments
