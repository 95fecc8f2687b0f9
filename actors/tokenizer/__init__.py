"""Chat templates and token ids. It refuses what the model can't run."""

from greenroom.actors.tokenizer.core import Tokenizer

__all__ = ["Tokenizer"]
