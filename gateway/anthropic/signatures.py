"""A thinking block's signature. It carries a thought that the client asks not to see to the next turn."""

from base64 import b64decode, b64encode

_CARRIER = "greenroom:"


def sign(hidden_thought: str) -> str:
    return _CARRIER + b64encode(hidden_thought.encode()).decode()


def hidden_thought(signature: str) -> str:
    """Another server's signature carries nothing that we can read."""
    try:
        return b64decode(signature.removeprefix(_CARRIER)).decode() if signature.startswith(_CARRIER) else ""
    except ValueError:
        return ""
