"""Constraints as llguidance grammars, and grammars as token masks."""

from greenroom.models.grammar.constraints import grammar_for
from greenroom.models.grammar.errors import GrammarError
from greenroom.models.grammar.guide import Grammars, Guide, load_grammars

__all__ = ["GrammarError", "Grammars", "Guide", "grammar_for", "load_grammars"]
