from hashlib import sha256

import msgspec

from greenroom.messages.sessions import Letter, Packet
from greenroom.messages.wire import MESSAGE_VERSION, ControlMessage, CoreMessage, Post, Probe, Receipt

WITHIN_A_SERVER = CoreMessage | ControlMessage | Post | Probe | Receipt
DIGESTS = {1: "3b7e3ad8689fbb2c"}


def without_prose(schema):
    if isinstance(schema, dict):
        prose = [key for key in ("description", "title") if isinstance(schema.get(key), str)]
        return {key: without_prose(value) for key, value in schema.items() if key not in prose}
    return list(map(without_prose, schema)) if isinstance(schema, list) else schema


def test_a_change_to_the_wire_types_comes_with_a_new_message_version():
    """`greenroom swap` trusts the number, and journals are stamped with it: older ones then need a migration."""
    schema = without_prose(msgspec.json.schema(tuple[WITHIN_A_SERVER, Packet, Letter]))
    assert sha256(msgspec.json.encode(schema, order="sorted")).hexdigest()[:16] == DIGESTS[MESSAGE_VERSION]
