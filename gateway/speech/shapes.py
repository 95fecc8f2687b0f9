"""A transcript and its events, as `/openapi.json` describes them. Tests hold real replies to these."""

from typing import Literal, NotRequired, TypedDict

from greenroom.gateway.http.route import ErrorDocument
from greenroom.gateway.logprobs import Logprob
from greenroom.messages.speech import SpeechTask


class TranscriptSegment(TypedDict):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class AudioUsage(TypedDict):
    type: Literal["duration"]
    seconds: int


class _Text(TypedDict):
    text: str
    logprobs: NotRequired[list[Logprob]]
    seed: int
    system_fingerprint: str


class Transcript(_Text):
    """Only `verbose_json` has the task, language, duration and segments."""

    usage: AudioUsage
    task: NotRequired[SpeechTask]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[TranscriptSegment]]


class TranscriptDelta(TypedDict):
    type: Literal["transcript.text.delta"]
    delta: str
    logprobs: NotRequired[list[Logprob]]


class TranscriptDone(_Text):
    type: Literal["transcript.text.done"]


EVENTS = (TranscriptDelta, TranscriptDone, ErrorDocument)
