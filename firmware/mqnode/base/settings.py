"""Reads the deployed `node.json` and fills in the defaults."""

import json
import sys

import machine

from mqnode.base import Any, Settings

_DEFAULTS = """{"id":null,"prefix":"devices","deployed_s":0,"rig":false,"data_dir":"mqnode-data",
"folder":"","wifi":null,"time":{"server":"time.cloudflare.com","resync_s":3600},
"broker":{"tls":false,"keepalive_s":30,"max_message_bytes":4096,"max_inflight":16,"max_rate":0,
"write_only":false,"session":"always","retry_min_ms":500,"retry_max_ms":20000},
"outbox":{"max_bytes":524288,"flush_s":2,"drain_rate":200},
"loop":{"wait":"auto","watchdog_s":60,"health_s":60,"awake_budget_s":20,"awake_limit_s":3600,
"log_level":"info"}}"""


def complete(given: Settings | None) -> Settings:
    deployed = _deployed(not given)
    settings = _completed(given or deployed)
    if given and deployed.get("overrides"):
        _override(settings, _completed(deployed))
    settings["mac"] = _mac(deployed)
    settings["id"] = settings["id"] or "esp32-" + settings["mac"]
    settings.setdefault("app", deployed.get("app", {}))
    settings.pop("update_key", None)  # It stays on flash, where no app publishes it by mistake.
    if settings.get("format", 1) != 1:
        raise ValueError("node.json is from a newer mqrig; deploy the library with it")
    if not settings["broker"].get("host"):
        raise ValueError("the settings name no broker host")
    return settings


def deployed_roots() -> list[str]:
    """The paths of the root certificates, if the deployed settings use TLS."""
    settings = _completed(_deployed(False))
    broker = settings["broker"]
    return [settings["folder"] + name for name in broker["ca"]] if broker["tls"] else []


def _deployed(required: bool) -> Settings:
    launcher: Any = sys.modules.get("mqstart")
    problem = "no node.json on this board; run `mqrig deploy`, or pass Node(settings)"
    for folder in [launcher.settings_folder] if launcher else [p and p + "/" for p in sys.path]:
        try:
            with open(folder + "node.json") as file:
                settings: Settings = json.loads(file.read())
            settings["folder"] = folder
            return settings
        except OSError:
            pass
        except ValueError:
            problem = folder + "node.json is not JSON"
            break
    if required:
        raise ValueError(problem)
    return {}


def _completed(given: Settings) -> Settings:
    settings: Settings = json.loads(_DEFAULTS)
    for key, value in given.items():
        is_section = isinstance(settings.get(key), dict)
        settings[key] = settings[key] | (value or {}) if is_section else value
    broker = settings["broker"]
    broker.setdefault("port", 8883 if broker["tls"] else 1883)
    roots = broker.get("ca") or ()
    broker["ca"] = (roots,) if isinstance(roots, str) else roots
    return settings


def _mac(deployed: Settings) -> str:
    """A C5's or C6's `unique_id` is the start of a longer number, which a whole batch can share.

    A deploy writes their true MAC down, unless the board has its id and key from that number.
    """
    mac = machine.unique_id()
    if mac[3:5] in (b"\xff\xfe", b"\xfe\xff") and "deployed_s" not in deployed:
        mac = __import__("network").WLAN().config("mac")
    return deployed.get("mac") or mac.hex()


def _override(settings: Settings, rig: Settings) -> None:
    """In a test run the rig says who the node is and where it connects, whatever the app's dict."""
    for key in ("id", "prefix", "rig", "data_dir", "folder", "wifi", "deployed_s"):
        settings[key] = rig[key]
    for key in ("topics", "payload", "ethernet", "fallback"):
        settings.pop(key, None)
        if key in rig:
            settings[key] = rig[key]
    for key in ("host", "port", "tls", "username", "password", "ca", "cert", "key", "client_id"):
        settings["broker"][key] = rig["broker"].get(key)
    settings["time"]["server"] = rig["time"]["server"]
