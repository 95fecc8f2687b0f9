"""The kinds of output item: what each looks like, and the events that build it."""

from abc import ABC, abstractmethod
from typing import Any

from greenroom.gateway.logprobs import TokenLogprobs
from greenroom.gateway.responses.tools import Target, custom_input

Json = dict[str, Any]
Step = tuple[str, Json]  # An event's type, less `response.`, and its own fields.


class Output(ABC):
    def __init__(self, item_id: str) -> None:
        self.id = item_id
        self.status = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def item(self) -> Json: ...

    def opening(self) -> list[Step]:
        return []

    @abstractmethod
    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> list[Step]: ...

    @abstractmethod
    def closing(self) -> list[Step]: ...


class Prose(Output):
    """An item with one part of text."""

    part_type: str

    def opening(self) -> list[Step]:
        return [("content_part.added", {"content_index": 0, "part": self._part()})]

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> list[Step]:
        self._pieces.append(text)
        return [(f"{self.part_type}.delta", {"content_index": 0, "delta": text})]

    def closing(self) -> list[Step]:
        part = self._part()
        whole: Json = {name: part[name] for name in ("text", "logprobs") if name in part}
        return [
            (f"{self.part_type}.done", {"content_index": 0, **whole}),
            ("content_part.done", {"content_index": 0, "part": part}),
        ]

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.text}

    def _content(self) -> list[Json]:
        return [] if self.status == "in_progress" else [self._part()]


class ReasoningOutput(Prose):
    part_type = "reasoning_text"

    def item(self) -> Json:
        return {"type": "reasoning", "id": self.id, "status": self.status, "summary": [], "content": self._content()}


class MessageOutput(Prose):
    part_type = "output_text"

    def __init__(self, item_id: str) -> None:
        super().__init__(item_id)
        self._logprobs: list[TokenLogprobs] = []

    def item(self) -> Json:
        head = {"type": "message", "id": self.id, "status": self.status}
        return {**head, "role": "assistant", "content": self._content()}

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> list[Step]:
        self._logprobs += logprobs
        return [(name, {**fields, "logprobs": logprobs}) for name, fields in super().extend(text, logprobs)]

    def _part(self) -> Json:
        return {**super()._part(), "annotations": [], "logprobs": list(self._logprobs)}


class CallOutput(Output):
    def __init__(self, item_id: str, call_id: str, target: Target) -> None:
        super().__init__(item_id)
        self._name = target.name
        self._head = {"id": item_id, "call_id": call_id, "name": target.name}
        if target.namespace:
            self._head["namespace"] = target.namespace

    def item(self) -> Json:
        return {"type": "function_call", **self._head, "status": self.status, "arguments": self.text}

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> list[Step]:
        self._pieces.append(text)
        return [("function_call_arguments.delta", {"delta": text})]

    def closing(self) -> list[Step]:
        return [("function_call_arguments.done", {"name": self._name, "arguments": self.text})]


class CustomCallOutput(CallOutput):
    """The model writes the input as a JSON string, so it goes out in one piece, once that can be decoded."""

    def item(self) -> Json:
        return {"type": "custom_tool_call", **self._head, "status": self.status, "input": custom_input(self.text)}

    def extend(self, text: str, logprobs: list[TokenLogprobs]) -> list[Step]:
        self._pieces.append(text)
        return []

    def closing(self) -> list[Step]:
        text = custom_input(self.text)
        return [("custom_tool_call_input.delta", {"delta": text}), ("custom_tool_call_input.done", {"input": text})]
