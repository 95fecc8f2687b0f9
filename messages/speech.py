"""Requests to write down what is said in some audio."""

from typing import Literal

from greenroom.messages.base import Value
from greenroom.messages.media import Medium

SpeechTask = Literal["transcribe", "translate"]

FRAMES_PER_TIMESTAMP = 2


class Speech(Value, frozen=True, tag=True):
    """A prompt that is one window of some audio.

    The question "language" is answered by one token, whose text can stand for `languages` from then on. It gets no job
    if there is only one to choose from. "silence" is answered by one token, whose logprob is that of no speech.
    """

    audio: Medium
    question: SpeechTask | Literal["language", "silence"] = "transcribe"
    frame: int = 0  # The window's first.
    languages: tuple[str, ...] = ()  # Those that it may be in. None stands for all that the model knows.
    context: str = ""  # Text that the speech is taken to follow.
    timestamps: bool = False  # Audio that is longer than a window has them regardless.


class Recording(Value, frozen=True):
    """What the tokenizer has learned of the whole audio, and how to read an answer about it."""

    duration_s: float
    frames: int
    frame_s: float
    window_frames: int
    first_timestamp_id: int
    language: str  # Its name in English.
