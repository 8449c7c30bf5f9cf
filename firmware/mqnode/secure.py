"""The TLS context. The broker's certificate and name are always checked."""

import tls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mqnode.settings import Settings


def make_context(broker: "Settings", folder: str) -> "Any":
    def read(name: str) -> bytes:
        try:
            with open(folder + name, "rb") as file:
                return bytes(file.read())
        except OSError:
            raise ValueError("cannot read " + folder + name)

    roots = broker.get("ca")
    if not roots:
        raise ValueError("no root certificate on the board; set `ca` and deploy again")
    context: Any = tls.SSLContext(tls.PROTOCOL_TLS_CLIENT)
    context.verify_mode = tls.CERT_REQUIRED
    for name in [roots] if isinstance(roots, str) else roots:
        context.load_verify_locations(read(name))
    if broker.get("cert"):
        context.load_cert_chain(read(broker["cert"]), read(broker["key"]))
    return context
