"""Leads any app's MQTT connection to the rig's broker, and measures the app from underneath.

It is loaded before the app, for a test run or a rehearsal only. It stands in for the image's
`socket`, `tls`, `select` and so on, so it works under any client and knows none by name.
An mqnode app measures itself, and gets only the parts that keep it from the world outside.
"""

import gc
import json

from mqtap import rig


def install(folder: str) -> None:
    """`folder` holds node.json. Only the parts that its `tap` section names are linked in."""
    _read_settings(folder)
    while rig.installers:
        rig.installers.pop(0)()
    if "holders" in rig.settings["tap"]["parts"]:
        gc.collect()
        rig.say("boot", heap_bytes=gc.mem_alloc())  # Nothing but the launcher came before.


def _read_settings(folder: str) -> None:
    with open(folder + "node.json") as file:
        given = json.load(file)
    further = ("id", "prefix", "deployed_s", "wifi") if "sockets" in given["tap"]["parts"] else ()
    for key in ("broker", "time", "tap") + further:
        rig.settings[key] = given[key]
    rig.settings["folder"] = folder
