"""What all wire types share."""

import msgspec

# All that msgspec raises for bytes that it can't decode, as JSON or as msgpack.
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class Value(msgspec.Struct, frozen=True, omit_defaults=True):
    """Part of a message. Fields go by name, so that the debug commands can read any version."""


class Message(Value, frozen=True, tag=True):
    """Something that one process tells another. Its class name is its `type` on the wire."""
