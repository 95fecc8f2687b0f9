"""One model's way with tools and reasoning: what goes into its prompt, and what may come out."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from greenroom.messages.structure import Constraint, Reading, Tool, Toolset
from greenroom.models.dialects import history
from greenroom.models.dialects.format import CallFormat, Demand, Signature
from greenroom.models.dialects.history import Message
from greenroom.models.dialects.instructions import AFTER_RESULTS, described, instructions
from greenroom.models.dialects.reasoning import Beginning, ReasoningFormat, answer_grammar
from greenroom.models.dialects.registry import CALL_FORMATS, DEFAULT_CALLS, REASONING_FORMATS, look_up
from greenroom.models.grammar.builder import Builder
from greenroom.models.grammar.constraints import constrained
from greenroom.models.grammar.errors import GrammarError

_USES_TOOLS = re.compile(r"""\{[%{][^%}'"]{0,200}?\btools\b""")  # As a variable, not a word in a string.
_REFUSES_SYSTEM = re.compile(r"System role not supported|Only user and assistant roles are supported!")


@dataclass(frozen=True)
class Dialect:
    calls: CallFormat
    reasoning: ReasoningFormat | None
    special_tokens: Mapping[str, int]
    parses_calls: bool
    template_lists_tools: bool
    template_writes_calls: bool
    has_system_role: bool

    @classmethod
    def detect(
        cls,
        chat_template: str,
        special_tokens: Mapping[str, int],
        *,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> Self:
        """`special_tokens` holds all the tokenizer's added tokens."""
        formats = list(CALL_FORMATS.values())
        named = look_up(formats, tool_parser, "--tool-call-parser") if tool_parser else []
        matching = [entry for entry in named or formats if entry.matches(chat_template)]
        calls = next(iter(matching + named), None)
        if reasoning_parser:
            reasonings = look_up(REASONING_FORMATS.values(), reasoning_parser, "--reasoning-parser")
        else:
            known = chat_template + "".join(special_tokens)
            reasonings = [entry for entry in REASONING_FORMATS.values() if entry.matches(known)]
        return cls(
            calls or DEFAULT_CALLS,
            next(iter(reasonings), None),
            dict(special_tokens),
            parses_calls=tool_parser != "none",
            template_lists_tools=bool(calls and _USES_TOOLS.search(chat_template)),
            template_writes_calls=bool(calls and "tool_calls" in chat_template),
            has_system_role=not _REFUSES_SYSTEM.search(chat_template),
        )

    def prepare(self, messages: Sequence[Message], toolset: Toolset) -> tuple[list[Message], list[Message] | None]:
        """The `messages` and `tools` to give the chat template."""
        # Templates test for the key, not for its value.
        messages = [each if each.get("tool_calls") else history.omit(each, "tool_calls") for each in messages]
        if self.template_writes_calls:
            messages = self.calls.adapt(messages)
        else:
            messages = history.results_as_text(history.calls_as_text(messages, self.calls.write), AFTER_RESULTS)
        if not (tools := _offered(toolset)):
            return messages, None
        if self.template_lists_tools:
            return messages, [{"type": "function", "function": described(tool)} for tool in tools]
        text = instructions(tools, self.calls)
        return history.with_instructions(messages, text, has_system_role=self.has_system_role), None

    def plan(self, prompt: str, toolset: Toolset, constraint: Constraint | None) -> tuple[Reading | None, str | None]:
        """How to read the answer to this rendered prompt, and the grammar to hold it to. Nothing is compiled."""
        tools = self._callable(toolset)
        required = bool(toolset.named) or toolset.choice == "required"
        reasoning = None if self._covers_reasoning(constraint) and not required else self.reasoning
        begins: Beginning = reasoning.beginning(prompt) if reasoning else "turn"
        reading = Reading(
            self.calls.name if tools else None,
            reasoning.name if reasoning else None,
            begins,
            tuple(self.calls.needs(tool) for tool in tools),
            constrained=constraint is not None and not required,
        )
        grammar = None
        if required or constraint or any(tool.strict or not toolset.parallel for tool in tools):
            builder = Builder(self.special_tokens)
            demand = Demand(
                [_signature(tool, required) for tool in tools],
                required,
                toolset.parallel and not toolset.named,
                constrained(builder, constraint) if constraint else None,
            )
            if reasoning:
                grammar = builder.finish(reasoning.grammar(builder, begins, self.calls, demand))
            else:
                grammar = builder.finish(answer_grammar(builder, self.calls, demand))
        return reading if tools or reasoning else None, grammar

    def _callable(self, toolset: Toolset) -> Sequence[Tool]:
        tools = list({tool.name: tool for tool in _offered(toolset)}.values())
        if toolset.named or toolset.choice == "required":
            if not self.parses_calls:
                raise GrammarError("tool_choice can't demand a call: the server runs with --tool-call-parser none.")
            tools = [tool for tool in tools if tool.name == toolset.named or not toolset.named]
            if not tools:
                missing = f"no tool is named {toolset.named!r}" if toolset.named else "there are no tools"
                raise GrammarError(f"tool_choice demands a call, but {missing}.")
        return tools if self.parses_calls else ()

    def _covers_reasoning(self, constraint: Constraint | None) -> bool:
        """A constraint that spells out the end of the reasoning describes the whole turn."""
        if not (self.reasoning and constraint and constraint.kind in ("regex", "grammar", "structural_tag")):
            return False
        return self.reasoning.closer in str(constraint.spec).replace("\\", "")


def _offered(toolset: Toolset) -> Sequence[Tool]:
    return toolset.tools if toolset.named or toolset.choice != "none" else ()


def _signature(tool: Tool, required: bool) -> Signature:
    if not (tool.strict or required):
        return Signature(tool.name, {"type": "object"}, lenient=True)
    schema = {"type": "object"} | described(tool)["parameters"]
    if schema["type"] != "object":
        raise GrammarError(f"The parameters of the tool {tool.name!r} must be a schema of type object.")
    if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        # A function takes the arguments that it declares, and a model that may add more often never stops.
        declared = schema["properties"] if isinstance(schema["properties"], dict) else {}
        wanted = schema.get("required")
        if not isinstance(wanted, list) or all(isinstance(name, str) and name in declared for name in wanted):
            schema.setdefault("additionalProperties", False)
    return Signature(tool.name, schema, lenient=not tool.strict)
