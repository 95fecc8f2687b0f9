"""Who may call: API keys, browser origins and TLS."""

import hmac
import os
from functools import cache
from hashlib import sha256
from http import HTTPStatus
from pathlib import Path

from aiohttp import hdrs, web

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.tls import tls_context
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.origins import Origins
from greenroom.messages.config import KEY_VARIABLES, Options

TENANT = web.RequestKey("tenant", str)


class Access:
    def __init__(self, options: Options) -> None:
        self.tls = tls_context(options)
        self._digests = [_digest(key) for key in dict.fromkeys(_keys(options))]
        self.origins = Origins(options.allowed_origins, keyed=bool(self._digests))

    @property
    def tenants(self) -> int:
        return len(self._digests)

    def owner(self, tenant: str) -> bytes:
        """Stands for a tenant's key itself. Its place in the list may be another key's after a swap."""
        return self._digests[int(tenant.removeprefix("key-")) - 1] if tenant else b""

    def tenant(self, request: web.Request) -> str:
        """Names the request's key by its place in the list, since the name goes into journals and taps."""
        self.origins.check(request)
        if not self._digests:
            return ""
        scheme, _, bearer = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        for offered in map(
            _digest, (bearer if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
        ):
            if found := [
                number for number, known in enumerate(self._digests, 1) if hmac.compare_digest(offered, known)
            ]:
                return f"key-{found[0]}"
        raise ApiError("The API key is missing or wrong.", status=HTTPStatus.UNAUTHORIZED, code="invalid_api_key")


# Read once in the understudy: a restarted gateway needs no file, and a swapped one reads them afresh.
load_access = cache(Access)


def _digest(key: str) -> bytes:
    return sha256(key.strip().encode(errors="replace")).digest()


def _keys(options: Options) -> list[str]:
    keys = list(options.api_key)
    if not all(key.strip() for key in keys):  # As from an unset shell variable. Going on would leave the server open.
        raise StartError("--api-key is empty")
    for variable in KEY_VARIABLES:
        keys += os.environ.get(variable, "").replace(",", " ").split()
    if options.api_key_file is not None:
        keys += _keys_in(options.api_key_file)
    return keys


def _keys_in(name: str) -> list[str]:
    try:
        data = Path(name).expanduser().read_bytes()
        lines = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise StartError(f"can't read --api-key-file {name}: {getattr(error, 'strerror', 'it is not text')}") from error
    keys = [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]
    if not keys:
        raise StartError(f"--api-key-file {name} holds no key")
    return keys
