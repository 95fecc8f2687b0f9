"""Requests to write down what is said in some audio."""

from greenroom.messages.base import Value
from greenroom.messages.media import Medium


class Speech(Value, frozen=True, tag=True):
    """A prompt that is one window of some audio."""

    audio: Medium
