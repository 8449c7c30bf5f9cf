"""`ssl`, which unlike `tls` verifies nothing unless told to."""

from standin import tls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PROTOCOL_TLS_CLIENT, PROTOCOL_TLS_SERVER = tls.PROTOCOL_TLS_CLIENT, tls.PROTOCOL_TLS_SERVER
CERT_NONE, CERT_OPTIONAL, CERT_REQUIRED = tls.CERT_NONE, tls.CERT_OPTIONAL, tls.CERT_REQUIRED


class SSLContext(tls.SSLContext):
    def __init__(self, protocol: int) -> None:
        super().__init__(protocol)
        self.verify_mode = CERT_NONE
        load = self.load_cert_chain
        self.load_cert_chain = lambda certfile, keyfile: load(_content(certfile), _content(keyfile))

    def load_verify_locations(self, cafile: "Any" = None, cadata: "Any" = None) -> None:
        super().load_verify_locations(_content(cafile) if cafile else cadata)


def wrap_socket(
    sock: object,
    key: "bytes | None" = None,
    cert: "bytes | None" = None,
    cert_reqs: int = CERT_NONE,
    cadata: "bytes | None" = None,
    do_handshake: bool = True,
    **options: object,
) -> tls.SSLSocket:
    context = SSLContext(PROTOCOL_TLS_SERVER if options.get("server_side") else PROTOCOL_TLS_CLIENT)
    context.verify_mode = cert_reqs
    if cert:
        context.load_cert_chain(cert, key)
    if cadata:
        context.load_verify_locations(cadata=cadata)
    return context.wrap_socket(sock, do_handshake, **options)


def _content(name_or_content: "str | bytes") -> bytes:
    if not isinstance(name_or_content, str):
        return name_or_content
    with open(name_or_content, "rb") as file:
        return bytes(file.read())
