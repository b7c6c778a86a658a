"""The commands as people combine them."""

import io
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from apex.report.view import open_view
from apex.run.status import read_status
from tests.support.processes import ENDLESS, PACED, QUICK, TOY_ENVS, is_gone, read_csv, wait_for
from tests.support.runs import claim, create_run
from tests.support.servers import free_port


@pytest.mark.full
def test_five_terminals_start_in_any_order_and_a_password_shows_nowhere(apex):
    port, password = free_port(), "hunter2"
    (apex.folder / "password").write_text(f"{password}\r\n")
    apex.url = f"redis://:{password}@127.0.0.1:{port}"
    early = [apex.start("monitor", "--out=seen"), apex.actor(0), learner := apex.learner()]
    for process in early:
        process.says("waiting for Redis")
    server = apex.start("server", f"--port={port}", "--password-file=password")
    server.says("apex actor")
    apex.trains()
    late = apex.actor(1)
    apex.until(lambda s: [a["weight_age_updates"] is not None for a in s["actors"]] == [True, True], "weights")
    apex.trains()
    apex.run("monitor", apex.out, "--out=once", "--once")
    assert "another process is writing" in apex.run("monitor", f"--out={apex.out}", code=2)
    shown = apex.run("status")
    assert all(word in shown for word in ("running", "actor 0", "actor 1", "steps/s", "updates", "items", "in use"))
    for process in (*early, late, server):
        assert not any(password in line for line in process.command_lines())

    learner.signal(signal.SIGINT)
    learner.ends(130)
    late.says("waiting for the learner, which has stopped")
    assert apex.status()["state"] == "paused"
    apex.run("learner", f"--import={TOY_ENVS}", "--steps=1")
    for process in (*early[:2], late):
        process.ends()
    server.signal(signal.SIGTERM)
    server.ends(143)
    ours, seen, once = (read_csv(apex.folder / out / "episodes.csv") for out in (apex.out, "seen", "once"))
    assert ours == seen
    assert once and once == ours[: len(once)]
    assert (apex.folder / "seen" / "reward.png").read_bytes().startswith(b"\x89PNG")
    assert not [path for path in apex.folder.rglob("*.*") if path.is_file() and password.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--env=CartPol-v1"], "'CartPole-v1'"),
        (["train", "--set=replay.capcity=5"], "'replay.capacity'"),
        (["train", "--config=missing.toml"], "missing.toml"),
        (["train", "--redis=localhost"], "bad Redis URL"),
        (["learner", "--preset=rainbo"], "'rainbow'"),
        (["actor", "--id=0", "--run=a:b"], "not a valid name"),
        (["status", "."], "not a run's folder"),
        (["server", "--bind=0.0.0.0"], "--password-file"),
    ],
)
def test_bad_usage_gets_exit_2_and_one_line_before_anything_starts(apex, arguments, message):
    (line,) = apex.run(*arguments, code=2).splitlines()
    assert message in line
    assert not (apex.folder / "runs").exists()


def test_waiting_ends_when_told_to(apex):
    assert "gave up waiting for a learner" in apex.run("monitor", "--wait=0.2s", code=1)
    missing = f"--redis=unix://{apex.folder}/none.sock"
    assert "cannot reach Redis" in apex.run("monitor", "--wait=0.2s", missing, code=1)
    assert json.loads(apex.run("status", "--json"))["state"] == "waiting"


def test_light_commands_and_the_writer_do_without_torch(apex, store):
    create_run(store, apex.name)
    for arguments in (["--help"], ["status"], ["runs"], ["config"], ["monitor", "--wait=0"]):
        process = apex.start(*arguments, PYTHONPROFILEIMPORTTIME="1")
        process.popen.wait()
        assert " apex.cli\n" in process.output
        assert " torch\n" not in process.output
    program = "import sys, apex.actor.writer, apex.launch.train; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_on_a_terminal_the_view_has_a_bar_the_time_left_and_the_rates(store, name, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("NO_COLOR", "1")  # The part of the bar that is yet to come is then left blank.
    run = create_run(store, name, "run.steps=7000")
    claim(run, "actor 0").report({}, env_steps=3500)
    rates = {"produced_per_second": 100, "received_per_second": 100, "consumed_per_second": 800}
    claim(run, "learner").report(rates | {"updates_per_second": 25, "ratio": 8.0})

    terminal = Terminal()
    with open_view(terminal) as show:
        show(read_status(run))

    shown = re.sub(r"\x1b\[[?\d;]*\w", "", terminal.getvalue())
    assert set(re.findall("━+", shown)) == {35 * "━"}
    assert re.search(r"time left +0:00:35", shown)
    assert re.search("100.* produced, 100.* received, 800.* consumed", shown)
    assert re.search(r"ratio +8.00", shown)


@pytest.mark.parametrize(
    ("number", "code"),
    [
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, 143, marks=pytest.mark.full),
        (signal.SIGKILL, -9),
    ],
)
def test_however_train_is_stopped_it_leaves_no_process_and_resumes(apex, number, code):
    saving = ["--save-every=1s"] if number == signal.SIGKILL else []
    out, arguments = apex.folder / "run", [f"--import={TOY_ENVS}", "--out=run"]
    train = apex.start("train", *arguments, "--env=Counting-v0", *QUICK, PACED, *ENDLESS, *saving, private=True)
    wait_for(lambda: any(int(row["learner_steps"]) > 100 for row in read_csv(out / "episodes.csv")), "training")
    if saving:
        (out / "replay.aof").unlink(missing_ok=True)
        wait_for((out / "replay.aof").exists, "a snapshot")
    assert json.loads(apex.run("status", "run", "--json", private=True))["state"] == "running"
    assert "another `apex train`" in apex.run("train", *arguments, code=2, private=True)
    monitor = apex.start("monitor", "run", "--out=seen", private=True)
    wait_for(lambda: read_csv(apex.folder / "seen" / "episodes.csv"), "the monitor")
    family = train.descendants()
    socket = json.loads((out / "run.json").read_text())["redis"].removeprefix("unix://")
    os.killpg(train.popen.pid, number)  # As a terminal does.
    for process in family if number == signal.SIGTERM else ():  # As Slurm and systemd do.
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    train.ends(code)
    wait_for(lambda: all(map(is_gone, family)) and not Path(socket).exists(), "everything to be gone")

    monitor.ends()

    before = read_csv(out / "episodes.csv")
    steps = int(before[-1]["env_steps"]) + 1000
    output = apex.run("train", *arguments, f"--steps={steps}", "--serial", private=True)
    assert "from its checkpoint" in output
    assert "with a replay of" in output
    assert f"changing run.steps from 1000000000 to {steps}" in output
    after = read_csv(out / "episodes.csv")
    assert len(after) > len(before)
    assert after[: len(before)] == before
    for column in ("number", "env_steps"):
        assert [int(row[column]) for row in after] == sorted(int(row[column]) for row in after)
    assert len({row["number"] for row in after}) == len(after)


@pytest.mark.full
def test_a_second_ctrl_c_exits_at_once(apex):
    train = apex.start("train", *QUICK, *ENDLESS, "--out=run")
    apex.trains()
    family, learner = train.descendants(), train.descendant("learner")
    learner.suspend()  # The first Ctrl-C now waits for it.
    train.signal(signal.SIGINT)
    wait_for(lambda: not train.descendant("actor"), "the actor to stop")
    train.signal(signal.SIGINT)
    train.ends(130)
    assert learner.status() == psutil.STATUS_STOPPED
    learner.resume()
    wait_for(lambda: all(map(is_gone, family)), "the children to follow")


@pytest.mark.full
def test_runs_never_overwrite_or_continue_each_other(apex):
    arguments = ["train", "--serial", *QUICK, "--steps=300"]
    for process in [apex.start(*arguments, private=True) for _ in range(2)]:
        process.ends()
    first, second = sorted((apex.folder / "runs").iterdir())
    assert (first / "run.json").read_text() != (second / "run.json").read_text()

    apex.run(*arguments, "--out=a")
    assert "already has a run named" in apex.run(*arguments, "--out=b", code=2)
    assert "holds another run" in apex.run(*arguments, f"--out={first}", code=2)
    assert "run.seed from 0 to 1" in apex.run(*arguments, "--out=a", "--seed=1", code=2)
    (apex.folder / "b" / "config.toml").write_text("theirs")
    assert "not a run's folder" in apex.run(*arguments, "--out=b", code=2, private=True)


def test_stored_settings_never_make_a_process_import_code(apex, store):
    (apex.folder / "planted.py").write_text("open('imported', 'w')")
    run = create_run(store, apex.name)
    run.manifest.settings["env"]["id"] = "planted:CartPole-v1"
    store.call("HSET", run.keys[0], *(part for pair in run.manifest.state().items() for part in pair))
    assert "--import" in apex.run("actor", "--id=0", code=2)
    assert not (apex.folder / "imported").exists()


@pytest.mark.full
def test_runs_are_listed_and_removed_one_at_a_time(apex, own_server):
    apex.url = own_server.url
    learner, _ = apex.learner(), apex.actor()
    apex.until(lambda status: status["learner_steps"] > 50 and status["replay"]["inserted"] > 400, "training")
    other = create_run(apex.store(), f"{apex.name}.other")
    listed = json.loads(apex.run("runs", "--json"))
    assert [(line["run"], line["state"]) for line in listed] == [(apex.name, "running"), (other.name, "paused")]
    assert "live learner" in apex.run("rm", apex.name, "--yes", code=1)
    apex.run("rm", other.name, code=1)  # Nobody confirms.
    assert repr(other.name) in apex.run("rm", f"{apex.name}.othe", "--yes", code=1)

    apex.run("rm", apex.name, "--replay-only", "--yes")
    apex.until(lambda status: 200 <= status["replay"]["size"] < status["replay"]["inserted"] - 200, "a refill")
    apex.trains()
    learner.signal(signal.SIGTERM)
    learner.ends(143)
    apex.run("rm", apex.name, "--yes")
    assert {key.split(b":")[1].decode() for key in own_server.call("KEYS", "*")} == {other.name}


def test_a_run_that_cannot_fit_beside_the_others_is_refused_at_the_start(apex, own_server):
    apex.url = own_server.url
    own_server.call("CONFIG", "SET", "maxmemory", "80mb")
    create_run(apex.store(), "other", "replay.capacity=1e6")
    output = apex.learner("--set=replay.capacity=1e6").ends(1)
    assert "other runs will grow by" in output
    assert own_server.call("KEYS", f"apex:{apex.name}:*") == []
