"""From the model that a request names to the desk of its cast."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.desk import Desk
from greenroom.messages.model import Task

_USES: dict[Task, str] = {
    "generate": "generates text: use /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages",
    "embed": "makes embeddings: use /v1/embeddings, /v1/rerank or /score",
    "classify": "classifies or scores text: use /classify, /v1/rerank or /score",
    "transcribe": "transcribes speech: use /v1/audio/transcriptions or /v1/audio/translations",
}


class Reception:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    @asynccontextmanager
    async def desk(self, model: str, *tasks: Task) -> AsyncIterator[Desk]:
        """Waits until the model is loaded, and keeps it so. It is a 400 unless it does one of the tasks, if any."""
        self._desk.catalog.find(model)
        plan = self._desk.plan
        if tasks and plan.model.task not in tasks:
            reason = f"The model `{model or plan.served_name}` can't serve this route. It {_USES[plan.model.task]}."
            raise ApiError(reason, "model", code="unsupported_model")
        yield self._desk
