import json
import shlex
import stat
import threading
import time
from collections import Counter
from pathlib import Path

import paho.mqtt.client as paho
import pytest
from paho.mqtt import subscribe
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from mqrig.brokers.mosquitto import Mosquitto
from mqrig.errors import RigError, UsageError
from mqrig.fleet.retained import change, listing
from mqrig.fleet.retained.backup import save
from mqrig.fleet.retained.listing import Listing, list_retained
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import Client
from mqrig.mqtt.retained import RetainedReader
from support.hosted import Gate, Rules
from support.retaining import cramped_broker, retain

BINARY = bytes(range(256))


def stored(address, topic_filter="#"):
    return list_retained(address, topic_filter).stored


@pytest.fixture
def retained(mqrig, mosquitto):
    def run(*arguments, broker=mosquitto.address):
        return mqrig("retained", *arguments, "--broker", broker)

    return run


def test_the_tree_has_size_age_and_inert_payloads(retained, mosquitto, site):
    info = json.dumps({"ts": int((time.time() - 3.5 * 3600) * 1000)})
    retain(
        mosquitto.address,
        {f"{site}/a/info": info, f"{site}/a/status": "\x1b[2Jon", f"{site}/b": BINARY},
    )
    run = retained("list", f"{site}/#", "--listen-s", 0)
    rows = [" ".join(line.split()) for line in run.out.splitlines()]
    assert run.code == 0
    assert rows[1:5] == [
        site,
        "├─ a",
        f"│ ├─ info stored 21 bytes 3 h {info}",
        r"│ └─ status stored 6 bytes - \x1b[2Jon",
    ]
    assert rows[5].startswith(r"└─ b stored 256 bytes - \x00\x01")
    assert rows[6] == f"3 retained messages (283 bytes) under {site}/#"


def test_live_messages_are_told_from_stored_ones(retained, mosquitto, client, site):
    retain(mosquitto.address, {f"{site}/kept": b"\xff"})
    done = threading.Event()

    def chatter():
        while not done.wait(0.01):
            client.send(f"{site}/passing", "now")

    threading.Thread(target=chatter).start()
    try:
        found = retained("list", f"{site}/#", "--json", "--listen-s", 0.5).json()
    finally:
        done.set()
    kept = {"topic": f"{site}/kept", "bytes": 1, "age_s": None, "payload_base64": "/w=="}
    assert found["retained"] == [kept]
    assert [each["topic"] for each in found["live"]] == [f"{site}/passing"]


def test_ten_thousand_topics_are_all_listed_with_mosquittos_default_limits(retained):
    messages = {f"devices/node-{n}/status": "online" for n in range(10_000)}
    with Mosquitto() as server:
        retain(server.address, messages)
        found = retained("list", "#", "--json", "--listen-s", 0, broker=server.address).json()
    assert found["complete"]
    assert {each["topic"] for each in found["retained"]} == set(messages)


@pytest.fixture
def cramped():
    messages = {f"big/{n}": bytes([n]) for n in range(100)} | {"big/z/small": b"1"}
    with cramped_broker() as server:
        with Client(server.address) as client:
            for topic, payload in messages.items():
                client.publish(topic, payload, retain=True)
        yield server.address_for("ws"), messages


def test_a_listing_that_the_broker_cuts_short_says_so_and_digs_deeper(retained, cramped):
    address, messages = cramped
    run = retained("list", "big/#", "--listen-s", 0, broker=address)
    assert run.code == 1
    assert "max_queued_messages" in run.err
    assert "At least" in run.out
    assert "small" in run.out
    assert run.out.count("stored") < len(messages)


def test_clear_and_restore_reach_what_a_cut_listing_hides(retained, cramped, tmp_path):
    address, messages = cramped
    backup = tmp_path / "backup.json"
    assert "all that the incomplete listing hides" in retained("clear", "big/+", broker=address).err
    assert retained("clear", "big/+", "--yes", "--backup", backup, broker=address).code == 0
    assert list(stored(address)) == ["big/z/small"]
    run = retained("restore", backup, "--force", broker=address)
    assert (run.code, run.out) == (0, "Restored 100 of 100 messages\n")
    assert stored(address, "big/99") == {"big/99": messages["big/99"]}


@pytest.mark.parametrize(("holes", "is_whole"), [(2, True), (99, False)])
def test_holes_in_a_burst_are_noticed_although_its_end_arrives(mosquitto, site, holes, is_whole):
    """As Mosquitto 2.1 leaves them: one in each burst, and each time elsewhere."""
    retain(mosquitto.address, {f"{site}/{n}": "x" for n in range(20)})
    seen = Counter()

    def loses(topic):
        seen[topic] += 1
        return seen[topic] <= holes and topic == f"{site}/{5 + seen[topic]}"

    with Gate(mosquitto.address, Rules(username=".*")) as gate:
        gate.loses_retained = loses
        found = list_retained(BrokerAddress.parse(gate.url), f"{site}/+")
    assert (found.incomplete is None) == is_whole


def test_a_listing_outlasts_an_answer_that_the_full_queue_dropped(mosquitto, site, monkeypatch):
    losses = [RigError("it did not confirm the end of a subscription")]

    class Unanswered(RetainedReader):
        def unsubscribe(self, *filters):
            if losses:
                raise losses.pop()
            super().unsubscribe(*filters)

    monkeypatch.setattr(listing, "RetainedReader", Unanswered)
    retain(mosquitto.address, {f"{site}/a": "1"})
    assert (stored(mosquitto.address, f"{site}/#"), losses) == ({f"{site}/a": b"1"}, [])


def test_a_listing_past_the_limit_says_so(mosquitto, site, monkeypatch):
    monkeypatch.setattr(listing, "MAX_TOPICS", 3)
    retain(mosquitto.address, {f"{site}/{n}": "x" for n in range(5)})
    found = list_retained(mosquitto.address, f"{site}/#")
    assert (len(found.stored), found.incomplete) == (3, listing.TOO_LARGE)


def test_clear_only_shows_without_yes(retained, mosquitto, site, tmp_path):
    retain(mosquitto.address, {f"{site}/old": "1"})
    run = retained("clear", f"{site}/#")
    assert (run.code, "old" in run.out, "--yes" in run.err) == (2, True, True)
    assert stored(mosquitto.address, f"{site}/#") == {f"{site}/old": b"1"}
    assert not list(tmp_path.rglob("*.json"))


def test_clear_saves_a_private_backup_that_restores_byte_for_byte(
    retained, mosquitto, site, tmp_path
):
    doomed = {f"{site}/old/blob": BINARY, f"{site}/old/växthus ☃": b"\x00", f"{site}/old//": b"e"}
    retain(mosquitto.address, doomed | {f"{site}/other": b"stays"})
    assert retained("clear", f"{site}/old/#", "--yes").code == 0
    assert list(stored(mosquitto.address, f"{site}/#")) == [f"{site}/other"]
    (backup,) = (tmp_path / "data").rglob("*.json")
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert retained("restore", backup).code == 0
    assert stored(mosquitto.address, f"{site}/old/#") == doomed


def test_clear_leaves_what_was_retained_after_the_listing(mosquitto, client, site, tmp_path):
    address, topic_filter = mosquitto.address, f"{site}/#"
    retain(address, {f"{site}/{name}": "old" for name in "abc"})
    listed = list_retained(address, topic_filter)
    client.publish(f"{site}/b", "new", retain=True)
    outcome = change.clear(address, listed, tmp_path / "b.json", None)
    assert stored(address, topic_filter) == {f"{site}/b": b"new"}
    assert outcome.failed == [f"{site}/b"]


@pytest.mark.parametrize("command", ["clear", "restore"])
def test_a_change_under_way_tells_new_retained_values_from_passing_ones(
    mosquitto, client, site, tmp_path, monkeypatch, command
):
    address, topic_filter = mosquitto.address, f"{site}/#"
    old = {f"{site}/{name}": b"old" for name in "abc"}
    first, renewed, chatty = old

    class Disturbed(RetainedReader):
        def retain(self, topic, *message):
            if topic == first:
                client.publish(renewed, "new", retain=True)
                client.publish(chatty, "passing")
                self.unsubscribe("none")  # Answered after those two have arrived.
            super().retain(topic, *message)

    monkeypatch.setattr(change, "RetainedReader", Disturbed)
    if command == "clear":
        retain(address, old)
        outcome = change.clear(address, Listing(topic_filter, old), tmp_path / "b.json", None)
    else:
        outcome = change.restore(address, Listing(topic_filter, old), False, None)
    assert (outcome.changed, outcome.failed) == ([first, chatty], [renewed])
    assert stored(address, renewed) == {renewed: b"new"}


def test_suggested_commands_reach_the_same_broker(mqrig, monkeypatch):
    def suggestion(text):
        return shlex.split(text.partition("mqrig retained ")[2])

    with Mosquitto(schemes=["mqtts"], login=True, client_certificates=True) as server:
        address = server.address_for("mqtts")
        retain(address, {"a/set/it's": "on"})
        monkeypatch.setenv("MQRIG_BROKER_PASSWORD", address.password)
        url = f"mqtts://{address.username}@{address.host}:{address.port}"
        files = ["--ca", *address.ca, "--cert", address.cert, "--key", address.key]
        audited = mqrig("retained", "audit", "#", "--listen-s", 0, "--broker", url, *files)
        cleared = mqrig("retained", *suggestion(audited.err), "--yes")
        assert stored(address) == {}
        assert mqrig("retained", *suggestion(cleared.out), "--force").code == 0
        assert stored(address) == {"a/set/it's": b"on"}
    assert address.password not in audited.err + cleared.out


def test_a_url_in_place_of_the_filter_is_refused_and_not_repeated(retained):
    run = retained("list", "mqtt://me:hunter2@localhost")
    assert (run.code, "--broker" in run.err, "hunter2" in run.out + run.err) == (2, True, False)


@pytest.mark.parametrize("name", ["missing/backup.json", "earlier.json"])
def test_nothing_is_deleted_without_a_fresh_backup(retained, mosquitto, site, tmp_path, name):
    (tmp_path / "earlier.json").write_text("precious")
    retain(mosquitto.address, {f"{site}/old": "1"})
    run = retained("clear", f"{site}/#", "--yes", "--backup", name)
    assert (run.code, "--backup" in run.err) == (2, True)
    assert stored(mosquitto.address, f"{site}/#") == {f"{site}/old": b"1"}
    assert (tmp_path / "earlier.json").read_text() == "precious"


def test_changes_that_the_broker_acknowledges_but_denies_are_reported(retained, tmp_path):
    options = {
        "persistence": "true",
        "persistence_location": tmp_path,
        "check_retain_source": "false",
    }
    with Mosquitto(acl="topic readwrite #\n", options=options) as server:
        retain(server.address, {"free/a": "1", "locked/b": "2", "gone/c": "3"})
        retained("clear", "gone/#", "--yes", "--backup", "gone.json", broker=server.address)
        (server.folder / "acl").write_text("topic read #\ntopic readwrite free/#\n")
        server.restart()
        cleared = retained("clear", "#", "--yes", broker=server.address)
        restored = retained("restore", "gone.json", broker=server.address)
    assert (cleared.code, restored.code) == (1, 1)
    assert "Deleted 1 message." in cleared.out
    assert "1 message still retained, such as locked/b" in cleared.err
    assert "1 message not restored, such as gone/c" in restored.err


def test_restore_sends_commands_to_any_firmware_only_when_told_to(retained, mosquitto, site):
    Path("node.toml").write_text(f'topics.set = "{site}/{{id}}/down/{{name}}"')
    old = {f"{site}/{rest}": b"on" for rest in ("a/down/lamp", "door/set", "cmnd/b/POWER", "lamp")}
    save(Path("b.json"), mosquitto.address, Listing(f"{site}/#", old))
    assert retained("restore", "b.json").out.count("would obey it now") == 3
    assert stored(mosquitto.address, f"{site}/#") == {f"{site}/lamp": b"on"}
    retain(mosquitto.address, {f"{site}/lamp": "off"})
    retained("restore", "b.json", "--commands")
    assert stored(mosquitto.address, f"{site}/#") == old | {f"{site}/lamp": b"off"}


def test_restore_keeps_a_newer_value_unless_forced(retained, mosquitto, site):
    retain(mosquitto.address, {f"{site}/status": "offline", f"{site}/info": "{}"})
    retained("clear", f"{site}/#", "--yes", "--backup", "b.json")
    retain(mosquitto.address, {f"{site}/status": "online"})
    assert "newer value" in retained("restore", "b.json").out
    assert stored(mosquitto.address, f"{site}/#") == {
        f"{site}/status": b"online",
        f"{site}/info": b"{}",
    }
    retained("restore", "b.json", "--force")
    assert stored(mosquitto.address, f"{site}/status") == {f"{site}/status": b"offline"}


@pytest.mark.parametrize(
    ("change_it", "complaint"),
    [
        (lambda text: text.replace('"format": 1', '"format": 3'), "a newer mqrig"),
        (lambda text: text[:-20], "line 1 column"),
        (lambda text: text.replace("MQ==", "M?Q="), "messages.0.payload_base64"),
        (lambda text: text.replace("MQ==", ""), "messages.0.payload_base64"),
        (lambda text: text.replace("a/b", "a/#"), "messages.0.topic"),
    ],
)
def test_a_damaged_or_newer_backup_is_refused(retained, tmp_path, change_it, complaint):
    messages = [{"topic": "a/b", "payload_base64": "MQ=="}]
    whole = {"format": 1, "broker": "", "filter": "#", "saved": 0, "messages": messages}
    (tmp_path / "b.json").write_text(change_it(json.dumps(whole)))
    run = retained("restore", "b.json")
    assert (run.code, run.err.count("\n")) == (2, 1)
    assert complaint in run.err


def test_a_backup_goes_to_another_broker_only_when_that_is_named(
    mqrig, retained, mosquitto, site, tmp_path
):
    retain(mosquitto.address, {f"{site}/a": "1"})
    retained("clear", f"{site}/a", "--yes", "--backup", "b.json")
    (tmp_path / "node.toml").write_text('[broker]\nurl = "mqtt://localhost:1"')
    run = mqrig("retained", "restore", "b.json")
    assert (run.code, "choose with --broker" in run.err) == (2, True)


@pytest.mark.parametrize("topic_filter", ["a/#/b", "a+", "", "a\x07", "$share/g/a"])
def test_a_bad_filter_is_refused(retained, topic_filter):
    run = retained("clear", topic_filter, "--yes")
    assert (run.code, run.err.count("\n")) == (2, 1)


def test_audit_fails_with_findings_and_passes_without(retained, mosquitto, site):
    retain(mosquitto.address, {f"{site}/a/status": "online"})
    assert retained("audit", f"{site}/#", "--listen-s", 0).code == 0
    retain(mosquitto.address, {f"{site}/a/set/pump": "on"})
    run = retained("audit", f"{site}/#", "--listen-s", 0)
    assert run.code == 1
    assert f"mqrig retained clear {site}/a/set/pump" in run.err


def test_audit_condemns_no_node_for_an_outage_of_unknown_length(retained, mosquitto, site):
    month_up = json.dumps({"ts": int(time.time() - 30 * 86400) * 1000, "next_due_s": 60})
    retain(mosquitto.address, {f"{site}/a/status": "offline", f"{site}/a/info": month_up})
    run = retained("audit", f"{site}/#", "--listen-s", 0, "--json")
    assert (run.code, run.json()["findings"], run.json()["away"]) == (0, [], [f"{site}/a/#"])


def test_mqtt_5_properties_come_back(retained, mosquitto, site):
    sent = Properties(PacketTypes.PUBLISH)
    sent.ContentType, sent.ResponseTopic, sent.CorrelationData = "text/plain", "re", b"\x00\xff"
    sent.UserProperty, sent.PayloadFormatIndicator = [("unit", "°C"), ("unit", "K" * 200)], 1
    sent.MessageExpiryInterval = 600
    with Client(mosquitto.address, version=5) as client:
        client.confirm(client.send(f"{site}/a", "1", 1, True, sent))
    assert retained("clear", f"{site}/#", "--yes", "--backup", "b.json").code == 0
    assert retained("restore", "b.json").code == 0
    where = {"hostname": mosquitto.address.host, "port": mosquitto.address.port}
    found = subscribe.simple(f"{site}/a", protocol=paho.MQTTv5, **where).properties.json()
    assert 500 < found["MessageExpiryInterval"] <= 600
    assert found | {"MessageExpiryInterval": 600} == sent.json()


def test_nothing_is_cleared_if_its_backup_could_not_be_restored(mosquitto, site, tmp_path):
    retain(mosquitto.address, old := {f"{site}/lamp": b"on"})
    listed = Listing(f"{site}/#", old | {f"{site}/door\n": b"shut"})  # Some brokers take that.
    with pytest.raises(UsageError, match=r"/door\\n could not be restored"):
        change.clear(mosquitto.address, listed, tmp_path / "b.json", None)
    assert stored(mosquitto.address, f"{site}/#") == old


def test_a_backup_of_format_1_is_restored(retained, mosquitto, site):
    messages = [{"topic": f"{site}/a", "payload_base64": "MQ=="}]
    old = {"format": 1, "broker": "", "filter": f"{site}/#", "saved": 0, "messages": messages}
    Path("b.json").write_text(json.dumps(old))
    assert retained("restore", "b.json").code == 0
    assert stored(mosquitto.address, f"{site}/#") == {f"{site}/a": b"1"}
