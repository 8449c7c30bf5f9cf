"""Finds nodes at their brokers, and rolls an update out: one of each kind first, then batches."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from mqrig.boards.deploy.checks import check_client_ids, check_key_stays, check_network
from mqrig.boards.deploy.files import Interrupted
from mqrig.boards.deploy.identity import is_rehearsal, login_for
from mqrig.errors import CheckFailed, MqrigError, RigError, UsageError, on_failure
from mqrig.fleet.known import known_nodes
from mqrig.fleet.update.channel import Channel
from mqrig.fleet.update.job import Measure, Progress, RolledBack, Terms, Update
from mqrig.fleet.update.kinds import Kind, kind_of
from mqrig.fleet.watch.watcher import FleetWatcher, read_states
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import Client
from mqrig.node.fleet import NodeState
from mqrig.node.topics import Topics
from mqrig.project.app import read_app
from mqrig.project.bundle import Bundle, Deployment, build_bundle
from mqrig.project.folder import explain_miss, name_what_stays
from mqrig.settings import Settings, change_settings

log = logging.getLogger(__name__)

_REDRAW_S = 0.1
_RATE_SHARE = 0.5  # Of a broker's limit; the rest is for the node's own messages.
_STOPPED = "left as it was, since the rollout has stopped"


class Fleet(ExitStack):
    """`url` and `prefix` say where the nodes are now, if the settings are about to move them."""

    def __init__(
        self,
        settings: Settings,
        key: bytes,
        url: BrokerAddress | str | None = None,
        prefix: str | None = None,
    ) -> None:
        super().__init__()
        self._settings, self._key, self._url = settings, key, url
        self._moved_from = {} if prefix is None else {"prefix": prefix}
        self._own = cache(lambda each: change_settings(settings.device(each), {"id": each}))
        self._connect = cache(lambda address: self.enter_context(Client(address)))
        self._connecting = threading.Lock()
        self._cancelled, self._stopped = threading.Event(), threading.Event()

    def find_all(self, db: str | None = None) -> list[str]:
        """The settings' devices, and the nodes that the broker knows; those online come first."""
        here = self._here(self._settings)
        topics, known = Topics.of(here), partial(known_nodes, here, db)
        names = [name for name in ("info", "status") if topics.has(name)] or ["info"]
        with FleetWatcher(self._address(here), topics, known=known, names=names) as watcher:
            if watcher.by_name:
                log.warning("%s", watcher.by_name)
            elif watcher.incomplete:
                raise RigError("the broker does not list all of its nodes; name them")
        ids = {*self._settings.devices}
        for node in watcher.view:
            if node.version and _is_id(node.id):
                ids.add(node.id)
            elif "mqnode" in node.info and not node.info.get("rig") and node.id not in ids:
                log.warning("%s is left out: it has no update key until a deploy", node.id)
        if not ids:
            raise RigError(f"no node at {topics('info')} has an update key")
        online = {node.id for node in watcher.view if node.status == "online"}
        return sorted(ids, key=lambda node_id: (node_id not in online, node_id))

    def states(self, ids: Sequence[str]) -> dict[str, NodeState]:
        """As far as the broker shows them."""
        here = self._here(self._settings)
        try:
            return read_states(self._address(here), Topics.of(here), ids).nodes
        except MqrigError as error:
            log.warning("Cannot see which nodes sleep, or what they run: %s", error)
            return {}

    def roll_out(
        self,
        app: Path,
        nodes: Sequence[Progress],
        terms: Terms,
        batch: int,
        measure: Measure | None = None,
        redraw: Callable[[], None] = lambda: None,
        first: Sequence[str] = (),
    ) -> Iterator[Progress]:
        """Nodes go alone, those in `first` before all, until one of each kind has taken it."""
        bundles = self._bundles(app, [node.id for node in nodes])
        states = self.states([*bundles]) if nodes[1:] else {}
        kinds = {each: kind_of(self._own(each), states.get(each)) for each in bundles}
        waiting = sorted(nodes, key=lambda n: ([*first, n.id].index(n.id), kinds[n.id].sleeps))
        all_sleep = all(kind.sleeps for kind in kinds.values())
        proven: set[Kind] = set()
        while waiting and not self._stopped.is_set():
            pilots = (n for n in waiting if n.id in first or kinds[n.id] not in proven)
            pilot = None if terms.dry_run else next(pilots, None)
            some = [pilot] if pilot else waiting[:batch]
            waiting = [n for n in waiting if n is not pilot] if pilot else waiting[batch:]
            if pilot and waiting:
                log.info("%s goes alone, as %s", pilot.id, kinds[pilot.id])
            # A sleeper cannot be measured, so it is excused if another node can.
            is_measured = pilot and (not kinds[pilot.id].sleeps or all_sleep)
            update = partial(self._update, bundles, terms, measure if is_measured else None)
            for outcome in self._at_once(update, some, redraw):
                if outcome.error and outcome.id in first:
                    self._stopped.set()
                elif pilot and pilot.changes and not outcome.error:
                    proven.add(kinds[pilot.id])
                yield outcome
        yield from (replace(node, text=_STOPPED, error=CheckFailed(_STOPPED)) for node in waiting)

    def reboot(self, node_id: str, timeout_s: float) -> str:
        """Returns the version with which it is back."""
        with closing(self.channel(node_id)) as channel:
            if channel.greet(timeout_s).state == "trial":
                raise CheckFailed("refused: an update is on trial, which a reset would roll back")
            try:
                channel.ask("restart")
            except Interrupted as trouble:
                raise RigError(f"{trouble}; `mqrig watch` shows whether it restarts") from None
            after = channel.greet(timeout_s)  # It answers nothing more before the reset.
            with suppress(Interrupted):
                channel.ask("end")
            return after.version

    def _at_once(
        self, update: Callable[..., Progress], nodes: Sequence[Progress], redraw: Callable[[], None]
    ) -> Iterator[Progress]:
        with ThreadPoolExecutor(len(nodes)) as pool:
            jobs = {pool.submit(update, node) for node in nodes}
            with on_failure(self._cancelled.set):
                while jobs:
                    done, jobs = wait(jobs, _REDRAW_S, "FIRST_COMPLETED")
                    redraw()
                    yield from (job.result() for job in done)

    def _bundles(self, app: Path, ids: Sequence[str]) -> dict[str, Bundle]:
        """Before any node is touched, since one of them may have a fault in its settings."""
        if not (code := read_app(app)).uses_mqnode:
            raise UsageError(f"{app} does not use mqnode, so no update could follow this one")
        name_what_stays(code.left_out, code.files)
        check_key_stays(self._key, code)
        if ids[1:]:
            check_client_ids(self._settings)
        bundles = {}
        for node_id in ids:
            own = self._own(node_id)
            check_network(own, code)
            broker = own.broker.address or self._address(own)
            bundles[node_id] = build_bundle(Deployment(code, own, broker))
        return bundles

    def _update(
        self, bundles: dict[str, Bundle], terms: Terms, measure: Measure | None, node: Progress
    ) -> Progress:
        own, bundle = self._own(node.id), bundles[node.id]
        terms = replace(terms, login=login_for(self._settings, own, terms.login))
        try:
            with closing(self.channel(node.id)) as channel:
                prepare = partial(self._prepare, channel, own)
                try:
                    node.text = Update(channel, bundle, terms, node, prepare, measure).run()
                finally:  # It would explain a failure, and spoil a success.
                    self._refuse_clash(channel)
        except MqrigError as error:
            if isinstance(error, RolledBack) or node.changes:  # A silent one may have too.
                self._stopped.set()
            node.text, node.error = f"{error}{explain_miss(str(error), bundle.app.left_out)}", error
        node.stage, node.release = "", bundle.release
        return node

    def _prepare(self, channel: Channel, own: Settings, present: dict[str, Any]) -> None:
        """Before a node switches: listen also where its new settings will take it."""
        self._refuse_clash(channel)
        if self._stopped.is_set():
            raise CheckFailed(_STOPPED)
        if is_rehearsal(present):
            return
        here, new, old = channel.places[0], own.broker.address, present["broker"]
        moves = new and (new.host, new.port) != (old["host"], old["port"])
        if len(channel.places) == 1 and (moves or Topics.of(own, channel.id) != here.topics):
            try:
                client = self._client(new) if new and moves else here.client
                channel.look_at(client, Topics.of(own, channel.id))
            except RigError as error:
                log.warning("%s: cannot follow it to its new broker: %s", channel.id, error)

    def _refuse_clash(self, channel: Channel) -> None:
        while channel.places[0].may_clash and not self._cancelled.is_set():
            channel.rest(_REDRAW_S)
        if clash := channel.places[0].clash:
            raise CheckFailed(f"{clash}; deploy to one of them by cable, with another id")

    def channel(self, node_id: str) -> Channel:
        own, device = self._own(node_id), self._settings.devices.get(node_id)
        channel = Channel(node_id, self._key, device.mac if device else None, self._cancelled)
        if own.broker.max_rate:
            channel.pause_s = 1 / (_RATE_SHARE * own.broker.max_rate)
        channel.look_at(self._client(self._address(own)), Topics.of(self._here(own), node_id))
        return channel

    def _here(self, own: Settings) -> Settings:
        return change_settings(own, self._moved_from) if self._moved_from else own

    def _address(self, own: Settings) -> BrokerAddress:
        if address := self._settings.broker_of(own, self._url):
            return address
        raise UsageError("no broker; give --broker URL, or set url under [broker] in node.toml")

    def _client(self, address: BrokerAddress) -> Client:
        with self._connecting:
            return self._connect(address)


def _is_id(text: str) -> bool:
    try:
        return bool(change_settings(Settings(), {"id": text}))
    except UsageError:
        return False
