"""`apex.train` and `apex.evaluate` from a script, and from a notebook in a real kernel."""

import asyncio
import json
import os
import runpy
import sys
from pathlib import Path

import nbformat
import optuna
import pytest
from nbclient import NotebookClient

import apex as library
from apex.run.folder import RunFolder
from tests.support.processes import QUICK_SETTINGS, read_csv

EXAMPLES = Path(__file__).parents[2] / "examples"
PRELUDE = """
import gc, json, os, random, signal, sys, threading
import gymnasium, numpy as np, psutil, torch
import apex

SMALL = {"replay.min_size": 100, "learner.batch_size": 16, "replay.samples_per_insert": 1, "actor.envs": 2}

class Pids(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.random.rand(2), {}

    def step(self, action):
        return np.random.rand(2), 1, random.random() < 0.1, False, {"pid": os.getpid()}
"""


def run_script(apex, text):
    (apex.folder / "script.py").write_text(PRELUDE + text)
    return apex.run("script.py", program=[sys.executable], private=True)


@pytest.mark.full
def test_what_a_script_defines_reaches_real_processes(apex):
    agent = (EXAMPLES / "own_agent.py").read_text()
    kind = agent.split('register_agent("')[1].partition('"')[0]
    run_script(
        apex,
        agent
        + f"""
apex.register_wrapper("Doubled", lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward))
apex.register_encoder("mine", lambda shape: torch.nn.Linear(shape[0], 8))
own = {{"agent.kind": {kind!r}, "network.encoder": "mine", "env.wrappers": [{{"name": "Doubled"}}]}}
own |= {{"env.info_last": ["pid"], "eval.every": 500, "eval.episodes": 1}}
has_all = lambda progress: len(set(np.loadtxt("pids", ndmin=1))) > 1 and os.path.exists("run/evaluations.csv")
open("pids", "w").write("0")
from apex.report.tables import read_table

def callback(progress):
    if progress.episodes and os.path.exists("run/episodes.csv"):
        np.savetxt("pids", read_table(progress.folder / "episodes.csv").get("info_pid", [0]))
    return progress.learner_steps > 10 and has_all(progress)

results = apex.train(Pids, actors=2, settings=SMALL | own, out="run", steps=10**9, callback=callback)
assert results.reason == "the callback stopped it"
assert os.getpid() not in results.episodes["info_pid"]
assert (results.episodes["return"] == 2 * results.episodes["length"]).all()
score = apex.evaluate(results.folder, env=lambda: Pids(), episodes=5, record="play.npz")
assert score.mean == np.mean(score.returns) == 2 * np.mean(score.lengths)
next_run = apex.train(Pids, settings=SMALL, steps=300, start_from="run", demos="play.npz", serial=True)
assert list((next_run.folder / "demos").iterdir()) and next_run.learner_steps
""",
    )
    assert "an object given to apex.train" in apex.run("eval", "run", code=2)


@pytest.mark.full
@pytest.mark.parametrize("serial", [False, True])
def test_a_callback_that_raises_leaves_a_saved_run_and_no_trace(apex, serial):
    run_script(
        apex,
        f"""
def state():
    gc.collect()
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    modes = torch.get_num_threads(), torch.get_default_dtype(), sys.float_info.min / 2, np.geterr()
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    files = [file.path for file in psutil.Process().open_files() if "/run/" in file.path]
    held = threading.enumerate(), psutil.Process().children(), files, list(gymnasium.registry)
    return generators, modes, handlers, held, os.getcwd(), dict(os.environ)

def callback(progress):
    assert threading.current_thread() is threading.main_thread() and torch.get_default_dtype() == torch.float64
    if (progress.folder / "checkpoints" / "last.safetensors").exists():
        scores.append(apex.evaluate(progress.folder, Pids, episodes=2))
    if len(scores) == 2:
        raise KeyError(progress.learner_steps)

torch.set_default_dtype(torch.float64)
before, scores = state(), []
try:
    settings = SMALL | {{"checkpoint.last_every": 1}}
    apex.train(Pids, settings=settings, steps=10**9, out="run", serial={serial}, callback=callback)
except KeyError as error:
    (updates,) = error.args
after = state()
assert after == before, [(a, b) for a, b in zip(after, before) if a != b]
assert apex.train(Pids, out="run", time_limit=0.1, serial=True).learner_steps >= updates > 0
""",
    )


@pytest.mark.full
def test_code_that_cannot_be_sent_trains_serially_and_an_instance_is_refused(apex):
    output = run_script(
        apex,
        """
lock = threading.Lock()
results = apex.train(lambda: lock and Pids(), settings=SMALL | {"env.info_last": ["pid"]}, steps=300)
assert set(results.episodes["info_pid"]) == {os.getpid()}
try:
    apex.train(Pids())
except ValueError as error:
    print(error, apex.__version__)
""",
    )
    assert "cannot be sent to others (TypeError: cannot pickle" in output
    assert "each actor builds environments of its own" in output


@pytest.mark.full
def test_an_id_of_the_users_for_a_class_of_gymnasiums_and_an_encoder_for_clients_are_sent_too(apex):
    run_script(
        apex,
        f"""
import subprocess
gymnasium.register("ShortPole-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=5)
assert set(apex.train("ShortPole-v0", settings=SMALL, steps=200).episodes["length"]) == {{5}}
apex.register_encoder("mine", lambda shape: torch.nn.Linear(shape[0], 8))
where = {{"redis": {apex.url!r}, "run": {apex.name!r}}}
with subprocess.Popen([sys.executable, "-m", "apex", "rollout", *(f"--{{k}}={{v}}" for k, v in where.items())]):
    assert apex.train("remote", settings=SMALL | {{"network.encoder": "mine"}}, steps=300, **where).learner_steps
""",
    )


@pytest.mark.full
def test_the_sweep_ends_a_trial_that_is_pruned_and_saves_its_run(tmp_path, monkeypatch):
    train = library.train

    def train_serially(*arguments, settings, **options):
        return train(*arguments, settings=QUICK_SETTINGS | settings, serial=True, **options)

    monkeypatch.setattr(library, "train", train_serially)
    monkeypatch.setattr(sys, "argv", ["sweep.py", "1", "100000"])
    monkeypatch.chdir(tmp_path)
    sweep = runpy.run_path(str(EXAMPLES / "sweep.py"))
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(lower=501))
    study.optimize(sweep["objective"], n_trials=1)

    (trial,) = study.trials
    assert trial.state == optuna.trial.TrialState.PRUNED
    (reported,) = trial.intermediate_values.values()
    folder = tmp_path / sweep["FOLDER"] / "0"
    assert reported in [float(row["score"]) for row in read_csv(folder / "evaluations.csv")]
    assert 10_000 <= RunFolder(folder).checkpoints.load("last").counters.env_steps < 100_000


@pytest.mark.full
def test_the_sweep_trains_its_finalist_again_on_fresh_seeds(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sweep.py", "1", "1200"])
    monkeypatch.setenv("CXX", "none")
    monkeypatch.chdir(tmp_path)
    sweep = runpy.run_path(str(EXAMPLES / "sweep.py"), run_name="__main__")

    seeds = sorted((tmp_path / f"{sweep['FOLDER']}-finalists" / "0").glob("seed-*"))
    stored = [RunFolder(seed).checkpoints.header().manifest.settings for seed in seeds]
    assert [settings["run"]["seed"] for settings in stored] == [1, 2, 3]
    assert {settings["agent"]["n_step"] for settings in stored} == {sweep["study"].best_params["agent.n_step"]}
    assert "worst seed" in capsys.readouterr().out


@pytest.mark.full
def test_the_tutorial_runs_in_a_kernel_and_an_interrupt_saves(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(EXAMPLES / "tutorial.ipynb", 4)
    endless = 'apex.train(Boat, steps=10**9, out="runs/boat", callback=lambda progress: open("going", "w").close())'
    resumed = 'print(apex.train(Boat, out="runs/boat", time_limit=0.1, serial=True).env_steps)'
    notebook.cells += [nbformat.v4.new_code_cell(endless, metadata={"tags": ["raises-exception"]})]
    notebook.cells += [nbformat.v4.new_code_cell(resumed)]
    client = NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})

    async def execute():
        running = asyncio.ensure_future(client.async_execute())
        while not ((tmp_path / "going").exists() or running.done()):
            await asyncio.sleep(0.1)
        if not running.done():
            await client.km.interrupt_kernel()
        await running

    asyncio.run(execute())
    _, trained, _, scored, acted, interrupted, after = (cell.outputs for cell in notebook.cells if "outputs" in cell)
    shown = [output.data for output in trained if "data" in output]
    assert "<progress" in shown[0]["text/html"] and "image/png" in shown[-1]
    assert float(scored[-1].data["text/plain"]) > 25
    assert acted[-1].data["text/plain"] == "(-1, 1)"
    assert [output.ename for output in interrupted if "ename" in output] == ["KeyboardInterrupt"]
    assert "lost" not in json.dumps(after)
    assert [row["setting"] for row in read_csv(tmp_path / "runs/boat/changes.csv")] == ["run.steps", "run.time_limit"]
