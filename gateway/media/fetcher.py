"""Downloading what a client links to, from the hosts that the operator allows and no other."""

import asyncio
import io
import re
from collections.abc import Callable, Iterable
from http import HTTPStatus

import aiohttp
from yarl import URL

from greenroom.gateway.errors import ApiError

MAX_FETCH_S = 30.0
MAX_REDIRECTS = 5

_REDIRECTS = (301, 302, 303, 307, 308)
_BLOCK_BYTES = 1 << 18
_HEADERS = {"User-Agent": "greenroom"}
_ESCAPED = re.compile(r"[!-~]+")


class Fetcher:
    def __init__(self, hosts: Iterable[str], most_s: float = MAX_FETCH_S) -> None:
        """Each is a name or an address, and may have a port."""
        self._hosts = {host.lower() for host in hosts}
        self._most_s = most_s

    async def fetch(self, link: str, check_size: Callable[[int], None]) -> io.BytesIO:
        """`check_size` is told how large the file has grown, once decompressed. No error quotes more than a host."""
        try:
            # With `trust_env` off, no proxy or password of the server's is used on a client's behalf.
            session = aiohttp.ClientSession(headers=_HEADERS, cookie_jar=aiohttp.DummyCookieJar(), trust_env=False)
            async with asyncio.timeout(self._most_s), session:
                return await self._follow(session, _parse(link), check_size)
        except TimeoutError:
            raise ApiError(f"The media URL took more than {self._most_s:g} s to fetch.") from None
        except aiohttp.ClientConnectorCertificateError as error:  # This is a ValueError too.
            cause = getattr(error.certificate_error, "verify_message", "")
            raise ApiError(f"The media URL's server has a certificate that is not trusted: {cause}.") from None
        except ValueError:
            raise ApiError("The media URL, or one that it redirects to, is not a valid URL.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(f"The media URL could not be fetched: {type(error).__name__}.") from None

    async def _follow(self, session: aiohttp.ClientSession, url: URL, check_size: Callable[[int], None]) -> io.BytesIO:
        for redirects in range(MAX_REDIRECTS + 1):
            self._check(url, "redirects to" if redirects else "names")
            async with session.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS and (location := response.headers.get("Location")):
                    url = url.join(_parse(location))
                    continue
                if response.status != HTTPStatus.OK:
                    raise ApiError(f"The media URL's server answered with HTTP {response.status}.")
                check_size(response.content_length or 0)
                file = io.BytesIO()
                async for block in response.content.iter_chunked(_BLOCK_BYTES):
                    file.write(block)
                    check_size(file.tell())
                return file
        raise ApiError(f"The media URL redirects more than {MAX_REDIRECTS} times.")

    def _check(self, url: URL, verb: str) -> None:
        """It is this same object that is then connected to, so no second parser can read another host in it."""
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise ApiError(f"The media URL {verb} no http or https address. Send the file in a `data:` URL.")
        host = url.raw_host.lower()
        if not self._hosts & {host, f"{url.host_subcomponent}:{url.port}".lower()}:
            raise ApiError(
                f"The media URL {verb} the host {host[:100]}, which the server's --allowed-media-domains doesn't list. "
                "Send the file in a `data:` URL."
            )


def _parse(link: str) -> URL:
    """A signed URL must go out as it was written."""
    return URL(link, encoded=bool(_ESCAPED.fullmatch(link)))
