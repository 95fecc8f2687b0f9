"""How each model family writes tool calls and reasoning: prompts, grammars and streaming parsers."""

from greenroom.models.dialects.dialect import Dialect
from greenroom.models.dialects.reader import Reader, markers

__all__ = ["Dialect", "Reader", "markers"]
