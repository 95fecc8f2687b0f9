"""What another site's page may have a browser do here. Programs send none of the headers that this goes by."""

import re
from collections.abc import Iterable
from http import HTTPStatus
from ipaddress import IPv4Address, IPv6Address, ip_address

from aiohttp import hdrs, web

from greenroom.actors.runtime.core import StartError
from greenroom.gateway.errors import ApiError

SCENE_PATH, CHAOS_PATH = _OWN_PATHS = "/scene", "/chaos"  # For the server's own page, and for no other.

_FETCH_SITE = "Sec-Fetch-Site"  # No script can set or remove it. It is sent only over HTTPS and to localhost.
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^\s/?#@*]+")


class Origins:
    def __init__(self, allowed: Iterable[str], *, keyed: bool) -> None:
        self._allowed = {origin.rstrip("/") for origin in allowed}
        for origin in self._allowed - {"*", "null"}:
            if not _ORIGIN.fullmatch(origin):
                raise StartError(f"--allowed-origins: {origin!r} is no origin, such as https://example.com:8443")
        self._known_hosts = set(map(_host_of, self._allowed))
        self._keyed = keyed

    def check(self, request: web.Request) -> None:
        """CORS keeps a page from reading the answer to a form or a plain fetch, but not from sending one."""
        own = request.path in _OWN_PATHS
        if own and _is_foreign(request):
            raise _forbidden("Only this server's own page may call this route.")
        if not own and ("*" in self._allowed or self._allows(request)):
            return
        if _is_foreign(request) and _acts_unasked(request):
            raise _forbidden("Another site's page may not call this server: see --allowed-origins.")
        if self._may_be_rebound(request):
            raise _forbidden(
                "A browser may reach this server only as localhost or by its address, since it has no API key. "
                "For another name, set a key or list the page's origin in --allowed-origins."
            )

    def is_preflight(self, request: web.Request) -> bool:
        """A browser asks this before it sends any key."""
        asks = request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers
        return asks and self._allows(request)

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._allowed:
            response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if not self._allows(request):
            return
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = (
            "*" if "*" in self._allowed else request.headers[hdrs.ORIGIN]
        )
        response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = hdrs.RETRY_AFTER
        if self.is_preflight(request):
            asked = re.findall(r"[\w-]+", request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, ""), re.ASCII)
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = ", ".join(asked)
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_METHODS] = "GET, POST, DELETE"
            response.headers[hdrs.ACCESS_CONTROL_MAX_AGE] = "600"

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get(hdrs.ORIGIN)
        return origin is not None and request.path not in _OWN_PATHS and not self._allowed.isdisjoint(("*", origin))

    def _may_be_rebound(self, request: web.Request) -> bool:
        """A site can point its own name at 127.0.0.1, and its page then has this server's origin.

        It can't have a key, or a certificate that this server presents. Programs and proxies may use any name.
        """
        headers = request.headers
        from_a_browser = hdrs.ORIGIN in headers or headers.get(hdrs.USER_AGENT, "").startswith("Mozilla/")
        if self._keyed or not from_a_browser or request.secure or _FETCH_SITE in headers:
            return False
        local = request.get_extra_info("sockname")
        on_loopback = isinstance(local, tuple) and (address := _address(local[0])) and address.is_loopback
        return bool(on_loopback) and request.host not in self._known_hosts and _is_in_public_dns(request.host)


def _is_foreign(request: web.Request) -> bool:
    if site := request.headers.get(_FETCH_SITE):  # This one holds behind a proxy that changes the Host header.
        return site not in ("same-origin", "none")
    origin = request.headers.get(hdrs.ORIGIN)
    return origin is not None and _host_of(origin) != request.host


def _acts_unasked(request: web.Request) -> bool:
    """Any other call only reads, or comes after a preflight, which a proxy with CORS of its own may have allowed."""
    posts_a_form = request.method == hdrs.METH_POST and request.content_type != "application/json"
    return posts_a_form or hdrs.UPGRADE in request.headers


def _host_of(origin: str) -> str:
    return origin.partition("://")[2]


def _is_in_public_dns(host: str) -> bool:
    name = re.sub(r":\d*$", "", host).strip("[]").lower()
    return "." in name and not name.endswith(".localhost") and not _address(name)


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _forbidden(reason: str) -> ApiError:
    return ApiError(reason, status=HTTPStatus.FORBIDDEN, code="forbidden_origin")
