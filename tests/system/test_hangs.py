"""Commands whose simulator hangs where no signal reaches it."""

import json
from pathlib import Path

import pytest

from tests.support.processes import QUICK, TOY_ENVS, read_csv

CODE = f"--import={Path(TOY_ENVS).with_name('stuck_envs.py')}"
STUCK = [CODE, "--env=Stuck-v0", *QUICK, "--set=actor.envs=1"]


@pytest.mark.full
def test_a_serial_run_and_its_evaluation_go_on_after_a_deadlock_that_holds_the_interpreter_lock(apex):
    hangs = ["--set=env.kwargs.how=lock", "--set=env.kwargs.after=200", "--set=env.step_timeout=1"]
    output = apex.start("train", *STUCK, *hangs, "--serial", "--steps=400", private=True).ends()
    assert "hung for more than 1 s in a step. Starting anew" in output and "in deadlock" in output
    (folder,) = (apex.folder / "runs").iterdir()
    assert len(read_csv(folder / "episodes.csv")) >= 400 // 5

    (apex.folder / "stuck").unlink()
    output = apex.start("eval", str(folder), CODE, "--episodes=50", "--json", private=True).ends()
    assert "Starting anew" in output
    assert json.loads(output[output.rindex("\n{") :])["returns"] == [5] * 50


@pytest.mark.full
def test_status_says_what_an_actor_waits_for(apex):
    waits = ["--set=env.kwargs.how=person", "--set=env.kwargs.call=reset", "--set=env.kwargs.after=5"]
    train = apex.start("train", *STUCK, *waits, "--actors=1", "--steps=100")
    apex.until(lambda status: "a reset of Stuck-v0 is slow, or hangs" in status["reason"], "the reason")
    (apex.folder / "ready").touch()
    assert "failed" not in train.ends()
