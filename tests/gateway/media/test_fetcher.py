import gzip

import pytest

from greenroom.gateway.errors import ApiError
from greenroom.gateway.media.fetcher import MAX_REDIRECTS, Fetcher
from tests.media_hosts import media_host

MOST_BYTES = 1 << 20


@pytest.fixture
def host():
    with media_host() as host:
        yield host


async def fetch(url, hosts=("127.0.0.1",), sizes=None, **options):
    def check_size(size_bytes):
        (sizes if sizes is not None else []).append(size_bytes)
        if size_bytes > MOST_BYTES:
            raise ApiError("too large")

    return (await Fetcher(hosts, **options).fetch(url, check_size)).getvalue()


async def test_only_a_listed_host_is_asked(host):
    url, port = host.put("/a", b"file", host="localhost"), host.server_port
    for hosts in ((), ("127.0.0.1",), ("host",), (f"localhost:{port + 1}",)):
        with pytest.raises(ApiError, match="localhost, which the server's --allowed-media-domains"):
            await fetch(url, hosts)
    for disguise in (f"http://127.0.0.1@localhost:{port}/a", f"http://localhost:{port}#@127.0.0.1/a"):
        with pytest.raises(ApiError, match="host localhost"):
            await fetch(disguise)
    assert not host.heard
    for hosts in (("LocalHost",), (f"localhost:{port}",)):
        assert await fetch(url.replace("http://localhost", "HTTP://LOCALHOST"), hosts) == b"file"


async def test_each_redirect_is_checked(host):
    host.put("/file", b"file")
    assert await fetch(host.put("/near", status=302, Location="file")) == b"file"
    away = host.put("/away", status=307, Location=host.put("/private", b"file", host="localhost"))
    with pytest.raises(ApiError, match="redirects to the host localhost"):
        await fetch(host.put("/first", status=301, Location=away))
    assert host.paths() == ["/near", "/file", "/first", "/away"]
    with pytest.raises(ApiError, match=f"more than {MAX_REDIRECTS} times"):
        await fetch(host.put("/loop", status=302, Location="/loop"))


async def test_no_local_file_is_read(host, tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"file")
    redirect = host.put("/a", status=302, Location=path.as_uri())
    for url in (path.as_uri(), f"file://127.0.0.1{path}", str(path), redirect, redirect.replace("http", "ftp")):
        with pytest.raises(ApiError, match="no http or https"):
            await fetch(url)


async def test_the_environments_proxy_and_passwords_are_not_used(host, tmp_path, monkeypatch):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login made password up\n")
    with media_host() as proxy:
        for name, value in {"NETRC": str(netrc), "http_proxy": proxy.put(""), "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        assert await fetch(host.put("/a", b"file")) == b"file"
    assert not proxy.heard and "Authorization" not in host.heard[0][1]


async def test_a_signed_url_goes_out_as_written_and_a_careless_one_escaped(host):
    await fetch(host.put("/a%7Eb") + "?key=x%2Fy%3D")
    await fetch(host.put("/a%20%C3%A9").replace("%20%C3%A9", " é"))
    assert host.paths() == ["/a%7Eb?key=x%2Fy%3D", "/a%20%C3%A9"]


async def test_a_large_file_is_given_up_early_however_it_is_sent(host):
    assert await fetch(host.put("/small", gzip.compress(b"file"), Content_Encoding="gzip")) == b"file"
    packed = host.put("/packed", gzip.compress(bytes(50 << 20), 1), Content_Encoding="gzip")
    for url in (host.put("/unsized", bytes(8 << 20)), packed):
        with pytest.raises(ApiError, match="too large"):
            await fetch(url, sizes=(sizes := []))
        assert max(sizes) < 2 * MOST_BYTES
    with pytest.raises(ApiError, match="too large"):
        await fetch(host.put("/announced", None, Content_Length=str(1 << 40)))


async def test_a_failure_says_why_and_does_not_quote_the_url(host):
    causes = {
        host.put("/secret-a", status=403): "HTTP 403",
        host.put("/secret-b", b"fi", Content_Length="4"): "ClientPayloadError",
        host.put("/secret-c", status=302, Location="http://[secret"): "not a valid URL",
        "http://127.0.0.1:port/secret": "not a valid URL",
    }
    for url, cause in causes.items():
        with pytest.raises(ApiError, match=cause) as raised:
            await fetch(url)
        assert "secret" not in raised.value.message
    with pytest.raises(ApiError, match=r"more than 0\.1 s"):
        await fetch(host.put("/stalled", None), most_s=0.1)
