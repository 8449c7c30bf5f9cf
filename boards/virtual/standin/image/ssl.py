"""`ssl`, which wraps `tls` as the image's does, and unlike it verifies nothing unless told to."""

import tls

from standin import Any

PROTOCOL_TLS_CLIENT, PROTOCOL_TLS_SERVER = tls.PROTOCOL_TLS_CLIENT, tls.PROTOCOL_TLS_SERVER
CERT_NONE, CERT_OPTIONAL, CERT_REQUIRED = tls.CERT_NONE, tls.CERT_OPTIONAL, tls.CERT_REQUIRED


class SSLContext:
    def __init__(self, protocol: int) -> None:
        self._context: Any = tls.SSLContext(protocol)
        self.verify_mode: int = tls.CERT_NONE

    def load_cert_chain(self, certfile: "str | bytes", keyfile: "str | bytes") -> None:
        self._context.load_cert_chain(_content(certfile), _content(keyfile))

    def load_verify_locations(self, cafile: Any = None, cadata: Any = None) -> None:
        self._context.load_verify_locations(_content(cafile) if cafile else cadata)

    def wrap_socket(
        self,
        sock: object,
        server_side: bool = False,
        do_handshake_on_connect: bool = True,
        server_hostname: "str | None" = None,
    ) -> Any:
        self._context.verify_mode = self.verify_mode
        return self._context.wrap_socket(
            sock,
            server_side=server_side,
            do_handshake_on_connect=do_handshake_on_connect,
            server_hostname=server_hostname,
        )


def wrap_socket(
    sock: object,
    server_side: bool = False,
    key: Any = None,
    cert: Any = None,
    cert_reqs: int = tls.CERT_NONE,
    cadata: "bytes | None" = None,
    server_hostname: "str | None" = None,
    do_handshake: bool = True,
) -> Any:
    context = SSLContext(tls.PROTOCOL_TLS_SERVER if server_side else tls.PROTOCOL_TLS_CLIENT)
    context.verify_mode = cert_reqs
    if cert:
        context.load_cert_chain(cert, key)
    if cadata:
        context.load_verify_locations(cadata=cadata)
    return context.wrap_socket(sock, server_side, do_handshake, server_hostname)


def _content(name_or_content: "str | bytes") -> bytes:
    if not isinstance(name_or_content, str):
        return name_or_content
    with open(name_or_content, "rb") as file:
        return bytes(file.read())
