"""Several seeds, steering and trackers, through the real processes."""

import json
import math
import re
import signal
import sys

import psutil
import pytest

import apex as library
from apex.errors import UsageError
from apex.report import tracking
from apex.run.checkpoints import load_checkpoint
from apex.run.folder import RunFolder
from apex.run.steering import Command, steering_state
from tests.support import level_envs
from tests.support.processes import QUICK, QUICK_SETTINGS, is_gone, read_csv, wait_for
from tests.support.runs import claim, create_run

LEVELS = level_envs.__file__
ON_LEVELS = ["--env=Levels-v0", f"--import={LEVELS}", *QUICK]


def test_a_seed_that_fails_stops_no_other_and_a_later_seed_gets_the_same_settings(apex):
    failing = "--set=env.kwargs.fails_with=--seed=4"
    options = ["--seed=3", "--seeds=2", "--at-once=2", "--steps=400", "--out=many", failing]
    output = apex.run("train", *ON_LEVELS, *options, code=1)
    assert re.search(r"seed 3 +-1\.0 ", output) and re.search(r"1 of the 2 seeds .* seed 4: .*the licence", output)
    assert json.loads((apex.folder / "many/seed-4/ending.json").read_text())["state"] == "failed"

    (apex.folder / "many/seed-4").rename(apex.folder / "failed")
    more = ["train", "--out=many", f"--import={LEVELS}", "--seed=2", "--seeds=2"]
    assert "agent.n_step" in apex.run(*more, "--set=agent.n_step=1", code=2)
    apex.run(*more, "--steps=600", "--at-once=2")
    old, new = (load_checkpoint(apex.folder / "many" / f"seed-{seed}", "last") for seed in (3, 2))
    assert min(old.counters.env_steps, new.counters.env_steps) >= 600
    assert new.manifest.settings == old.manifest.settings | {"run": old.manifest.settings["run"] | {"seed": 2}}


@pytest.mark.full
def test_seeds_that_are_interrupted_leave_nothing_running_and_resume_by_the_printed_command(apex):
    train = apex.start("train", *ON_LEVELS, "--seeds=2", "--at-once=1", "--steps=1e9", "--out=many", private=True)
    wait_for(lambda: read_csv(apex.folder / "many/seed-0/evaluations.csv"), "a score")
    family = train.descendants()
    train.signal(signal.SIGINT)
    command = train.ends(130).partition("resume with  apex ")[2].split()
    wait_for(lambda: all(map(is_gone, family)), "its processes to end")
    apex.run(*command, "--steps=300", private=True)
    assert load_checkpoint(apex.folder / "many/seed-1").manifest.settings["network"]["width"] == 16


@pytest.mark.full
def test_seeds_of_a_scripts_own_function_each_call_back_and_resume_alone(apex):
    script = f"""
import apex, gymnasium
def make():
    return gymnasium.make("CartPole-v1")
seen = set()
def stop(progress):
    seen.add((progress.seed, progress.folder.name))
    return progress.env_steps > 300
results = apex.train(make, seeds=2, at_once=2, settings={QUICK_SETTINGS}, out="many", callback=stop)
assert seen == {{(0, "seed-0"), (1, "seed-1")}}, seen
assert [each.reason for each in results] == ["the callback stopped it"] * 2
assert apex.train(make, out=results[1].folder, steps=results[1].env_steps + 100).env_steps > results[1].env_steps
assert len(apex.train(make, out="many", steps=300, at_once=2)) == 2
"""
    apex.run("-c", script, program=[sys.executable], private=True)


@pytest.mark.parametrize("serial", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_curriculum_outdates_earlier_scores_and_outlasts_a_restart_and_a_resume(tmp_path, serial):
    scores, metrics = [], {}

    def curriculum(progress):
        level = progress.steered.get("level", 1)
        metrics.update(progress.metrics)
        if not math.isnan(progress.score):
            scores.append((level, progress.score))
            if level == 3:
                return "loss" in metrics
            progress.set_attr("level", level + 1)
            if level == 2 and not serial:
                next(each for each in psutil.Process().children() if "actor" in each.cmdline()).kill()
        return False

    settings = QUICK_SETTINGS | {"learner.report_every": 0.1, "env.kwargs.pause": 1e-3}
    options = {"out": tmp_path / "run", "imports": [LEVELS], "serial": serial}
    results = library.train(
        "Levels-v0", settings=settings, steps=10**9, steer=["level"], callback=curriculum, **options
    )
    assert set(scores) == {(1, -1), (2, -2), (3, -3)}
    assert results.score == library.evaluate(results.folder).mean == -3
    assert library.evaluate(results.folder, env_kwargs={"level": 9}).mean == -9

    with pytest.raises(UsageError, match="--steer level"):
        library.train(steps=results.env_steps + 100, **options)
    (tmp_path / "run" / "replay.aof").unlink()
    before = len(results.episodes["return"])
    resumed = library.train(steps=results.env_steps + 400, steer=["level"], **options)
    assert set(resumed.episodes["return"][before:]) == {-3} and resumed.score == -3


def test_an_actor_obeys_only_what_its_own_arguments_allow(apex, store):
    run = create_run(store, apex.name)
    commands = [Command("call", "close", [])]
    claim(run, "learner").publish(run.manifest.state() | steering_state(commands))
    assert "allow that with --steer close" in apex.run("actor", "--steer=gravity", code=2)


def train_tracked(apex, tracker, steps):
    settings = QUICK_SETTINGS | {"env.kwargs.fails_with": "hunter2-secret"}
    where = {"out": apex.folder / "run", "redis": apex.url, "run": apex.name}
    return library.train(
        "Levels-v0", settings=settings, steps=steps, track=tracker, serial=True, imports=[LEVELS], **where
    )


@pytest.mark.full
def test_mlflow_gets_one_run_with_its_settings_scores_and_policy_and_no_secret(apex, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{apex.folder}/tracked.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(apex.folder)
    from mlflow import MlflowClient

    train_tracked(apex, "mlflow", 300)
    results = train_tracked(apex, "mlflow", 600)
    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("apex").experiment_id])
    assert (run.info.status, run.data.params["network.width"], run.data.tags["run.steps"]) == ("FINISHED", "16", "600")
    scores = client.get_metric_history(run.info.run_id, "evaluations/score")
    assert sorted(each.step for each in scores) == sorted(results.evaluations["env_steps"])
    assert run.data.metrics["episodes/return"] == run.data.metrics["delivered/score"] == -1
    (policy,) = (apex.folder / "mlruns").rglob("best.safetensors")
    assert policy.read_bytes() == (results.folder / "checkpoints" / "best.safetensors").read_bytes()
    assert b"hunter2" not in policy.read_bytes() + (apex.folder / "tracked.db").read_bytes()


@pytest.mark.full
def test_wandb_gets_one_run_with_its_settings_scores_and_policy_and_no_secret(apex, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(apex.folder / "wandb-home"))
    train_tracked(apex, "wandb", 300)
    results = train_tracked(apex, "wandb", 600)
    assert "lacks some of the run" not in caplog.text
    files = list((results.folder / "wandb").glob("offline-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{RunFolder(results.folder).label().id}.wandb"] * 2
    for file in files:
        content = file.read_bytes()
        assert all(word in content for word in (b"network.width", b"evaluations/score", b"best.safetensors"))
    assert not any(b"hunter2" in file.read_bytes() for file in (results.folder / "wandb").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("library_code", "cause"),
    [("raise OSError('no route')", "OSError: no route"), ("import time; time.sleep(600)", "it did not finish")],
    ids=["fails", "stalls"],
)
def test_a_tracker_that_fails_or_stalls_costs_a_warning(apex, monkeypatch, caplog, library_code, cause):
    (apex.folder / "broken").mkdir()
    (apex.folder / "broken" / "wandb.py").write_text(library_code)
    monkeypatch.setenv("PYTHONPATH", str(apex.folder / "broken"))
    if "sleep" in library_code:
        monkeypatch.setattr(tracking, "_SECONDS_TO_FINISH", 0.5)
    assert train_tracked(apex, "wandb", 300).score == -1
    assert f"wandb lacks some of the run: {cause}" in caplog.text
    assert not any(tracking.__name__ in child.cmdline() for child in psutil.Process().children() if not is_gone(child))
