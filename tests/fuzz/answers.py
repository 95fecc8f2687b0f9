"""Targets for what reads a model's answer: stop strings, reasoning and tool calls."""

import json
import re
from functools import cache

from greenroom.actors.detokenizer.transcript import Transcript
from greenroom.messages.requests import Stopping
from greenroom.messages.structure import Reading, Tool
from greenroom.messages.wire import encode
from greenroom.models.dialects import Reader, markers
from greenroom.models.dialects.registry import CALL_FORMATS, REASONING_FORMATS
from greenroom.models.vocabulary import Vocabulary
from tests.fuzz.chances import CHARACTERS, json_object, json_value, pieces, some, text
from tests.models.dialects.families import ADD, NOW, Answer, join

_JUNK = [*"{}[],: \n<`\\", '"k"', "'v'", "1", "-", "1e5", "True", "null", "NaN", "word", '"\\u12"', '"\\ud83c"']
_WORDS = [*CHARACTERS, *_JUNK, "add", "now", '"name"', '"arguments"', "analysis", "final", " to=functions.add", "```"]
_KEYWORDS = ["type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "format", "maxLength"]
_KINDS = ["string", "integer", "number", "boolean", "null", "object", "array", "#", "#/properties/a", "#/gone"]
_BYTES = [b"a", b"b", b" ", "€".encode(), "😀".encode(), b"\xe2", b"\x82", b"\xff", b"\xed\xa0\x80"]


def stop_strings(chance):
    """However bytes are cut into tokens, the text ends at the first stop string that the whole of it completes."""
    data = chance.choice(_BYTES) + b"".join(some(chance, _BYTES, 12))
    stops = tuple(filter(None, (text(chance, 4, "aab €\ufffd") for _ in range(chance.randint(0, 3)))))
    include_stop, whole = chance.random() < 0.5, data.decode(errors="replace")
    ends = ((whole[:end], stop) for end in range(len(whole) + 1) for stop in sorted(stops, key=len, reverse=True))
    head, stop = next(((head, stop) for head, stop in ends if head.endswith(stop)), (whole, None))
    for tokens in ([data], [bytes([byte]) for byte in data], pieces(chance, data)):
        transcript = Transcript(Vocabulary(tokens), Stopping(len(tokens), strings=stops, include_stop=include_stop))
        said = ""
        for added in map(transcript.add, range(len(tokens))):
            assert added.text_offset == len(said)
            said += added.text
            if added.finish_reason:
                break
        assert (said, added.stop_reason) == (head if include_stop else head.removesuffix(stop or ""), stop)


def scrambled_markup(chance):
    """Any text reads the same however it is split, into pieces that can be sent, with nothing inside a call."""
    calls, reasoning = chance.choice([*CALL_FORMATS]), chance.choice([None, None, *REASONING_FORMATS])
    tools = (chance.choice([ADD, Tool("add", parameters={"properties": {"a": _schema(chance)}})]), NOW)
    begins = chance.choice(["turn", "turn", "thought", "answer"])
    reading = Reading(chance.choice([calls] * 9 + [None]), reasoning, begins, tools, chance.random() < 0.2)
    written = CALL_FORMATS[calls].write([("add", {"a": json_value(chance), "n": 1}), ("now", {})])
    words, bits = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|(?s:.)", written), [*_WORDS, *_markers(reading) * 3]
    for _ in range(chance.randint(0, 6)):
        at = chance.choice([0, *[chance.randint(0, len(words))] * 3])
        words[at : at + chance.randint(0, 2)] = some(chance, chance.choice([bits, words or bits]), 3)
    answer = "".join(words)[: chance.choice([None, None, chance.randint(0, 200)])]
    assert _read(reading, [answer]) == _read(reading, [*answer, ""]) == _read(reading, pieces(chance, answer))


def written_calls(chance):
    """A turn survives being written and read, though the strings of its calls hold markers."""
    name, thinks = chance.choice([*CALL_FORMATS]), chance.choice([None, "deepseek_r1", "mistral"])
    reading = Reading(name, "openai_gptoss" if name == "openai" else thinks, "turn", (ADD, NOW))
    bits = [*_markers(reading), *CHARACTERS, "```"]

    def string(chance):  # XML has no escapes, so two of its tags in a row do end a value.
        return "x".join(some(chance, bits, 6))

    arguments = {"a": string(chance), "b": json_object(chance, string), "n": chance.randint(-9, 9)}
    calls = [("add", arguments), ("now", {})][:: chance.choice([1, -1])]
    thought = f"x{text(chance)}x" if reading.reasoning else ""
    around = {"deepseek_r1": ["<think>\n", "\n</think>\n\n"], "mistral": ["[THINK]", "[/THINK]"], None: []}
    around["openai_gptoss"] = ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant"]
    answer = _read(reading, pieces(chance, thought.join(around[reading.reasoning]) + CALL_FORMATS[name].write(calls)))
    assert [(called, json.loads(written)) for called, written in answer.calls] == calls
    assert (answer.content, answer.thought) == ("", thought)


def mended_arguments(chance):
    """Whatever stands in the place of its arguments, those of a call that the model closes are valid JSON."""
    name = chance.choice(["hermes", "deepseek_v3", "deepseek_v31", "qwen3_coder", "openai"])
    junk, tool = text(chance, 12, _JUNK) + " ", Tool("add", parameters={"properties": {"a": _schema(chance)}})
    written = CALL_FORMATS[name].write([("add", {"a": junk} if name == "qwen3_coder" else junk)])
    for _, arguments in _read(Reading(name, None, "turn", (tool,)), [written]).calls:
        json.loads(arguments, parse_constant=_refuse)


def plain_text(chance):
    """An answer with no marker in it is content, to the letter."""
    reading = Reading(chance.choice([*CALL_FORMATS]), chance.choice([None, *REASONING_FORMATS]), "turn", (ADD,))
    starts = [marker[: chance.randrange(1, len(marker) - 1)] + " " for marker in _markers(reading)]
    answer = text(chance, 12, [*CHARACTERS, *starts])
    assert _read(reading, pieces(chance, answer)) == Answer(answer)


def _read(reading, chunks):
    reader = Reader(reading)
    found = [piece for chunk in chunks[:-1] for piece in reader.push(chunk)] + reader.push(chunks[-1], final=True)
    encode(found)
    return join(found)


def _markers(reading):
    return _sorted_markers(reading.calls, reading.reasoning)


@cache
def _sorted_markers(calls, reasoning):
    return sorted(markers(Reading(calls, reasoning)))


def _schema(chance, depth=2):
    """A tool's parameters aren't checked unless they are enforced, so it may be nonsense."""

    def value():
        match chance.randrange(4 if depth else 3):
            case 0:
                return chance.choice(_KINDS)
            case 1:
                return some(chance, _KINDS, 3)
            case 2:
                return json_value(chance)
        return [_schema(chance, depth - 1) for _ in range(chance.randint(0, 2))]

    return {keyword: value() for keyword in some(chance, ["type", "type", *_KEYWORDS], 2)}


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


TARGETS = [stop_strings, scrambled_markup, written_calls, mended_arguments, plain_text]
