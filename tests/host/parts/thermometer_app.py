from mqnode import Node
from mqnode.thermometer import Thermometer

ROM = None

node = Node()
sensor = Thermometer(node, 4, ROM)
sensor.every(200)(lambda temp_c: node.telemetry([temp_c, sensor.fault]))
node.run()
