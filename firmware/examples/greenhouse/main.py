"""A greenhouse that mists itself when it gets too hot, with or without the network."""

from mqnode import Node
from mqnode.homeassistant import HomeAssistant
from mqnode.relay import Relay
from mqnode.setpoint import Setpoint
from mqnode.thermometer import Thermometer

SENSOR_PIN = 5
PUMP_PIN = 4
ACTIVE_LOW = False  # True for a relay module that switches on at a low level.
PERIOD_MS = 10_000
MAX_ON_MS = 2 * 60_000
REST_MS = 10 * 60_000

node = Node()
pump = Relay(
    node, "pump", PUMP_PIN, max_on_ms=MAX_ON_MS, rest_ms=REST_MS, active_low=ACTIVE_LOW, timer=0
)
limit = Setpoint(node, "limit_c", 30, low=10, high=50, step=0.5)
sensor = Thermometer(node, SENSOR_PIN)


@sensor.every(PERIOD_MS)
def regulate(temp_c: float | None) -> None:
    hysteresis_c = 1 if pump.is_on else 0
    pump.follow(temp_c is not None and temp_c > limit.value - hysteresis_c)
    node.state("sensor_fault", sensor.fault)
    if temp_c is not None:
        node.telemetry({"temp_c": temp_c})


CELSIUS = {"device_class": "temperature", "unit_of_measurement": "°C"}
home = HomeAssistant(node, "Greenhouse")
home.sensor("temp_c", "Temperature", expire_after=3 * PERIOD_MS // 1000, **CELSIUS)
home.binary_sensor("sensor_fault", "Sensor fault", device_class="problem")
home.switch(pump, "Pump")
home.number(limit, "Mist above", **CELSIUS)

node.run()
