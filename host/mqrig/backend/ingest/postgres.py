"""Telemetry in PostgreSQL, which workers on several machines may share."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from mqrig.backend.ingest import schema
from mqrig.backend.ingest.readings import Reading, Stretch
from mqrig.backend.ingest.store import Home, SqlStore, StoreBusy, check_version
from mqrig.errors import RigError, UsageError, on_failure
from mqrig.util.text import printable

_LOCK = int.from_bytes(b"mqrig")
# For work that may touch any number of rows, and that two workers must not do at once.
_ALONE = f"SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock({_LOCK})"
# The URL may override these. Left alone, libpq waits for a vanished server for hours.
CONNECTION_DEFAULTS = {
    "application_name": "mqrig ingest",
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
    "target_session_attrs": "read-write",
}
_SESSION = """
SET client_encoding = 'UTF8';
SET statement_timeout = '60s';
SET idle_in_transaction_session_timeout = '60s';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off'
"""
_DIALECT = {field: own for field, (_, own) in schema.DIALECTS.items()}
_MADE = [
    "CREATE INDEX ON malformed USING hash (payload)",
    "CREATE TABLE mqrig_schema AS SELECT 1 AS version",
]
_DROP_VERSION_2 = ["DROP FUNCTION IF EXISTS mqrig_tally CASCADE", "DROP TABLE IF EXISTS untallied"]
# A batch leaves one row in `untallied`: changing a row of `tallies` for each reading would cost
# half the rate.
_VERSION_3 = f"""
CREATE TYPE mqrig_arrival AS (
    device text, boot text, seq bigint, ts bigint, up bigint, received bigint, run text, n bigint
);
CREATE TABLE untallied (arrivals mqrig_arrival[]);
ALTER TABLE untallied ALTER arrivals SET STORAGE EXTERNAL;
CREATE FUNCTION mqrig_tally() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO untallied
    SELECT array_agg((device, boot, seq, ts, up, received, run, n)::mqrig_arrival) FROM added;
    RETURN NULL;
END $$;
CREATE TRIGGER tally AFTER INSERT ON telemetry REFERENCING NEW TABLE AS added
FOR EACH STATEMENT EXECUTE FUNCTION mqrig_tally();
CREATE OR REPLACE VIEW measurements AS
SELECT to_timestamp(({schema.TIME_MS}) / 1000.0) AS time, device,
    coalesce(name, 'value') AS name,
    CASE jsonb_typeof(part) WHEN 'number' THEN part::numeric ELSE part::boolean::int END AS value
FROM telemetry, LATERAL (
    WITH RECURSIVE parts (name, part) AS (
        SELECT NULL::text, data
        UNION ALL
        SELECT inside.* FROM parts, LATERAL (
            SELECT concat_ws('.', name, key), value
            FROM jsonb_each(CASE jsonb_typeof(part) WHEN 'object' THEN part END)
            UNION ALL
            SELECT concat(name, '[', ordinality - 1, ']'), value
            FROM jsonb_array_elements(CASE jsonb_typeof(part) WHEN 'array' THEN part END)
                WITH ORDINALITY
        ) AS inside
    )
    SELECT * FROM parts WHERE jsonb_typeof(part) IN ('number', 'boolean')
) AS leaves;
UPDATE mqrig_schema SET version = 3
"""
_TALLY = f"""{_ALONE};
WITH taken AS (DELETE FROM untallied RETURNING *),
    fresh AS (SELECT arrival.* FROM taken, unnest(arrivals) AS arrival),
    counted AS ({schema.COUNT})
{schema.DATE_FROM_UP}
"""
# A standby and pg_upgrade keep these numbers. A restored dump and a cloned database do not.
_SERIAL = """
SELECT oid || ' ' || 'telemetry'::regclass::oid FROM pg_database WHERE datname = current_database()
"""
_SEQS = """
SELECT ARRAY(
    SELECT seq FROM telemetry
    WHERE device = asked.device AND boot = asked.boot AND seq BETWEEN first AND last
)
FROM unnest(%(device)b::text[], %(boot)b::text[], %(first)b::bigint[], %(last)b::bigint[])
    WITH ORDINALITY AS asked (device, boot, first, last, place)
ORDER BY place
"""
# One statement is one round trip, and a worker that freezes holds no transaction open.
# The order keeps two workers with the same redelivered readings from deadlocking.
_WRITE = """
INSERT INTO telemetry (device, boot, seq, ts, up, received, data, run, n)
SELECT * FROM unnest(
    %(device)b::text[], %(boot)b::text[], %(seq)b::bigint[], %(ts)b::bigint[], %(up)b::bigint[],
    %(received)b::bigint[], %(data)b::text[]::jsonb[], %(run)b::text[], %(n)b::bigint[]
)
ORDER BY 1, 2, 3
ON CONFLICT DO NOTHING
"""
_PARAMETER = re.compile(r"(?<!:):(\w+)")
_ESCAPE = re.compile(r"\\(?:u0000|.)")


class PostgresStore(SqlStore):
    def __init__(self, url: str) -> None:
        self._options = CONNECTION_DEFAULTS | parse(url)
        self._db = connect(self._options)
        with on_failure(self.close):
            self._prepare()

    def __str__(self) -> str:
        return name(self._options)

    def stored_seqs(self, stretches: list[Stretch]) -> list[set[int]]:
        with self._checked():
            found = self._db.execute(_SEQS, _columns(stretches, Stretch._fields))
        return [set(seqs) for (seqs,) in found]

    def close(self) -> None:
        self._db.close()

    def _run(self, statement: str, **values: object) -> list[Any]:
        """A text column takes no NUL and no lone surrogate."""
        for key, clean in (("topic", printable), ("reason", printable), ("data", _without_nul)):
            if key in values:
                values[key] = clean(str(values[key]))
        with self._checked():
            cursor = self._db.execute(with_parameters(statement.format_map(_DIALECT)), values)
        return cursor.fetchall() if cursor.description else []

    def _run_each(self, statement: str, rows: list[dict[str, Any]]) -> None:
        self._db.cursor().executemany(with_parameters(statement), rows)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._checked(), self._db.transaction():
            yield

    def _insert(self, readings: list[Reading]) -> int:
        columns = _columns(readings, Reading._fields)
        columns["data"] = [_without_nul(data) for data in columns["data"]]
        with self._checked():
            return self._db.execute(_WRITE, columns).rowcount

    def _count_and_date(self) -> None:
        self._run(_TALLY)

    @contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            if self._db.closed:
                self._db = _open(self._options)
            yield
        except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction) as error:
            self._db.close()  # After a failover, the next connection finds the new primary.
            raise StoreBusy(f"{self}: {cause(error)}") from None
        except psycopg.errors.DuplicateTable as error:
            remedy = "it is not ours, so use another database"
            raise UsageError(f"{self}: {cause(error)}; {remedy}") from None
        except psycopg.Error as error:
            raise RigError(f"cannot write to {self}: {cause(error)}") from None

    def _prepare(self) -> None:
        if self._run("SHOW server_encoding") != [("UTF8",)]:
            raise UsageError(f"{self} cannot hold all text; create it with ENCODING 'UTF8'")
        with self._transaction():
            self._run(_ALONE)
            if (found := version(self._db, str(self))) < schema.VERSION:
                self._upgrade(found, _MADE, _DROP_VERSION_2, [_VERSION_3])
        self.home = Home(self._run(_SERIAL)[0][0])


def name(options: dict[str, str]) -> str:
    host, port, database = (options.get(key, "") for key in ("host", "port", "dbname"))
    return f"postgresql://{host}{':' if port else ''}{port}/{database}"


def _open(options: dict[str, str]) -> psycopg.Connection[Any]:
    db = psycopg.connect(make_conninfo(**options), autocommit=True)
    db.execute(_SESSION)
    return db


def connect(options: dict[str, str]) -> psycopg.Connection[Any]:
    try:
        return _open(options)
    except psycopg.Error as error:
        raise RigError(f"cannot connect to {name(options)}: {cause(error)}") from None


def version(db: psycopg.Connection[Any], name: str) -> int:
    """0 if ingest has never written to it."""
    if db.execute("SELECT to_regclass('mqrig_schema')").fetchone() == (None,):
        return 0
    return check_version(db.execute("SELECT version FROM mqrig_schema").fetchall()[0][0], name)


def with_parameters(statement: str) -> str:
    """From `:name` to psycopg's form."""
    return _PARAMETER.sub(r"%(\1)s", statement)


def parse(url: str) -> dict[str, str]:
    """libpq's own messages would quote the password, or the part that it took for a host."""
    mistake = UsageError(
        "--db: write it like postgresql://user@host:5432/database;"
        " give the password in PGPASSWORD or ~/.pgpass"
    )
    try:
        options = {key: str(value) for key, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        raise mistake from None
    stray_at = "@" in options.get("host", "") + options.get("dbname", "")
    if stray_at or not re.fullmatch(r"[\d,]*", options.get("port", "")):
        raise mistake
    return options


def _columns(rows: Sequence[tuple[Any, ...]], fields: tuple[str, ...]) -> dict[str, list[Any]]:
    return {field: [row[index] for row in rows] for index, field in enumerate(fields)}


def _without_nul(data: str) -> str:
    """jsonb has no U+0000, and one such reading would fail its whole batch for ever."""
    if "\\u0000" not in data:
        return data
    return _ESCAPE.sub(lambda found: "\ufffd" if found[0] == "\\u0000" else found[0], data)


def cause(error: psycopg.Error) -> str:
    line = error.diag.message_primary or str(error).partition("\n")[0]
    return " ".join(line.rpartition("failed: ")[2].removeprefix("FATAL:").split())
