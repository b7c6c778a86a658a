"""Roles are killed, frozen and doubled, and environments misbehave."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from apex.run.checkpoints import Checkpoints
from tests.support.audit import audit_counting
from tests.support.processes import ENDLESS, PACED, QUICK, TOY_ENVS, is_gone, wait_for

ROOMY = "--set=replay.capacity=3e6"
"""Nothing is evicted, so that an audit sees every step."""


def stop_and_audit(apex, *processes):
    for process in processes:
        process.signal(signal.SIGTERM)
        process.ends(143)
    stored = sum(audit_counting(apex.export()).values())
    assert stored == apex.status()["replay"]["inserted"]
    return stored


@pytest.mark.full
def test_a_killed_learner_resumes_from_whatever_is_left_and_its_actor_goes_on(apex):
    arguments = [ROOMY, "--set=checkpoint.every=100", "--set=checkpoint.keep=1000"]
    learner, actor = apex.learner(*arguments), apex.actor()
    checkpoints = Checkpoints(apex.out / "checkpoints")
    wait_for(lambda: len(checkpoints.steps()) >= 2, "checkpoints")
    learner.signal(signal.SIGKILL)
    learner.ends(-9)
    saved = checkpoints.newest().counters.learner_steps
    learner = apex.learner(*arguments)
    learner.says(f"from its checkpoint at update {saved:,}, with a replay of")
    assert "waiting for the learner" in actor.output
    apex.trains(200)

    learner.signal(signal.SIGTERM)
    learner.ends(143)
    last = checkpoints.load("last")
    assert last.tensors["optimizer.0.step"] == last.counters.learner_steps == apex.status()["learner_steps"]
    for name in ("last", "best", *checkpoints.steps()[1:]):
        checkpoints.path(name).write_bytes(b"damaged")
    learner = apex.learner(*arguments, "--set=replay.slack=17", "--set=actor.flush=1")
    learner.says("from its checkpoint at update 100,")
    assert "using an earlier checkpoint" in learner.output
    apex.until(lambda s: s["actors"] and s["actors"][0]["weight_age_updates"] and s["learner_steps"] > 150, "weights")

    learner.signal(signal.SIGTERM)
    learner.ends(143)
    shutil.rmtree(apex.out)
    learner = apex.learner(*arguments)
    learner.says("without a checkpoint, from the published weights")
    apex.trains()
    assert stop_and_audit(apex, actor, learner) == apex.status()["env_steps"]


@pytest.mark.full
def test_a_double_is_refused_and_names_the_holder(apex):
    originals = [apex.learner(), apex.actor()]
    apex.trains()
    renamed = f"--out={apex.out}", f"--run={apex.name}.2", "--abandon-replay"
    assert "another learner is using" in apex.learner(*renamed).ends(2)
    for original, double in zip(originals, [apex.learner(), apex.actor()], strict=True):
        assert "already has a live" in double.ends(1)
        assert f"process {original.popen.pid} on" in double.output.splitlines()[-1]
    apex.trains()


def test_a_frozen_role_is_replaced_and_can_no_longer_write(apex):
    originals = [apex.actor(), apex.learner(ROOMY)]
    apex.trains()
    for original in originals:
        original.signal(signal.SIGSTOP)
    successors = [apex.actor(), apex.learner(ROOMY)]
    successors[0].says("joined run")
    successors[1].says("resumed run")
    apex.trains()
    for original, successor in zip(originals, successors, strict=True):
        original.signal(signal.SIGCONT)
        assert "has taken over" in original.ends(1)
        assert successor.is_running
    apex.trains()
    stop_and_audit(apex, *successors)


@pytest.mark.full
def test_train_restarts_a_killed_actor_or_writer_and_gives_up_on_one_that_keeps_failing(apex):
    train = apex.start(
        "train", f"--import={TOY_ENVS}", "--env=Troubled-v0", *QUICK, PACED, ROOMY, *ENDLESS, "--actors=1"
    )
    for victim in ("actor", "apex.actor.writer"):
        apex.trains(100)
        pair = [train.descendant("actor"), train.descendant("apex.actor.writer")]
        train.descendant(victim).kill()
        wait_for(lambda pair=pair: all(map(is_gone, pair)), "the actor and its writer to be gone")
    apex.trains(100)
    (apex.folder / "trouble").write_text("always raise")
    output = train.ends(1)
    assert "restarting it in 0.5 s" in output
    assert "giving up" in output.splitlines()[-1]
    assert "the simulator crashed" in output.splitlines()[-1]
    stop_and_audit(apex)


def test_an_environment_that_raises_or_hangs_loses_one_episode_and_status_shows_why(apex):
    learner, actor = apex.learner(ROOMY, "--set=env.step_timeout=2", env="Troubled-v0"), apex.actor()
    hung, crashed = "hung for more than 2 s", "the simulator crashed"
    for trouble, error in (("hang", hung), ("raise", crashed), ("hang with the lock", hung)):
        apex.trains()
        (apex.folder / "trouble").write_text(trouble)
        apex.until(lambda s, error=error: s["actors"] and error in str(s["actors"][0]["error"]), error)
    apex.trains(100)
    assert actor.output.count('toy_envs.py", line') >= 2  # Tracebacks show where it hung.
    assert stop_and_audit(apex, actor, learner) == apex.status()["env_steps"]


@pytest.mark.full
def test_a_step_of_20_seconds_is_not_taken_for_death_and_does_not_hold_up_a_stop(apex):
    learner, actor = apex.learner(ROOMY, env="Troubled-v0"), apex.actor()
    trouble = apex.folder / "trouble"
    apex.trains()
    trouble.write_text("slow")
    wait_for(lambda: not trouble.exists(), "the slow step to begin")
    goal = apex.status()["env_steps"] + 1000
    assert apex.until(lambda s: not s["actors"] or s["env_steps"] > goal, "the step to end")["actors"]
    trouble.write_text("hang")
    wait_for(lambda: not trouble.exists(), "the hang to begin")
    assert stop_and_audit(apex, actor, learner) == apex.status()["env_steps"]


@pytest.mark.full
def test_a_loss_that_turns_nan_stops_train_with_the_cause(apex):
    train = apex.start(
        "train", f"--import={TOY_ENVS}", "--env=Counting-v0", *QUICK, "--set=optimizer.learning_rate=1e30"
    )
    assert "training diverged" in train.ends(1).splitlines()[-1]


@pytest.mark.full
@pytest.mark.timeout(400)
@pytest.mark.parametrize("options", [[], ["--clients"]])
def test_a_short_storm_of_faults_passes_the_audit(tmp_path, options):
    command = [sys.executable, "-m", "scripts.faults", "--faults=8", "--no-solve", f"--out={tmp_path}/storm", *options]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "audit passed" in result.stdout
