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


def commands_run(*wakes):
    """Each wake is the packet id of its one command, and how many large messages came before it."""
    node, got, ids = Node(fakes.settings(id="n")), [], (1, None)
    node.command("pump")(got.append)
    for packet_id, oversize in wakes:
        session, learnt = Session(), {}
        session.received_id, session.oversize = packet_id, oversize
        node.link.session = session
        resume = Resume(node.link, learnt, node.loop.sender.reporter, ids)
        resume.deliver(b"devices/n/set/pump", b"%d" % packet_id, QOS_1)
        ids = packet_id, learnt["counts_on"]
    return [int(each) for each in got]


def test_only_packet_ids_that_counted_on_and_then_go_back_are_a_replay():
    assert commands_run((2, 0), (2, 0), (2, 0), (3, 0)) == [2, 3]
    around = [2, 3, 30_000, 60_000, 65_534, 65_535, 1, 2]
    assert commands_run(*[(each, 0) for each in around]) == around
    # From 1 at each connect, where a message that is skipped for its size takes an id too.
    assert commands_run((2, 1), (1, 0), (1, 0), (2, 1), (2, 1)) == [2, 1, 1, 2, 2]
