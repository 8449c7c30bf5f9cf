import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mqrig.errors import UsageError
from mqrig.fanin import wire
from mqrig.fanin.readings import MAX_DEPTH, MAX_PAYLOAD_BYTES, Reading, parse
from mqrig.fanin.sqlite import SqliteStore
from support.fanin import query, reading

TOPIC = "devices/a/telemetry"
quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=8,
)


def nested(depth):
    return reading(data="x").replace(b'"x"', b"[" * (depth - 1) + b"]" * (depth - 1))


def test_a_reading_keeps_every_field():
    assert parse("site/a/pump-1/telemetry", reading(7, ts=None), 99) == Reading(
        "pump-1", "9f3c", 7, None, 5, 99, '{"temp_c":21.5}'
    )


@quick
@given(json_values)
def test_data_is_stored_unchanged(data):
    assert json.loads(parse(TOPIC, reading(data=data), 0).data) == data


def test_the_limits_admit_what_they_state():
    assert parse(TOPIC, nested(MAX_DEPTH), 0).data.count("[") == MAX_DEPTH - 1
    assert parse(TOPIC, reading().ljust(MAX_PAYLOAD_BYTES), 0).seq == 0
    assert parse(TOPIC, reading(data="[" * 99 + "Infinity"), 0).seq == 0


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b"", "not JSON"),
        (b"\xff\xfe", "not JSON"),
        (b"[1]", "not a JSON object"),
        (reading(data=float("nan")), "not JSON"),
        (reading(data="\ud800"), "not JSON"),
        (reading(data="x").replace(b'"x"', b"1e999"), "too large"),
        (reading(seq=-1), "seq"),
        (reading(seq=True), "seq"),
        (reading(seq=2**63), "seq"),
        (reading(ts=1.5), "ts"),
        (reading(up="5"), "up"),
        (reading(boot=7), "boot"),
        (reading(boot="a\0"), "boot"),
        (b'{"boot": "a", "seq": 1}', "data is missing"),
        (nested(MAX_DEPTH + 1), "nested"),
        (nested(100_000), "not JSON"),
        (reading().ljust(MAX_PAYLOAD_BYTES + 1), "over 256 kB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_is_refused_with_its_reason(payload, reason):
    with pytest.raises(ValueError, match=reason):
        parse(TOPIC, payload, 0)


def publish_packet(payload, packet_id):
    return b"\x32" + wire._sized(wire._text(TOPIC) + packet_id.to_bytes(2) + b"\x00" + payload)


@quick
@given(st.lists(st.binary(max_size=300), max_size=5), st.integers(1, 400))
def test_packets_are_framed_however_the_stream_is_cut(payloads, piece):
    stream = b"\xd0\x00".join(publish_packet(each, n + 1) for n, each in enumerate(payloads))
    decoder = wire.Decoder(wire.MQTT_5)
    found = [
        (each.topic, each.payload, int.from_bytes(each.token[1]))
        for at in range(0, len(stream), piece)
        for each in decoder.feed(stream[at : at + piece], 0)
    ]
    assert found == [(TOPIC, each, n + 1) for n, each in enumerate(payloads)]


def test_another_protocol_is_named_as_such():
    with pytest.raises(wire.ProtocolError, match="not MQTT"):
        wire.Decoder(wire.MQTT_5).feed(b"HTTP/1.1 400 Bad Request\r\n", 0)


def test_the_store_counts_only_new_readings_and_keeps_text_as_text(tmp_path):
    db, name = tmp_path / "t.db", "x'); DROP TABLE telemetry; --"
    first, second = (parse(f"devices/{name}/telemetry", reading(seq), 0) for seq in (0, 1))
    with SqliteStore(db) as store:
        assert store.write([first, first], []) == 1
    with SqliteStore(db) as store:
        assert store.write([first, second, first._replace(boot="other")], []) == 2
    assert query(db, "SELECT device, count(*) FROM telemetry") == [(name, 3)]


@pytest.mark.parametrize(
    ("ours", "statement", "reason"),
    [
        (True, "PRAGMA user_version = 2", "needs a newer mqrig"),
        (False, "CREATE TABLE telemetry (x)", "another program's database"),
    ],
)
def test_a_database_that_we_do_not_know_is_left_untouched(tmp_path, ours, statement, reason):
    db = tmp_path / "t.db"
    if ours:
        SqliteStore(db).close()
    with closing(sqlite3.connect(db)) as connection:
        connection.execute(statement)
    before = db.read_bytes()
    with pytest.raises(UsageError, match=reason):
        SqliteStore(db)
    assert db.read_bytes() == before
