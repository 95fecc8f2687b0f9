"""The server's certificate."""

import ssl

from greenroom.actors.runtime.core import StartError
from greenroom.messages.config import Options


def tls_context(options: Options) -> ssl.SSLContext | None:
    if options.ssl_certfile is None:
        if options.ssl_keyfile is not None:
            raise StartError("--ssl-keyfile needs --ssl-certfile")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")  # Or OpenSSL would prompt.
    except OSError as error:
        cause = "they aren't a matching, unencrypted PEM pair" if isinstance(error, ssl.SSLError) else error.strerror
        raise StartError(f"can't load --ssl-certfile and --ssl-keyfile: {cause}") from error
    return context
