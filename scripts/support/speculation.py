"""The requests of scripts/bench-speculation."""

import random

from greenroom.gateway.bench.workloads import SHAPES

CODE = '''import csv
from dataclasses import dataclass


@dataclass
class Item:
    name: str
    price: float
    count: int = 0


def load_items(path):
    """Read the stock from a CSV file."""
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    return [Item(row["name"], float(row["price"]), int(row["count"])) for row in rows]


def total_value(items):
    return sum(item.price * item.count for item in items)


def restock(items, minimum=5):
    """Return the orders that bring every item up to the minimum."""
    orders = {}
    for item in items:
        if item.count < minimum:
            orders[item.name] = minimum - item.count
    return orders
'''

NOTICE = """The library on Mill Street will close for repairs on the first of March and open again in the last week of \
May. While it is closed, books can be returned at the town hall, where a desk will be staffed on weekday mornings. No \
fines will be charged for loans that fall due during the repairs.

The reading room gets a new roof, wider doors and a lift to the upper floor. The children's section moves to the \
ground floor, next to the garden, and the local history collection moves upstairs into a room with controlled \
humidity. The work is paid for by a regional grant and by the sale of the old depot.

Members who need a book that the town hall does not have can order it from any other branch in the county, free of \
charge. Orders placed before noon usually arrive within two working days."""

_PERSON = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string", "maxLength": 24},
        "year_of_birth": {"type": "integer", "minimum": 1000, "maximum": 2000},
        "country_of_origin": {"type": "string", "maxLength": 16},
        "field_of_research": {"enum": ["theoretical physics", "organic chemistry", "number theory"]},
        "won_a_nobel_prize": {"type": "boolean"},
    },
    "required": ["full_name", "year_of_birth", "country_of_origin", "field_of_research", "won_a_nobel_prize"],
    "additionalProperties": False,
}
_QUESTIONS = (
    "Why is the sky blue? Explain it to a child.",
    "Give me some advice for my first week in a new job.",
    "What are the differences between a process and a thread?",
)


def _chat(text, max_tokens, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "temperature": 0} | fields


_ONE_AT_A_TIME = {
    "edit": [
        _chat(f"```python\n{CODE}```\n\nRename the field `count` to `quantity`. Reply with the whole file.", 224),
        _chat(f"```python\n{CODE}```\n\nAdd type hints to every function. Reply with the whole file.", 224),
    ],
    "quote": [
        _chat(f"{NOTICE}\n\nRepeat the text above word for word.", 160),
        _chat(f"Correct the spelling in this text:\n\n{NOTICE.replace('repairs', 'repares')}", 160),
    ],
    "schema": [
        _chat(f"Describe {name} as JSON.", 96, structured_outputs={"json": _PERSON})
        for name in ("Marie Curie", "Carl Gauss")
    ],
    "chat": [_chat(question, 96) for question in _QUESTIONS],
    "sampled": [_chat(question, 96, temperature=0.7, seed=seed) for seed, question in enumerate(_QUESTIONS)],
}
_YARDSTICK = ("single", "batch", "prefill", "agents")
# A model answers the yardstick's random prompts with loops, which flatter a lookup. Sampled hot, they give it nothing.
NAMES = (*_ONE_AT_A_TIME, *_YARDSTICK, *(f"hot-{name}" for name in _YARDSTICK))


def workload(name, seed, scale):
    """Its turns, each a list of requests, and how many of a turn's are open at once."""
    if name in _ONE_AT_A_TIME:
        return [[body] for body in _ONE_AT_A_TIME[name]], 1
    shape, rng = SHAPES[name.removeprefix("hot-")].scaled(scale), random.Random(seed)
    fields = {"max_tokens": shape.new_tokens, "ignore_eos": True, "temperature": int(name.startswith("hot-"))}
    shared, *own = (
        rng.choices(range(1000, 20000), k=tokens)
        for tokens in (shape.shared_tokens, *[shape.own_tokens] * shape.requests)
    )
    bodies = [{"prompt": shared + tokens, "seed": number} | fields for number, tokens in enumerate(own)]
    return [bodies] if shape.concurrency > 1 else [[body] for body in bodies], shape.concurrency
