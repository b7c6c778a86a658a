"""Whatever a simulator does to its process, results stay where and what they should be, and a stop stops."""

import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from apex.core.arrays import STATISTICS
from apex.run.folder import RunFolder
from tests.support.processes import QUICK, TOY_ENVS, read_csv, wait_for

CODE = f"--import={Path(TOY_ENVS).with_name('rude_env.py')}"
RUDE = [CODE, "--env=Rude-v0", *QUICK, "--set=actor.envs=1", "--set=env.kwargs.size=[8]"]


def stdout_of(apex, *arguments):
    command = [sys.executable, "-m", "apex", *arguments]
    result = subprocess.run(command, cwd=apex.folder, capture_output=True, text=True, check=True, timeout=200)
    assert "engine: hello" in result.stderr
    return result.stdout


@pytest.mark.full
def test_a_serial_run_repeats_learns_and_is_scored_as_it_was_trained(apex):
    learns = ["--set=agent.gamma=0", "--set=replay.samples_per_insert=8", "--set=optimizer.learning_rate=0.01"]
    arguments = ["train", *RUDE, *learns, "--serial", "--steps=1000", "--set=eval.every=900", "--set=eval.episodes=2"]
    for process in [apex.start(*arguments, f"--out={out}", private=True) for out in "ab"]:
        assert "resume with  apex train --out " in process.ends()
    first, second = (
        [(row["return"], row["learner_steps"]) for row in read_csv(apex.folder / out / "episodes.csv")] for out in "ab"
    )
    assert first == second and len(set(first)) > 20
    ours, theirs = (RunFolder(apex.folder / out).checkpoints.newest().tensors for out in "ab")
    assert all((ours[name] == theirs[name]).all() for name in ours)
    assert {str(tensor.dtype) for name, tensor in ours.items() if STATISTICS not in name} == {"float32"}
    assert [row["mean_return"] for row in read_csv(apex.folder / "a" / "evaluations.csv")] == ["10.0"]
    assert json.loads(stdout_of(apex, "eval", "a", CODE, "--episodes=5", "--json"))["returns"] == [10] * 5
    assert not list((apex.folder / "elsewhere").iterdir())


@pytest.mark.full
def test_the_printed_settings_are_toml_and_pass_the_check(apex):
    (apex.folder / "rude.toml").write_text(printed := stdout_of(apex, "config", *RUDE))
    assert tomllib.loads(printed)["env"]["kwargs"] == {"size": [8]}
    assert stdout_of(apex, "check", CODE, "--config=rude.toml", "--seconds=0.1").startswith("env ")


@pytest.mark.full
def test_ctrl_c_saves_a_run_whose_simulator_takes_the_signals_and_never_closes(apex):
    train = apex.start("train", *RUDE, '--set=env.kwargs.hangs=["close", "exit"]', "--steps=1e9", "--out=run")
    steps = apex.trains(5)["learner_steps"]
    os.killpg(train.popen.pid, signal.SIGINT)
    output = train.ends(130)
    assert "actor 0: the environment's code does not" in output
    assert "restarting" not in output and "did not stop in time" not in output
    assert RunFolder(apex.folder / "run").checkpoints.newest().counters.learner_steps >= steps


def test_sigterm_saves_a_serial_run_that_hangs_in_a_step(apex):
    train = apex.start("train", *RUDE, '--set=env.kwargs.hangs=["step"]', "--serial", "--steps=1e9", "--out=run")
    wait_for((apex.folder / "hanging").exists, "the hang")
    train.signal(signal.SIGTERM)
    assert "stopping without it" in train.ends(143)
    assert RunFolder(apex.folder / "run").checkpoints.newest().counters.learner_steps > 5
    assert apex.status()["replay"]["inserted"] == 699


@pytest.mark.full
def test_a_simulator_that_asks_for_input_fails_at_once_with_the_way_out(apex):
    (apex.folder / "manual.py").write_text(
        "import gymnasium, gymnasium.envs.classic_control as control\n"
        "class Manual(control.CartPoleEnv):\n"
        "    def reset(self, **options):\n"
        "        input('Press Enter')\n"
        "        return super().reset(**options)\n"
        "gymnasium.register('Manual-v0', Manual)\n"
    )
    command = f"yes '' | '{sys.executable}' -m apex train --import=manual.py --env=Manual-v0 --actors=1"
    assert "use --serial, or run `apex actor`" in apex.run("-c", command, program=["sh"], code=2).splitlines()[-1]
