"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

from contextlib import AsyncExitStack, aclosing
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from greenroom.gateway.http.access import TENANT
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.route import Route
from greenroom.gateway.speech.form import FIELDS, Form
from greenroom.gateway.speech.listener import Listener
from greenroom.gateway.speech.multipart import read_upload
from greenroom.gateway.speech.reply import Reply
from greenroom.gateway.speech.shapes import EVENTS, Transcript
from greenroom.messages.media import Medium
from greenroom.messages.speech import SpeechTask


class SpeechRoutes:
    def __init__(self, reception: Reception) -> None:
        self._reception = reception

    def routes(self) -> list[Route]:
        texts = ["text/plain", "text/vtt"]
        post = partial(Route, "POST", body=FIELDS, reply=Transcript, media_types=texts, events=EVENTS)
        return [
            post("/v1/audio/transcriptions", partial(self._write_down, "transcribe"), "Transcribe speech"),
            post("/v1/audio/translations", partial(self._write_down, "translate"), "Translate speech into English"),
        ]

    async def _write_down(self, task: SpeechTask, request: web.Request) -> web.StreamResponse:
        file, fields = await read_upload(request)
        form = Form.read(fields, task)
        async with self._reception.desk(form.model, "transcribe") as desk, AsyncExitStack() as stack:
            with desk.exchange.admit(request[TENANT], 1, counted=True):  # Its first window takes the place over.
                audio = await stack.enter_async_context(desk.intake.stored(Medium("audio", data=file)))
            del file  # The store has it, for what may be minutes.
            ticket = desk.ticket(request, replace(form, file=audio.digest))
            listener, reply = Listener(desk, request, ticket, form), Reply(form, ticket)
            async with aclosing(listener.listen(form.speech(audio))) as arrivals:
                if form.stream:
                    return await reply.stream(request, arrivals)
                async for arrived in arrivals:
                    reply.take(arrived)
            return reply.whole(listener.recording)
