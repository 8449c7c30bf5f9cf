"""A resumed session on a broker that has one queue for each QoS, as RabbitMQ has from 3.12 on."""

import fakes

from mqnode import Node
from mqnode.mqtt.resume import Resume

STATUS = "devices/n/status"
QOS_0, QOS_1 = 0x30, 0x32


class Session:
    resumed, closed, pinged = True, False, False

    def __init__(self):
        self.asked, self.router = {}, None

    def subscribe(self, filters):
        self.asked.update(filters)

    def hand_to(self, router):
        self.router = router


def test_what_waited_at_qos_0_is_skipped_also_behind_the_first_status():
    node, session, got = Node(fakes.settings(id="n")), Session(), []
    node.command("pump")(got.append)
    node.subscribe("weather", lambda *message: got.append(message[1]))
    session.router = resume = Resume(node.link, {}, node.loop.sender.reporter, None)
    node.link.session, node.link.phase = session, "online"
    list(resume.drain(session, node.router.connected()))

    def deliver(topic, payload, flags):
        session.router.deliver(topic.encode(), payload, flags)

    deliver("weather", b"old", QOS_0)
    deliver("devices/n/set/pump", b"old", QOS_1)
    deliver(STATUS, b"online", QOS_1)
    assert session.asked[STATUS] == 0
    deliver(STATUS, b"online", QOS_1)
    deliver("weather", b"old", QOS_0)
    deliver("devices/n/set/pump", b"on", QOS_1)
    deliver(STATUS, b"online", QOS_0)
    deliver("weather", b"new", QOS_0)
    assert (got, session.asked[STATUS]) == ([b"on", b"new"], 1)
