"""A chat template in each family's shape, with the family's demands on a history, and a way to read answers."""

from itertools import pairwise
from typing import NamedTuple

from greenroom.messages.structure import CallArguments, CallStart, Content, Thought, Tool, Toolset
from greenroom.models.dialects import Dialect, Reader
from greenroom.models.dialects.deepseek import BEGIN, END, LIST_BEGIN, LIST_END, SEPARATOR

TOOLS = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}"
NINE = "{% if ID | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
SINGLE = "{% if m.tool_calls is defined and m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}"


def _template(call, tools=TOOLS, check=""):
    calls = "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + call + "{% endfor %}"
    return tools + "{% for m in messages %}" + check + "({{ m.role }}){{ m.content }}" + calls + "{% endfor %}"


class Family(NamedTuple):
    template: str
    tokens: tuple[str, ...]
    prompt: str = ""


_RESULT_ID = "{% if m.role == 'tool' %}" + NINE.replace("ID", "m.tool_call_id") + "{% endif %}"
_DEEPSEEK = (LIST_BEGIN, LIST_END, BEGIN, END, SEPARATOR)
_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")

PLAIN = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
FAMILIES = {
    "hermes": Family(
        _template('<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }} }</tool_call>'),
        ("<tool_call>", "</tool_call>"),
    ),
    "qwen3_coder": Family(
        _template(
            "<tool_call><function={{ f.name }}>{% for k, v in f.arguments | items %}"
            "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
        ),
        ("<tool_call>", "</tool_call>"),
    ),
    "llama3_json": Family(
        _template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }} }{# ipython #}', check=SINGLE),
        ("<|python_tag|>",),
    ),
    "mistral": Family(
        _template(NINE.replace("ID", "call.id") + "[TOOL_CALLS][{{ f | tojson }}]", check=_RESULT_ID),
        ("[TOOL_CALLS]",),
    ),
    "mistral_args": Family(
        _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", check=_RESULT_ID),
        ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    ),
    "deepseek_v3": Family(
        _template(BEGIN + "function" + SEPARATOR + "{{ f.name + '\n```json\n' + f.arguments }}```", tools=""), _DEEPSEEK
    ),
    "deepseek_v31": Family(
        _template(BEGIN + "{{ f.name }}" + SEPARATOR + "{{ '' + f.arguments }}", tools=""), _DEEPSEEK
    ),
    "openai": Family(
        _template(
            "{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}{{ m.thinking }}"
            "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}",
            check=SINGLE,
        ),
        _HARMONY,
        "<|start|>user<|message|>Hi<|end|><|start|>assistant",
    ),
}

ADD = Tool(
    "add",
    "Adds.",
    {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "object"}, "n": {"type": "integer"}}},
)
NOW = Tool("now")


class Answer(NamedTuple):
    content: str = ""
    calls: tuple[tuple[str, str], ...] = ()
    thought: str = ""


def dialect_of(name, tokens=None, *, thinks=False):
    return Dialect.detect(FAMILIES[name].template + "{# <think> #}" * thinks, tokens or {})


def reading_of(name, *, thinks=False, prompt=None, constraint=None, tools=(ADD, NOW)):
    prompt = FAMILIES[name].prompt if prompt is None else prompt
    return dialect_of(name, thinks=thinks).plan(prompt, Toolset(tools), constraint)[0]


def join(pieces):
    content, thought, calls = "", "", []
    for before, piece in pairwise([None, *pieces]):
        match piece:
            case Content(text):
                content += text
            case Thought(text):
                thought += text
            case CallStart(index, text):
                assert index == len(calls)
                calls.append((text, ""))
            case CallArguments(index, text):
                assert index == len(calls) - 1
                assert isinstance(before, CallStart | CallArguments), "no protocol can go back to a call"
                calls[-1] = (calls[-1][0], calls[-1][1] + text)
        assert text
    return Answer(content, tuple(calls), thought)


def read(reading, *chunks):
    if reading is None:
        return Answer("".join(chunks))
    reader = Reader(reading)
    pieces = [piece for chunk in chunks[:-1] for piece in reader.push(chunk)]
    return join(pieces + reader.push(chunks[-1], final=True))


def read_every_way(reading, text):
    whole = read(reading, text)
    assert read(reading, *text, "") == whole
    for cut in range(len(text) + 1):
        assert read(reading, text[:cut], text[cut:]) == whole
    return whole
