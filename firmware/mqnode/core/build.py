"""Builds a node's parts and joins them. Let go afterwards, so it must leave no lambda behind."""

import os
import sys

from mqnode.base import Any, Settings, chip, log, store, uptime_ms
from mqnode.base.topics import Topics
from mqnode.core.loop import Loop
from mqnode.mqtt.link import Link
from mqnode.route.router import Router
from mqnode.send.outbox import Drops, Outbox
from mqnode.send.readings import Readings
from mqnode.send.reporter import Reporter
from mqnode.send.sender import Sender
from mqnode.timing import Context


def build_layout(settings: Settings, formatter: object) -> tuple[Topics, Any]:
    """The topics, and the forms of payloads unless all is as usual."""
    if not (formatter or "topics" in settings or "payload" in settings):
        return Topics(settings["prefix"], settings["id"]), None
    from mqnode.route.forms import Forms
    from mqnode.route.templates import Templates

    topics = Templates(settings, bool(formatter))
    return topics, Forms(topics, settings.get("payload", {}), formatter)


def build_loop(settings: Settings, topics: Topics, forms: Any, describe: Any, version: str) -> Loop:
    options, cause = settings["loop"], chip.reset_cause()
    log.set_level(options["log_level"])
    log.info("boot %s, mqnode %s, reset: %s" % (settings["id"], version, cause))
    context = Context(settings, os.urandom(8).hex())
    if store.recall("log_saved"):
        _restore_log(settings["data_dir"], context.clock.steady_ms() - uptime_ms())
    link = Link(context, topics.of("status"))
    if store.recall("quiet_wakes") and cause == "deep-sleep":
        link.retry_in(1000 * options["awake_budget_s"])
    readings = Readings(forms.topic if forms else topics.of("telemetry"), context)
    publishes = Outbox("queue", Drops("publishes"), context)
    reporter = Reporter(topics, context, describe, publishes, readings)
    reporter.inform(_facts(settings, context.clock.boot, version))
    sender = Sender(link, reporter, publishes, readings)
    if readings.topic and forms and forms.reshapes_readings:
        from mqnode.send.parts import Parts

        sender.add_store(Parts(readings, forms.reading))
    elif readings.topic:
        sender.add_store(readings)
    return Loop(link, sender, context)


def build_router(settings: Settings, topics: Any, loop: Loop, publish: Any) -> Router:
    kind, decode = settings.get("payload", {}).get("commands", "plain"), None
    if kind != "plain":
        from mqnode.route.rpc import Calls

        decode = Calls(topics, kind == "azure", publish).decode
    router, is_templated = Router(topics, loop.call, decode), type(topics) is not Topics
    if is_templated:
        router.filters()  # The built-in topics themselves may overlap.
        for each in topics.error_filters:
            router.subscribe(each, topics.broker_error, 0, False)
    router.listen("set/+" if kind == "thingsboard" else "set/#")  # It knows no other filter.
    if not (is_templated and settings["broker"]["write_only"]):
        router.serve("status", loop.sender.reporter.hear_status)
    if topics.of("resend") and not store.recall("no_notice"):
        of_ingest = build_layout(settings | {"id": "_ingest"}, None)[0]
        router.look_at(of_ingest.of("set/_receipt").decode())
    loop.link.attach(router, loop.sender)
    return router


def _restore_log(folder: str, boot_ms: int) -> None:
    """What `shutdown.save_log` kept. Such a line is from before this boot's uptime 0."""
    store.remember("log_saved", None)
    for steady_ms, level, text in store.load(folder + "/unsent-log.json", list) or ():
        log.keep(steady_ms - boot_ms, level, text)


def _facts(settings: Settings, boot: str, version: str) -> dict[str, object]:
    return {
        "boot": boot,
        "mac": settings["mac"],
        "mqnode": version,
        "micropython": "%d.%d.%d" % sys.implementation.version[:3],
        "machine": sys.implementation._machine,
        "reset": chip.reset_cause(),
        "resets": store.recall("resets") or 0,
        "crash": store.recall("crash"),
        "keepalive_s": settings["broker"]["keepalive_s"],
        "rig": settings["rig"],
        "next_due_s": settings["loop"]["health_s"],
    }
