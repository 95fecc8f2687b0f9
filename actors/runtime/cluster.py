"""What every process of a server knows of its cluster.

It is in the environment, which children inherit, so that the key is in no message, journal or command line.
"""

import os
import secrets

from greenroom.actors.runtime.core import StartError

KEY_VARIABLE = "GREENROOM_CLUSTER_KEY"

_HOST_VARIABLE = "GREENROOM_CLUSTER_HOST"
_LOOPBACK = "127.0.0.1"
_LEAST_KEY_CHARACTERS = 32  # Whoever has seen a handshake can try guesses at leisure.


def new_key() -> str:
    return secrets.token_hex(32)


def require_strong(key: str) -> None:
    if len(key) < _LEAST_KEY_CHARACTERS or not key.isprintable():
        raise StartError(f"the cluster's key needs {_LEAST_KEY_CHARACTERS} characters: try `openssl rand -hex 32`")


def join(key: str, host: str = _LOOPBACK) -> None:
    """For a supervisor, before it starts a child. A server that is alone has a key that nobody else does."""
    require_strong(key)
    os.environ.update({KEY_VARIABLE: key, _HOST_VARIABLE: host})


def own_host() -> str:
    """Where the other machines reach this one."""
    return os.environ.get(_HOST_VARIABLE, _LOOPBACK)
