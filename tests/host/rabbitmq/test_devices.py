"""The rig's own commands, each on a private RabbitMQ that it starts itself."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.servers import require_rabbitmq

pytestmark = pytest.mark.timeout(900)

DEVICE_TESTS = Path(__file__).parents[2] / "hil"


def run(*arguments):
    require_rabbitmq()
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_measure(tmp_path):
    run("mqrig", "measure", "--broker", "rabbitmq", "--samples", 20, "--json", tmp_path / "r.json")
    result = json.loads((tmp_path / "r.json").read_text())
    assert result["broker"]["kind"] == "rabbitmq"
    assert (result["metrics"]["rtt_ms"]["n"], result["metrics"]["rtt_ms"]["lost"]) == (20, 0)


def test_the_device_tests_pass(tmp_path):
    report = tmp_path / "junit.xml"
    options = ("--basetemp", tmp_path / "inner", "-p", "no:cacheprovider", "--junitxml", report)
    run("pytest", DEVICE_TESTS, "--mqrig-broker", "rabbitmq", *options)
    suite = ElementTree.parse(report).find("testsuite")
    assert "rabbitmq" in [each.get("value") for each in suite.find("properties")]
    assert suite.get("skipped") == "0"
