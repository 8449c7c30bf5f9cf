"""`mqrig awake`"""

import logging
import time

from mqrig.cli.options import NodeNames
from mqrig.cli.output import say
from mqrig.cli.target import FleetOptions
from mqrig.fleet.awake import Sleeper
from mqrig.util.text import duration

log = logging.getLogger(__name__)


def command(
    nodes: NodeNames,
    where: FleetOptions,
    minutes: int = 10,
    clear: bool = False,
    wait: bool = True,
) -> None:
    """Keep a node that sleeps awake from its next wake on, so that you can deploy to it.

    Example: mqrig awake shed && mqrig deploy && mqrig awake shed --clear
    """
    node_id = nodes.one(where.settings.id)
    with Sleeper(*where.find(node_id)) as sleeper:
        if clear:
            sleeper.clear()
            say(f"{node_id} may sleep again")
            return
        if (wake_in_s := sleeper.seconds_to_wake()) is None:
            log.warning("The broker has no status of %s; check the id with `mqrig watch`", node_id)
        until_s = sleeper.keep_awake(60 * minutes, wake_in_s or 0)
        until = time.strftime("%a %H:%M", time.localtime(until_s))
        due = f"; it is due in {duration(wake_in_s)}" if wake_in_s else ""
        say(f"Asked {node_id} to stay awake until {until}{due}")
        if wait:
            sleeper.wait_until_awake(until_s)
            say(f"{node_id} is awake", "green")
