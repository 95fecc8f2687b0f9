"""Reshapes a conversation for templates that can't take it as it is. No function changes its input."""

from collections.abc import Callable, Sequence
from itertools import groupby, zip_longest
from typing import Any

Message = dict[str, Any]


def text_of(message: Message) -> str:
    return "\n".join(part["text"] for part in message["content"] if part["type"] == "text")


def parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def joined(content: list[Message], separator: str) -> list[Message]:
    """Each run of texts as one. Media stay where they are."""
    runs = groupby(content, lambda part: part["type"] == "text")
    return [x for is_text, run in runs for x in (parts(separator.join(y["text"] for y in run)) if is_text else run)]


def omit(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def appended(message: Message, text: str, separator: str = "\n") -> Message:
    content = message["content"]
    if content and content[-1]["type"] == "text":
        last = content[-1]["text"]
        return {**message, "content": content[:-1] + parts(last + separator + text if last else text)}
    return {**message, "content": content + parts(text)}


def with_instructions(messages: list[Message], text: str, *, has_system_role: bool) -> list[Message]:
    first: Message = messages[0] if messages else {"role": None}
    if first["role"] == "system":
        return [appended(first, text, "\n\n"), *messages[1:]]
    if first["role"] == "user" and not has_system_role:
        return [{**first, "content": parts(text + "\n") + first["content"]}, *messages[1:]]
    return [{"role": "system", "content": parts(text)}, *messages]


def calls_as_text(messages: list[Message], write: Callable[[Sequence[tuple[str, Any]]], str]) -> list[Message]:
    def rewrite(message: Message) -> Message:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        return appended(omit(message, "tool_calls"), write(calls)) if calls else message

    return [rewrite(message) for message in messages]


def results_as_text(messages: list[Message], closing: str) -> list[Message]:
    """Results become the user's turn, and share it with what the user says next, since roles often must alternate."""
    rewritten: list[Message] = []
    results: list[dict[str, str]] = []
    for message, following in zip_longest(messages, messages[1:], fillvalue=Message(role=None)):
        if message["role"] == "tool":
            results += joined(
                parts("<tool_response>") + (message["content"] or parts("")) + parts("</tool_response>"), "\n"
            )
            if following["role"] in ("tool", "user"):
                continue
            message = {"role": "user", "content": parts(closing)}
        rewritten.append({**message, "content": results + message["content"]})
        results = []
    return rewritten


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls become turns of their own, each followed by its result."""
    rewritten: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            rewritten.append(message)
            continue
        results: dict[Any, list[Message]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(messages[at].get("tool_call_id"), []).append(messages[at])
            at += 1
        for call in calls:
            rewritten.append({**message, "tool_calls": [call]})
            if own := results.get(call.get("id")):
                rewritten.append(own.pop(0))
            message = {"role": "assistant", "content": []}
        rewritten += [result for unclaimed in results.values() for result in unclaimed]
    return rewritten


def one_system_message(messages: list[Message]) -> list[Message]:
    """For templates that refuse or drop a system message that isn't first."""
    said = [joined(message["content"] or parts(""), "\n") for message in messages if message["role"] == "system"]
    content = joined([part for each in said for part in each], "\n\n")
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": content}, *others] if said else others
