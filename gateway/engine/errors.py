"""What the Python API raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.gateway.errors import ApiError
from greenroom.messages.requests import Failed


class EngineError(Exception):
    """The engine can't start, has stopped, or could not finish an answer."""

    def __init__(self, reason: str, prompt_index: int | None = None, param: str | None = None) -> None:
        super().__init__(reason, prompt_index, param)
        self.reason = reason
        self.prompt_index = prompt_index  # The prompt's place in the call, if one is at fault.
        self.param = param

    def __str__(self) -> str:
        return self.reason if self.prompt_index is None else f"Prompt {self.prompt_index}: {self.reason}"


class InvalidRequestError(EngineError, ValueError):
    """A prompt or a parameter is at fault: what the HTTP server answers with a 400."""


def error_of(failed: Failed, prompt_index: int) -> EngineError:
    kind = InvalidRequestError if failed.kind == "invalid" else EngineError
    return kind(failed.reason, prompt_index, failed.param)


@contextmanager
def refusing(prompt_index: int | None = None) -> Iterator[None]:
    """Around code that the HTTP server shares."""
    try:
        yield
    except ApiError as error:
        raise InvalidRequestError(error.message, prompt_index, error.param) from None
