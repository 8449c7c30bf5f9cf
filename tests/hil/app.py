"""The app of the tests that need to know what the node does. It touches no pin."""

from mqnode import Node

node = Node()


@node.every(250)
def sample():
    node.telemetry({"text": "21.5 °C"})


@node.command("echo")
def echo(payload):
    node.state("echo", payload.decode())


@node.command("fail")
def fail(payload):
    raise ValueError("planted")


node.run()
