"""`apex train` keeps its replay, and its learner, or says what it has lost."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest

from apex.run.state import Run
from tests.support.audit import audit_counting
from tests.support.cli import run_here
from tests.support.processes import ENDLESS, PACED, QUICK, TOY_ENVS, read_csv, wait_for

CODE = f"--import={TOY_ENVS}"
TRAIN = ["train", CODE, "--env=Counting-v0", *QUICK, *ENDLESS, PACED, "--set=replay.capacity=3e6", "--out=run"]


def start_training(apex, *arguments):
    """Afterwards `apex` looks at the private server."""
    train, label = apex.start(*TRAIN, *arguments, private=True), apex.folder / "run" / "run.json"
    wait_for(label.exists, "the run")
    apex.url, apex.name = json.loads(label.read_text())["redis"], "run"
    apex.trains(20)
    return train


def stored(apex, folder="run"):
    return json.loads(run_here("status", apex.folder / folder, "--json"))


def server_process(apex):
    with closing(apex.store()) as store:
        (info,) = store.primaries().values()
    return psutil.Process(int(info["process_id"]))


@pytest.mark.full
def test_a_restart_waits_for_the_server_of_a_killed_train_to_save(apex):
    train = start_training(apex, "--save-every=1h")
    inserted = apex.status()["replay"]["inserted"]
    saver = train.descendant("apex.store.private_server")
    saver.suspend()  # It cannot be done saving before the restart has come, however long that takes.
    try:
        train.signal(signal.SIGKILL)
        restart = apex.start("train", CODE, "--out=run", "--steps=1", "--actors=0", private=True)
        restart.says("waiting for the last server")
    finally:
        saver.resume()
    assert "has lost" not in restart.ends()
    assert stored(apex)["replay"]["size"] >= inserted


@pytest.mark.full
def test_sigterm_to_every_process_loses_no_step_and_no_episode(apex):
    train = start_training(apex)
    for process in [*train.descendants(), train.popen]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    train.ends(143)
    status = stored(apex)
    assert sum(audit_counting(apex.export("run")).values()) == status["env_steps"]
    assert len(read_csv(apex.folder / "run" / "episodes.csv")) == status["episodes"]
    assert (apex.folder / "run" / "report.html").exists()


@pytest.mark.full
def test_a_save_that_fails_is_a_warning_but_the_last_is_an_error(apex):
    train, snapshot = start_training(apex, "--serial", "--save-every=0.3"), apex.folder / "run" / "replay.aof"

    def block():
        with suppress(FileExistsError):
            snapshot.unlink(missing_ok=True)
            snapshot.mkdir()
        return snapshot.is_dir()

    wait_for(block, "a folder in the snapshot's place")
    train.says("the replay was not saved, and training goes on")
    apex.trains(20)
    train.signal(signal.SIGINT)
    last = train.ends(1).splitlines()[-1]
    assert f"cannot write {snapshot}" in last and "move that away" in last and "The replay is lost" in last


@pytest.mark.full
@pytest.mark.parametrize("how", ["--serial", "--actors=1"])
def test_a_killed_server_costs_only_what_came_after_its_last_save_and_a_copy_is_apart(apex, how):
    train, folder = start_training(apex, how, "--save-every=4s"), apex.folder / "run"
    (folder / "replay.aof").unlink(missing_ok=True)  # It may be from before the first item.
    saved = wait_for(lambda: (folder / "replay.aof").exists() and apex.status()["env_steps"], "a save")
    server = server_process(apex)
    with closing(apex.store()) as store:
        train.descendant("apex.store.private_server").suspend()  # No further save.
        if how == "--serial":
            shutil.copytree(
                folder, apex.folder / "copy", ignore=shutil.ignore_patterns("*.partial", ".saving", "temp-*")
            )
            run_here("replay", "import", apex.export("copy"), apex.folder / "copy")
            assert stored(apex, "copy")["replay"]["imported"] > Run.open(store, "run").progress().replay.imported == 0
    wait_for(lambda: int(read_csv(folder / "episodes.csv")[-1]["env_steps"]) > saved + 1500, "steps since the save")
    server.kill()
    train.descendant("apex.store.private_server").resume()
    assert "server was killed by SIGKILL. The items since the last save" in train.ends(1).splitlines()[-1]
    size = stored(apex)["replay"]["size"]
    output = apex.run("train", CODE, "--out=run", "--steps=1", "--serial", private=True)
    assert f"with a replay of {size:,} items" in output and "the replay has lost the last" in output and size > 0


@pytest.mark.full
def test_a_killed_or_frozen_learner_is_restarted_though_nobody_reads_the_output(apex):
    (apex.folder / "chatty.py").write_text(
        "import apex, gymnasium\n"
        "apex.register_wrapper('Chatty', lambda env: gymnasium.wrappers.TransformReward(env, print_and_pay))\n"
        "def print_and_pay(reward):\n"
        "    print('x' * 100)\n"
        "    return reward\n"
    )
    chatty = ["--import=chatty.py", '--set=env.wrappers=[{name = "Chatty"}]', "--set=checkpoint.last_every=0.2"]
    command = [sys.executable, "-m", "apex", *TRAIN, *chatty, f"--redis={apex.url}", f"--run={apex.name}"]
    unread, output = os.pipe()
    os.close(unread)
    train = psutil.Popen(command, cwd=apex.folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    os.close(output)
    try:
        for strike in (psutil.Process.kill, psutil.Process.suspend):
            holder = apex.trains(100)["learner"]["process"]
            strike(psutil.Process(int(holder.split()[1])))
            apex.until(lambda s, old=holder: s["learner"] and s["learner"]["process"] != old, "another learner")
        apex.trains(100)
    finally:
        train.terminate()
    assert train.wait() == 143


@pytest.mark.full
def test_clients_go_on_when_their_run_is_resumed(apex):
    def has_played(steps):
        rows = read_csv(apex.folder / "run" / "episodes.csv")
        return rows and int(rows[-1]["env_steps"]) > steps

    train = apex.start("train", "--env=remote", *QUICK, "--steps=1e9", "--out=run", private=True)
    train.says("clients connect with")
    url = re.search(r"Client\('(.*?)'", train.output)[1]
    client = apex.start("rollout", CODE, "--env=Counting-v0", PACED, f"--redis={url}", "--run=run", private=True)
    wait_for(lambda: has_played(0), "episodes")
    train.signal(signal.SIGINT)
    train.ends(130)
    steps = stored(apex)["env_steps"]
    apex.start("train", "--out=run", private=True).says(url)
    wait_for(lambda: has_played(steps + 200), "episodes after the resume")
    assert client.is_running


@pytest.mark.full
def test_a_run_moves_to_a_shared_server_with_its_replay_and_leaves_it_only_when_told(apex):
    resume = ["train", CODE, "--out=run", "--serial", "--set=eval.share=0"]
    apex.run(*resume, "--env=Counting-v0", *QUICK, "--steps=300", f"--run={apex.name}", private=True)
    size = stored(apex)["replay"]["size"]
    assert f"with a replay of {size:,} items" in apex.run(*resume, "--steps=600")
    label = (apex.folder / "run" / "run.json").read_text()
    assert f"is at {apex.url}" in apex.run(*resume, "--steps=900", private=True, code=2)
    assert (apex.folder / "run" / "run.json").read_text() == label
    output = apex.run(*resume, "--steps=900", "--abandon-replay", private=True)
    assert f"with a replay of {size:,} items" in output and "which are not on its server" in output


def test_a_snapshot_that_apex_did_not_save_is_left_alone(apex):
    (apex.folder / "replay.rdb").write_text("mine")
    assert "is not a run's folder" in apex.run("train", "--out=.", private=True, code=2)
    assert (apex.folder / "replay.rdb").read_text() == "mine"
