"""Whole rigs, each on a private RabbitMQ that it starts itself."""

import glob
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mqrig.util import processes
from support.fanin import wait_until
from support.servers import require_rabbitmq

pytestmark = pytest.mark.timeout(900)

DEVICE_TESTS = Path(__file__).parents[2] / "hil"
# These ask nothing of a broker that the others do not.
BY_BROKER = "not (stall or slow_network or reset_to_online)"
RIG_WITHOUT_ROOT = """
import encodings.ascii, os, sys  # filelock needs the codec, and only root may be able to load it.
from mqrig.brokers.rabbitmq import RabbitMQ
os.chdir("/")
if os.getuid() == 0:
    os.setgid(65534)
    os.setuid(65534)
with RabbitMQ() as broker:
    print(broker.folder, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rigs")


@pytest.fixture(scope="module")
def rigs(folder):
    """Side by side, since a node spends most of its start waiting."""
    require_rabbitmq()
    hil = "--mqrig-broker=rabbitmq --basetemp inner -p no:cacheprovider --junitxml junit.xml"
    arguments = {
        "no root": ["-c", RIG_WITHOUT_ROOT],
        "hil": ["-m", "pytest", DEVICE_TESTS, *hil.split(), "-k", BY_BROKER],
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        started = {}
        for name, words in arguments.items():
            process = processes.spawn([sys.executable, *words], cwd=folder, **pipes)
            started[name] = stack.enter_context(process)
            stack.callback(processes.stop, process)
        yield started


def finish(process):
    output = process.communicate()[0].decode()
    assert process.returncode == 0, output


def test_runs_without_root_and_dies_with_a_killed_rig(rigs):
    rig = rigs["no root"]
    home = rig.stdout.readline().decode().strip()
    started = _descendants(rig.pid) | _with_home(home)
    names = {_read(f"/proc/{pid}/comm").strip() for pid in started}
    rig.kill()
    assert {"beam.smp", "epmd"} <= names
    wait_until(lambda: not any(map(_alive, started)))
    shutil.rmtree(home, ignore_errors=True)  # Another rig may be clearing it away too.


def test_the_device_tests_pass(rigs, folder):
    finish(rigs["hil"])
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    assert "rabbitmq" in [each.get("value") for each in suite.find("properties")]
    assert suite.get("skipped") == "0"


def _descendants(pid):
    children = {
        int(child)
        for file in glob.glob(f"/proc/{pid}/task/*/children")
        for child in _read(file).split()
    }
    return children.union(*map(_descendants, children))


def _with_home(folder):
    """A daemon leaves its parent, but keeps the HOME that we gave the node."""
    pids = filter(str.isdecimal, os.listdir("/proc"))
    return {int(pid) for pid in pids if f"HOME={folder}\0" in _read(f"/proc/{pid}/environ")}


def _alive(pid):
    status = _read(f"/proc/{pid}/status")
    return bool(status) and "State:\tZ" not in status


def _read(proc_file):
    """Empty once the process is gone: a node runs short-lived children, such as `df`."""
    try:
        return Path(proc_file).read_text(errors="replace")
    except OSError:
        return ""
