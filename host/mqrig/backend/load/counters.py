"""What a broker says about itself under $SYS, as Mosquitto names it."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from mqrig.backend.load.fleet import wait_until
from mqrig.errors import RigError
from mqrig.mqtt.client import Client, Message
from mqrig.util.deadline import Pause

_UPTIME = "$SYS/broker/uptime"
_COUNTS = {
    "$SYS/broker/publish/messages/dropped": "dropped",
    "$SYS/broker/store/messages/count": "stored",
    "$SYS/broker/retained messages/count": "retained",
    "$SYS/broker/clients/connected": "clients",
}
_BURST_S = 0.2  # The values of one update come one by one, the uptime first.
_UPDATE_TIMEOUT_S = 15  # Mosquitto's default is one every 10 s.


@dataclass
class Counts:
    time_s: float = 0
    dropped: int = 0
    stored: int = 0
    retained: int = 0
    clients: int = 0

    @property
    def queued(self) -> int:
        return self.stored - self.retained


class BrokerCounters:
    def __init__(self, client: Client) -> None:
        self.updates, self.are_shown = [Counts()], False
        with suppress(RigError):  # Its access rules may hide them.
            client.listen([_UPTIME, *_COUNTS], self._note, qos=0)

    def fresh(self, pause: Pause) -> Counts | None:
        """The next update, or None from a broker that shows none: they are retained."""
        index = len(self.updates)
        if self.are_shown and wait_until(lambda: self.updates[index:], _UPDATE_TIMEOUT_S, pause):
            pause(_BURST_S)
            return self.updates[index]
        return None

    def _note(self, message: Message) -> None:
        if message.topic != _UPTIME:
            with suppress(ValueError):
                setattr(self.updates[-1], _COUNTS[message.topic], int(message.payload))
                self.are_shown = True
        elif not message.retained:
            self.updates.append(replace(self.updates[-1], time_s=time.time()))
