"""Each kind of constraint, as part of a grammar."""

from collections.abc import Mapping

from greenroom.messages.structure import Constraint
from greenroom.models.grammar.builder import Builder, either, literal
from greenroom.models.grammar.errors import GrammarError
from greenroom.models.grammar.notations import decoded, to_lark, to_regex
from greenroom.models.grammar.tags import structural_tag


def grammar_for(constraint: Constraint, special_tokens: Mapping[str, int] | None = None) -> str:
    """A structural tag needs the tokenizer's added tokens, if its triggers are among them."""
    builder = Builder(special_tokens or {})
    return builder.finish(constrained(builder, constraint))


def constrained(builder: Builder, constraint: Constraint) -> str:
    match constraint.kind, constraint.spec:
        case "json", spec:
            return builder.json(decoded(spec, "schema"))
        case "json_object", _:
            return builder.json({"type": "object"})
        case "regex", str(pattern):
            return builder.terminal(to_regex(pattern))
        case "choice", [*choices] if choices and all(isinstance(choice, str) for choice in choices):
            return builder.terminal(either(map(literal, choices)))
        case "choice", _:
            raise GrammarError("A choice must be a list of one or more strings.")
        case "grammar", str(text):
            return builder.lark(to_lark(text))
        case "structural_tag", spec:
            return structural_tag(builder, decoded(spec, "structural tag"))
    raise GrammarError(f"A {constraint.kind} must be a string.")
