"""The optional servers: skipping without them, and a private PostgreSQL."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest

from mqrig.brokers.rabbitmq import find_server
from mqrig.errors import RigError
from mqrig.util import processes


def missing(reason):
    """CI sets MQRIG_REQUIRE_SERVERS, so that these tests cannot go quiet there."""
    (pytest.fail if os.environ.get("MQRIG_REQUIRE_SERVERS") else pytest.skip)(reason)


def require_rabbitmq():
    try:
        find_server()
    except RigError as error:
        missing(str(error))


def ask_rabbitmq(node, tool, *arguments):
    """The output of one of RabbitMQ's own command line tools, run on this node."""
    command = [Path(find_server()).with_name(tool), "--quiet", "--node", node.name, *arguments]
    environment = node.environment | {"LC_ALL": "C.UTF-8"}
    return subprocess.check_output(command, env=environment, encoding="utf-8", timeout=150)


def _postgres_programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb = shutil.which("initdb", path=os.pathsep.join([*map(str, debian), os.environ["PATH"]]))
    if not initdb:
        missing("PostgreSQL is not installed; run: sudo apt install postgresql")
    return Path(initdb).resolve().parent


class Postgres:
    """The real server on a free loopback port, with a password. It dies with the tests."""

    password = "only-for-tests"

    def __init__(self):
        self._programs = _postgres_programs()
        self._scratch = tempfile.TemporaryDirectory(prefix="mqrig-postgres-")
        self._folder = Path(self._scratch.name)
        self._options = {"cwd": self._folder}
        self._process = None
        self._databases = 0
        self._port_holder = ExitStack()
        self.port = self._port_holder.enter_context(processes.hold_port())
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        (self._folder / "password").write_text(self.password)
        (self._folder / "password").chmod(0o644)
        options = "-D data -U mqrig --pwfile password -A md5 -E UTF8 --no-locale -N"
        command = [self._programs / "initdb", *options.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=120, **self._options)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._port_holder.close()
        self._scratch.cleanup()

    def url(self, database="postgres"):
        return f"postgresql://mqrig:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        self._databases += 1
        # Its default way writes every page to the log, at twice the cost.
        query(self.url(), f"CREATE DATABASE test{self._databases} STRATEGY FILE_COPY {options}")
        return self.url(f"test{self._databases}")

    def start(self):
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        options += ["-c", "fsync=off", "-c", "autovacuum=off"]  # That would visit every database.
        log = self._folder / "log"
        with log.open("wb") as stream:
            command = [self._programs / "postgres", *options]
            self._process = processes.spawn(command, stderr=stream, **self._options)
        deadline = time.monotonic() + 120
        while b"ready to accept connections" not in log.read_bytes():
            assert self._process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)

    def stop(self):
        self._process.send_signal(signal.SIGINT)  # Its "fast" stop, which drops every client.
        self._process.wait(120)


def query(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None
