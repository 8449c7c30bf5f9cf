"""The rules that hold under every command."""

import json
import os
import subprocess
import sys
from collections import defaultdict

import pytest
import typer

from mqrig.brokers.mosquitto import Mosquitto
from mqrig.cli import TEXTS, build_app
from mqrig.mqtt.client import Client


def leaves(group, words=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from leaves(command, (*words, name))
        else:
            yield " ".join([*words, name]), {each.opts[0]: each for each in command.params}


OPTIONS = dict(leaves(typer.main.get_command(build_app())))


@pytest.fixture(scope="module")
def broker():
    with Mosquitto(schemes=["mqtts"]) as broker:
        yield broker


def test_every_option_has_a_help_text():
    assert [each.opts for own in OPTIONS.values() for each in own.values() if not each.help] == []


def test_every_entry_of_the_help_belongs_to_a_parameter():
    """A dataclass's field whose entry is misspelt would silently be no option."""
    taken = {words: {each.name for each in own.values()} for words, own in OPTIONS.items()}
    for names, table in TEXTS.items():
        for words in [] if names == "shared" else names.split(", "):
            assert set(table) <= taken[words]
    assert set(TEXTS["shared"]) <= set().union(*taken.values())


def test_a_shared_option_reads_the_same_everywhere():
    meanings = defaultdict(set)
    for options in OPTIONS.values():
        for name, option in options.items():
            meanings[name].add((option.metavar, (option.help or "").split(" May be")[0]))
    shared = "--json --html --app --config --prefix --ca --cert --key --device --id --port --budget"
    assert [name for name in shared.split() if len(meanings[name]) != 1] == []


@pytest.mark.parametrize(
    ("option", "others"), [("--broker", {"--ca", "--cert", "--key"}), ("--config", {"--app"})]
)
def test_options_that_belong_together_come_together(option, others):
    assert [name for name, own in OPTIONS.items() if option in own and others - set(own)] == []


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("measure --device a --device b", "--device is given 2 times"),
        ("retained list --broker=mqtt://a --broker mqtt://b", "--broker is given 2 times"),
        ("history --json --json out.json", "--json is given 2 times"),
        ("awake shed --wait --no-wait", "--wait or --no-wait is given 2 times"),
        ("reboot shed --device barn", "one node at a time"),
        ("run . --app .", "give it once"),
        ("watch --app absent", "there is no file absent"),
        ("run --ca root.pem", "go with --broker URL"),
        ("measure --json same --html same", "would overwrite"),
        ("doctor --json node.toml", "named like source, settings or a key"),
        ("watch mqtt://me:secret@host", "unexpected argument mqtt://me:***@host"),
        ("monitor --device shed --baud 9600", "are for a serial line"),
        ("history --csv -", "name of a file"),
        ("fanin --html .", "it is a folder"),
        ("doctor --json absent/out.json", "its folder does not exist"),
    ],
)
def test_nothing_is_dropped_in_silence(mqrig, line, said):
    done = mqrig(*line.split())
    assert (done.code, done.out) == (2, "")
    assert said in done.err


def test_the_slow_sink_is_only_in_fanins_help(mqrig):
    assert "--work-ms" in mqrig("fanin", "--help").out
    assert "--work" not in mqrig("ingest", "--help").out


def test_json_goes_to_stdout_or_to_a_file_and_never_takes_an_argument(mqrig, broker, tmp_path):
    listing = ("retained", "list", "--listen-s", 0, "--broker", broker.address)
    printed = mqrig(*listing, "--json", "shed/#").json()
    saved = mqrig(*listing, "--json", "out.json", "shed/#")
    assert "0 retained messages" in saved.out
    assert json.loads((tmp_path / "out.json").read_text()) == printed


@pytest.mark.parametrize("app", ["shed", "shed/main.py"])
def test_the_apps_own_settings_are_read(mqrig, tmp_path, app):
    (tmp_path / "node.toml").write_text("")
    (tmp_path / "shed").mkdir()
    (tmp_path / "shed/main.py").write_text("")
    (tmp_path / "shed/node.toml").write_text("misspelt = 1")
    for command in ("run", "measure", "deploy", "doctor", "watch", "ingest", "update --all"):
        assert "shed/node.toml: misspelt" in mqrig(*command.split(), "--app", app).err
    assert "no broker" in mqrig("watch", "--app", app, "--config", "node.toml").err


@pytest.mark.parametrize("line", ["awake shed --no-wait", "monitor --device shed"])
def test_a_node_is_sought_at_its_own_broker(mqrig, tmp_path, line):
    settings = 'broker.url = "mqtt://127.0.0.1:1"\ndevices.shed.broker.url = "mqtt://127.0.0.1:2"'
    (tmp_path / "node.toml").write_text(settings)
    assert "cannot connect to mqtt://127.0.0.1:2" in mqrig(*line.split()).err
    assert "127.0.0.1:3" in mqrig(*line.split(), "--broker", "mqtt://127.0.0.1:3").err


def test_a_node_is_sought_under_its_own_prefix(mqrig, broker, tmp_path):
    (tmp_path / "node.toml").write_text('devices.shed.prefix = "yard"')
    mqrig("awake", "shed", "--no-wait", "--broker", broker.address)
    with Client(broker.address) as client:
        assert client.subscribe("yard/shed/awake").wait().json()["until"]


def test_certificates_of_the_command_line_reach_the_broker(mqrig, broker):
    address = broker.address_for("mqtts")
    ingest = ("ingest", "--broker", address, "--duration-s", 0)
    assert mqrig(*ingest, "--ca", address.ca[0]).code == 0
    assert "certificate" in mqrig(*ingest).err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("line", ["--help", "routes example", "init"])
def test_a_full_disk_or_a_closed_pipe_is_one_message(line, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(writer, "w") as closed:
        for stdout, cause in ((full, "No space left on device"), (closed, "Broken pipe")):
            command = [sys.executable, "-m", "mqrig", *line.split()]
            done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, cwd=tmp_path)
            assert done.stderr.decode() == f"mqrig: the output cannot be written: {cause}\n"
            assert done.returncode == 2
