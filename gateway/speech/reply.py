"""A transcript in the format that was asked for."""

import math
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

import msgspec
from aiohttp import web

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import error_document, json_response
from greenroom.gateway.http.events import EventStream
from greenroom.gateway.http.resume import Ticket
from greenroom.gateway.logprobs import logprob_of
from greenroom.gateway.speech.form import Form
from greenroom.gateway.speech.subtitles import srt, vtt
from greenroom.gateway.speech.window import Heard, Segment
from greenroom.messages.requests import Delta
from greenroom.messages.speech import Recording

_DONE = msgspec.Raw(b"[DONE]")


class Reply:
    def __init__(self, form: Form, ticket: Ticket) -> None:
        self._form = form
        self._ticket = ticket
        self._words: list[Delta] = []
        self._segments: list[Segment] = []

    def take(self, arrived: Sequence[Heard]) -> None:
        self._words += (heard for heard in arrived if isinstance(heard, Delta))
        self._segments += (heard for heard in arrived if isinstance(heard, Segment))

    def whole(self, recording: Recording) -> web.Response:
        usage = {"type": "duration", "seconds": math.ceil(recording.duration_s)}
        match self._form.response_format:
            case "text":
                return web.Response(text=f"{self._text()}\n")
            case "srt":
                return web.Response(text=srt(self._segments))
            case "vtt":
                return web.Response(text=vtt(self._segments), content_type="text/vtt")
            case "json":
                return json_response({**self._document(), "usage": usage})
        details = {
            "task": self._form.task,
            "language": "english" if self._form.task == "translate" else recording.language,
            "duration": recording.duration_s,
            "segments": [self._describe(*numbered) for numbered in enumerate(self._segments)],
        }
        return json_response({**self._document(), **details, "usage": usage})

    async def stream(self, request: web.Request, arrivals: AsyncIterator[list[Heard]]) -> web.StreamResponse:
        events, has_begun = EventStream(self._ticket, lanes=1), False
        arrived: list[Heard] | None = await anext(arrivals)  # So that a refusal comes before the stream opens.
        with suppress(ConnectionError):  # The client has hung up.
            await events.response.prepare(request)
            try:
                while arrived is not None:
                    self.take(arrived)
                    for word in (heard for heard in arrived if isinstance(heard, Delta)):
                        text = word.text if has_begun else word.text.lstrip()
                        has_begun |= bool(text)
                        events.add(0, {"type": "transcript.text.delta", "delta": text, **self._logprobs([word])})
                    await events.flush()
                    arrived = await anext(arrivals, None)
            except ApiError as error:
                events.add_uncounted(error_document(error))
            else:
                events.add(0, {"type": "transcript.text.done", **self._document()})
            events.add_uncounted(_DONE)
            await events.flush()
        return events.response

    def _text(self) -> str:
        return "".join(word.text for word in self._words).lstrip()

    def _document(self) -> dict[str, Any]:
        origin = {"seed": self._ticket.seed, "system_fingerprint": self._ticket.fingerprint}
        return {"text": self._text(), **self._logprobs(self._words), **origin}

    def _logprobs(self, words: Sequence[Delta]) -> dict[str, Any]:
        if not self._form.include:
            return {}
        scored = (word.scoring.chosen for word in words if word.scoring)
        return {"logprobs": [logprob_of(one, one.data.decode(errors="replace")) for one in scored]}

    def _describe(self, number: int, segment: Segment) -> dict[str, Any]:
        data = segment.text.encode()
        return {
            "id": number,
            "seek": segment.window_frame,
            "start": segment.start_s,
            "end": segment.end_s,
            "text": segment.text,
            "tokens": [delta.token for delta in segment.deltas],
            "temperature": self._form.temperature or 0.0,
            "avg_logprob": fmean(delta.scoring.chosen.logprob for delta in segment.deltas if delta.scoring),
            "compression_ratio": len(data) / len(zlib.compress(data)),
            "no_speech_prob": segment.no_speech_prob,
        }
