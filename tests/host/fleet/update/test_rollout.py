"""The commands, and several nodes."""

from dataclasses import replace
from functools import partial

import pytest

from mqrig.bench.virtual_run import run_virtually
from mqrig.boards.virtual import VirtualBoard
from mqrig.fleet.update.job import RolledBack
from support.commands import mqrig
from support.provision import tree
from support.updating import QUICK, runs, said, stored, until

__all__ = ["mqrig"]

DEVICES = """
[devices.shed]
mac = "02:00:00:00:00:01"
app.version = "shed's"
[devices.barn]
mac = "02:00:00:00:00:02"
"""


def test_a_fleet_from_one_file_by_cable_and_then_over_mqtt(site, mqrig):
    site.write(1, more=DEVICES)
    (site.folder / "update.key").unlink()
    macs = [bytes([2, 0, 0, 0, 0, last]) for last in (1, 2, 3)]
    boards = [site.enter_context(VirtualBoard(unique_id=mac)) for mac in macs]
    for board in boards:
        board.allow(site.broker.address.host, site.broker.address.port)
        board.restore_power()
    deployed = mqrig("deploy", "--app", "app", *(f"--port={board.port}" for board in boards))
    assert deployed.code == 0, deployed.err
    assert [runs(board) for board in boards] == [["1 1 1 shed's"], ["1 1 1 1"], ["1 1 1 1"]]
    assert boards[2].log.wait_for("online as esp32-020000000003")
    key = (site.folder / "update.key").read_bytes().strip()
    assert not any(key in content for content in tree(boards[0].flash).values())

    assert mqrig("update", "--all", "--app", "app").out.count("already") == 3
    site.write(2, more=DEVICES)
    before = [stored(board) for board in boards]
    dry = mqrig("update", "--all", "--app", "app", "--dry-run")
    assert (dry.code, dry.out.count("would go from"), "secret" in dry.out) == (0, 3, False)
    assert "helper.mpy" in dry.out
    assert "with a new app.version, wifi.password" in dry.out
    assert [stored(board) for board in boards] == before

    done = mqrig("update", "--all", "--app", "app", "--trial", "0")
    assert (done.code, done.out.splitlines()[-1]) == (0, "3 of 3 nodes run the new version")
    assert [runs(board)[-1] for board in boards] == ["2 2 2 shed's", "2 2 2 2", "2 2 2 2"]

    rebooted = mqrig("reboot", "barn")
    assert (rebooted.code, [len(runs(board)) for board in boards]) == (0, [2, 3, 2])

    site.write(3, "1 / 0", more=DEVICES)
    failed = mqrig("update", "shed", "barn", "--app", "app")
    assert failed.code == 1
    assert "shed: rolled back to" in failed.err
    assert "barn: left as it was" in failed.err
    assert len({site.info(name)["version"] for name in ("shed", "barn")}) == 1


def test_one_goes_first_and_the_first_roll_back_stops_the_rest(site):
    boards = {name: site.node(name) for name in "abcd"}
    site.write(2, 'assert node.id != "c"')
    site.update("a")
    outcomes = site.update(*"abcd", batch=1)
    assert "already" in outcomes["a"].text
    assert not outcomes["b"].error
    assert isinstance(outcomes["c"].error, RolledBack)
    assert "the rollout has stopped" in outcomes["d"].text
    assert [runs(board)[-1][0] for board in boards.values()] == ["2", "2", "1", "1"]


def test_a_node_that_is_up_to_date_proves_nothing_for_the_rest(site):
    site.write(2, 'assert node.id == "a"')
    site.node("a")
    site.write(1)
    boards = [site.node("b"), site.node("c")]
    site.write(2, 'assert node.id == "a"')
    site.update(*"abc")
    assert [len(runs(board)) for board in boards] == [3, 1]


def test_one_of_each_kind_goes_first_and_a_stop_says_who_runs_what(site, mqrig):
    more = "[devices.c]\napp.heater = true"
    nap = 'if node.id == "e": node.after(300, lambda: node.sleep(1500))\n'
    site.write(1, nap, more)
    boards = {name: site.node(name) for name in "abce"}
    until(lambda: len(runs(boards["e"])) > 1)
    old = site.info()["version"]
    site.write(2, nap + 'assert node.id != "e"', more)
    run = mqrig("update", *"eabc", "--app", "app", "--trial", "0", "--first", "b")
    assert [line[0] for line in run.out.splitlines()[:2]] == ["b", "c"]
    assert (run.code, "e: rolled back" in run.err, runs(boards["a"])) == (1, True, ["1 1 1 1"])
    assert f"  {old}: a e\n" in run.out
    assert f"  {site.info('b')['version']} (new): b c\n" in run.out
    assert run.out.endswith("update these: b c\n")


def test_a_named_first_node_that_is_silent_stops_the_rollout(site, mqrig):
    board = site.node()
    site.write(2)
    run = mqrig("update", "a", "gone", "--app", "app", "--first", "gone", "--timeout", "1")
    assert ("not known: gone" in run.out, runs(board)) == (True, ["1 1 1 1"])
    assert mqrig("update", "a", "--app", "app", "--first", "b").code == 2


def test_a_node_of_mqrig_run_takes_an_update_and_stays_off_the_real_broker(site, mqrig):
    more = '[devices.shed]\nmac = "24:6f:28:00:00:01"'
    site.write(1, more=more, url="mqtt://broker.invalid")
    app, config, url = site.folder / "app", site.folder / "node.toml", str(site.broker.address)
    with run_virtually(app, config, broker=url, node_id="shed", flash=site.folder / "f") as run:
        until(lambda: said(run.board, "online as"))
        update = partial(mqrig, "update", "shed", "--app", "app", "--broker", url, "--trial", "0")
        assert "already" in update().out
        site.write(2, more=more, url="mqtt://broker.invalid")
        done = update()
        assert (done.code, "cannot follow" in done.err) == (0, False)
        site.write(3, "1 / 0", more=more, url="mqtt://broker.invalid")
        assert "rolled back" in update().err
        assert runs(run.board) == ["1 1 1 1", "2 2 2 2", "3 3 3 3", "2 2 2 2"]


def test_an_update_that_breaks_a_budget_is_withdrawn(site, mqrig, monkeypatch):
    monkeypatch.setattr("mqrig.measure.plan.DURATION_S", 0)
    monkeypatch.setattr("mqrig.measure.subjects.base.Subject.usual_rate_per_s", 100)
    board = site.node()
    # No load on this machine changes it: a task that has not run fails any such budget.
    site.write(2, "node.after(86_400_000, lambda: None)")
    budget = "loop_delay_ms.max<600000"
    run = mqrig("update", "a", "--app", "app", "--trial", "0", "--budget", budget)
    assert (run.code, run.err.count(f"budget {budget} passed")) == (1, 1)
    assert "rolled back to" in run.err
    assert f"over budget: {budget} failed" in run.err
    assert runs(board) == ["1 1 1 1", "2 2 2 2", "1 1 1 1"]


def test_a_trial_that_was_left_behind_gives_way_to_a_cable(site, mqrig):
    def leave(nodes):
        if nodes[0].stage == "on trial":
            raise KeyboardInterrupt

    board = site.node()
    site.write(2)
    with pytest.raises(KeyboardInterrupt):
        site.update(terms=replace(QUICK, trial_s=3600), redraw=leave)
    assert "on trial" in mqrig("reboot", "a").err
    site.write(1)
    assert mqrig("deploy", "--app", "app", "--port", board.port).code == 0
    until(lambda: len(said(board, "online as")) == 3)
    assert (runs(board)[-1], "update" in site.info()) == ("1 1 1 1", False)


def test_a_deploy_by_cable_during_the_trial_is_not_undone(site, mqrig):
    def deploy(nodes):
        if nodes[0].stage == "on trial" and not deploys:
            site.write(3)
            deploys.append(mqrig("deploy", "--app", "app", "--port", board.port).code)

    board, deploys = site.node(), []
    site.write(2)
    outcome = site.update(terms=replace(QUICK, trial_s=15), redraw=deploy)["a"]
    assert (deploys, runs(board)) == ([0], ["1 1 1 1", "2 2 2 2", "3 3 3 3"])
    assert "which it was given during the trial" in outcome.text


def test_a_silent_node_and_a_missing_key_are_named(site, mqrig):
    silent = mqrig("update", "nobody", "--app", "app", "--timeout", "1")
    assert (silent.code, "no status of it under devices/" in silent.err) == (3, True)
    (site.folder / "update.key").unlink()
    keyless = mqrig("update", "a", "--app", "app")
    assert (keyless.code, "update.key: No such file" in keyless.err) == (2, True)
