"""`socket` for an mqnode app that uses it only through `requests`, `mip` or `ntptime`.

They fare as under `sockets`, for a fraction of the heap.
"""

import io
import socket

from mqtap import addresses, rig
from mqtap.base import Any


@rig.at_start
def _install() -> None:
    rig.replace("socket", socket, socket=_Datagrams, getaddrinfo=addresses.look_up)
    if "http" in rig.settings["tap"]:
        requests: Any = __import__("requests")
        requests.request = _request


def _request(method: str, url: str, *_: object, **__: object) -> object:
    from mqtap import web

    status, body = web.page(url)
    response = __import__("requests").Response(io.BytesIO(body))
    response.status_code, response.reason, response.headers = status, b"OK", {}
    return response


class _Datagrams(socket.socket):
    connect: Any = None

    def sendto(self, data: Any, address: Any) -> Any:
        return addresses.send_datagram(super(), data, address)
