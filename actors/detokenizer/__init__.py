"""Tokens to text, stop strings, and tool-call and reasoning parsing."""

from greenroom.actors.detokenizer.core import Detokenizer

__all__ = ["Detokenizer"]
