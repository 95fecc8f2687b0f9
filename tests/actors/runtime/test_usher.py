import http.client
import socket
import ssl
import subprocess
from contextlib import closing

from greenroom.actors.runtime.supervisor.listener import bind
from greenroom.actors.runtime.tls import tls_context
from greenroom.messages.config import Options


def ask(connection, method, path):
    with closing(connection):
        connection.request(method, path)
        reply = connection.getresponse()
        return reply.status, reply.read()


def test_silent_and_garbled_clients_hold_up_no_probe_and_the_next_client_is_the_gateways(capfd):
    with bind("127.0.0.1", 0) as listener:
        listener.post_usher(None)
        address = listener.getsockname()
        with socket.create_connection(address), socket.create_connection(address) as garbled:
            garbled.sendall(b"\x16\x03 nonsense\r\n\r\n")
            assert ask(http.client.HTTPConnection(*address), "GET", "/livez?a") == (200, b'{"status":"alive"}')
            assert ask(http.client.HTTPConnection(*address), "HEAD", "/readyz") == (503, b"")
            listener.hand_over()
        with socket.create_connection(address) as client, listener.accept()[0] as accepted:
            assert accepted.getpeername() == client.getsockname()
    assert capfd.readouterr().err == ""


def test_it_has_the_servers_certificate(tmp_path):
    pem, subject = tmp_path / "both.pem", ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", "-", *subject]
    pem.write_bytes(subprocess.run(make, check=True, capture_output=True).stdout)
    with bind("127.0.0.1", 0) as listener:
        listener.post_usher(tls_context(Options(ssl_certfile=str(pem))))
        connection = http.client.HTTPSConnection(
            *listener.getsockname(), context=ssl.create_default_context(cafile=pem)
        )
        assert ask(connection, "GET", "/livez")[0] == 200
