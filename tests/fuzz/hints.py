"""Values that mean something, for the fields whose schema allows any string, number or object."""

import copy

from tests.vision import data_url, square

_SCHEMA = {"$ref": "#/components/schemas/DrawnSchema"}
_NAME = {"enum": ["add", "a", "b"]}
_TEXT = {"type": "string", "maxLength": 20}
_TOKEN = {"type": "integer", "minimum": 0, "maximum": 500}
_FEW = {"type": "integer", "minimum": 1, "maximum": 4}
_PATTERN = {"type": "string", "pattern": r"^([ab.]|\[0-9\]|\(a\|b\)|\\d|\(\))([*+?]|\{2,5\}|)[ab|^$]{0,2}$"}
_GRAMMAR = {"enum": ['start: "a" start?', 'root ::= "a" | ""', "start: /a*/"]}
_EFFORT = {"enum": ["none", "low"]}
_IMAGE = data_url(square("red", 8))
_URL = {"enum": [_IMAGE, _IMAGE[:60], "data:,", "x"]}


def _list(item, least=0):
    return {"type": "array", "items": item, "minItems": least, "maxItems": 3}


def _object(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _keyed(key, value):
    return {"type": "object", "propertyNames": key, "additionalProperties": value, "maxProperties": 3}


def _drawn_schema(inner):
    kind = {"enum": ["object", "object", "array", "string", "integer", "number", "boolean", "null"]}
    bound = {"type": "integer", "minimum": -3, "maximum": 300}
    nested = {"properties": _keyed(_NAME, inner), "items": inner, "anyOf": _list(inner), "allOf": _list(inner)}
    return _object(
        type={"anyOf": [kind, _list(kind)]},
        required=_list(_NAME),
        pattern=_PATTERN,
        format={"enum": ["date", "uuid", "other"]},
        enum=_list({"type": ["string", "number", "null"]}),
        **dict.fromkeys(["minimum", "maximum", "minLength", "maxItems", "multipleOf"], bound),
        **{"$ref": {"enum": ["#", "#/properties/a"]}},
        **nested if inner else {},
    ) | {"maxProperties": 3}


# By a field's name, or by its object's title and its name.
_HINTS = {
    "model": {"const": ""},
    "timeout": {"enum": [1e-9, 0.002, 60, 60]},
    **dict.fromkeys(["n", "min_tokens", "max_tokens_per_doc", "dimensions", "top_n"], _FEW),
    "truncate_prompt_tokens": {"enum": [-1, 1, 2, 30]},
    **dict.fromkeys(["allowed_token_ids", "stop_token_ids", "tokens"], _list(_TOKEN, 1)),
    "logit_bias": _keyed({"enum": [str(token) for token in (2, 5, *range(502, 509))]}, {"enum": [-100, 9, 99, 100]}),
    **dict.fromkeys(["parameters", "input_schema", "schema", "json", "guided_json"], _SCHEMA),
    **dict.fromkeys(["regex", "guided_regex"], _PATTERN),
    **dict.fromkeys(["grammar", "guided_grammar"], _GRAMMAR),
    **dict.fromkeys(["name", "namespace", "call_id", "tool_use_id", "tool_call_id"], _NAME),
    "arguments": {"enum": ["{}", '{"a": 1}', "[", ""]},
    **dict.fromkeys(["url", "image_url", "video_url"], _URL),
    "data": {"const": _IMAGE.partition(",")[2]},
    "previous_response_id": {"const": ""},
    "chat_template_kwargs": _object(enable_thinking={}, reasoning_effort={}),
    **dict.fromkeys(["effort", "reasoning_effort"], _EFFORT),
    "display": {"const": "omitted"},
    "language": {"enum": ["en", "Spanish"]},
    "languages": _list({"enum": ["en", "es", "de"]}),
    "Part.text": _TEXT,
    "Part.type": {"enum": ["text", "input_text", "output_text", "refusal", "image_url", "input_image"]},
    "Block.text": _TEXT,
    "Block.id": _NAME,
    "Block.type": {"enum": ["text", "text", "thinking", "tool_use", "tool_result", "image", "document"]},
    "Source.type": {"enum": ["base64", "url", "text", "content"]},
    "ToolChoice.type": {"enum": ["function", "custom", "allowed_tools", "namespace"]},
    "ToolSpec.type": {"enum": ["function", "custom", "namespace", "web_search"]},
}
_ALWAYS = {
    "Part": ["text"],
    "Block": ["text", "id", "name", "tool_use_id"],
    "ToolSpec": ["name"],
    "Message": ["content"],
}


def with_hints(document):
    """Only for drawing requests: replies share some of these schemas."""
    document = copy.deepcopy(document)
    named = document["components"]["schemas"]
    bodies = [item["post"]["requestBody"]["content"] for item in document["paths"].values() if "post" in item]
    for schema in [*named.values(), *(content["schema"] for body in bodies for content in body.values())]:
        title, properties = schema.get("title"), schema["properties"]
        for name, own in properties.items():
            if name != "type" or "enum" not in own:
                properties[name] = _HINTS.get(f"{title}.{name}") or _HINTS.get(name, own)
        schema["required"] = sorted({*schema["required"], *_ALWAYS.get(title, ())})
        schema["additionalProperties"] = False
    named["DrawnSchema"] = _drawn_schema(_drawn_schema(None))
    return document
