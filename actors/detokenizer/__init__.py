"""Tokens to text, and stop strings."""

from greenroom.actors.detokenizer.core import Detokenizer

__all__ = ["Detokenizer"]
