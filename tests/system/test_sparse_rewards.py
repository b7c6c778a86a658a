"""Demonstrations, interventions and hindsight, in whole runs."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest

import apex as library
from apex import Recorder
from apex.agents.trainer import Trainer
from apex.replay.sampler import Sampler
from apex.run.demo_buffers import open_demo_buffer
from apex.run.state import Run
from scripts import sparse_tasks
from tests.support.processes import ENDLESS, QUICK, read_csv

LOCK = ["--env=Lock-v0", f"--import={sparse_tasks.__file__}"]
CODE = sparse_tasks.Lock.CODE
MARK = 77.0


def watch_share_of_marked_items(monkeypatch):
    """Returns a list that gets, for each update, the share of its items that have the reward MARK."""
    shares, update = [], Trainer.update

    def watched(trainer, batches, *arguments, **options):
        rewards = batches["reward"] if "reward" in batches else batches["n_step_return"]
        for items in np.asarray(rewards):  # [updates, items], and [updates, items, steps] for sequences
            shares.append(np.mean([(item == MARK).any() for item in items]))
        return update(trainer, batches, *arguments, **options)

    monkeypatch.setattr(Trainer, "update", watched)
    return shares


def record(path, episodes=2):
    with Recorder(sparse_tasks.Lock(), path) as env:
        for _ in range(episodes):
            env.reset()
            for digit in CODE:
                env.step(digit)
    return path


@pytest.mark.full
def test_demonstrations_solve_what_play_never_finds_and_outlast_the_replay(apex):
    options = {"demos": record(apex.folder / "demos.npz", episodes=5), "steps": 20_000}
    results = apex.train_here("Lock-v0", {"replay.capacity": 2000}, **options)
    assert apex.status()["replay"]["demos"] == 75
    score = apex.run("eval", "run", LOCK[1], "--episodes=3", "--json", "--record=again.npz")
    assert json.loads(score)["mean"] == 1
    assert np.load(apex.folder / "again.npz")["action"].tolist() == 3 * CODE

    changed = {"settings": {"agent.gamma": 0.9}, "allow_change": ["agent.gamma"], **options}
    with pytest.raises(ValueError, match="give --demos again"):
        apex.train_here(**changed)
    shutil.rmtree(results.folder / "demos")
    apex.train_here(**changed)
    assert apex.status()["replay"]["demos"] == 75


@pytest.mark.full
def test_demonstrations_survive_an_empty_server_and_a_move_and_can_be_added_live(apex, own_server):
    apex.url = own_server.url
    first, second = record(apex.folder / "first.npz"), record(apex.folder / "second.npz", episodes=1)
    arguments = ["learner", *LOCK, *QUICK, *ENDLESS, "--set=checkpoint.last_every=1", f"--demos={first}"]
    learner, actor = apex.start(*arguments, f"--demos={first}"), apex.start("actor", LOCK[1])

    def has(items):
        apex.until(lambda status: status["replay"]["demos"] == items and status["learner"], f"{items} demonstrations")
        assert apex.trains()["replay"]["demos"] == items

    has(30)
    apex.run("replay", "import", second, apex.out, "--as-demos")
    has(45)
    own_server.restart(empty=True)
    has(45)
    for process in (actor, learner):
        process.popen.terminate()
        process.ends(143)
    own_server.restart(empty=True)
    second.unlink()
    shutil.move(apex.out, apex.folder / "moved")
    learner, actor = apex.start(*arguments, "--out=moved"), apex.start("actor", LOCK[1])
    has(45)
    assert "already" in learner.output


def test_a_source_that_does_not_fit_is_refused_with_its_row_before_anything_is_stored(apex):
    good = record(apex.folder / "good.npz")
    steps = dict(np.load(good))
    steps["action"][17] = 9
    np.savez(apex.folder / "bad.npz", **steps)
    output = apex.run("train", *LOCK, f"--demos={good}", "--demos=bad.npz", "--out=run", code=2)
    assert all(words in output for words in ("bad.npz", "17", "action"))
    assert not list(apex.folder.glob("run/demos/*")) and apex.status()["env"] is None


@pytest.mark.parametrize(
    ("env", "preset"),
    [("Aim-v0", None), ("Gated-v0", "r2d2-small"), pytest.param("Console-v0", None, marks=pytest.mark.full)],
)
def test_every_agent_is_trained_on_what_another_run_has_recorded(apex, env, preset, monkeypatch):
    """The recording's rewards are replaced by one that the environment never pays, which marks its items."""
    settings = {"replay.min_size": 50, "replay.samples_per_insert": 2, "learner.batch_size": 16, "agent.n_step": 1}
    settings |= {"actor.envs": 4, "eval.share": 0}
    first = apex.train_here(env, settings, preset=preset, steps=400, out="first", run=f"{apex.name}-first")
    library.evaluate(first.folder, episodes=3, record=apex.folder / "play.npz")
    steps = dict(np.load(apex.folder / "play.npz"))
    steps["reward"][:] = MARK
    np.savez(apex.folder / "marked.npz", **steps)

    shares = watch_share_of_marked_items(monkeypatch)
    apex.train_here(
        env, settings | {"replay.demo_share": 0.25}, preset=preset, steps=400, demos=apex.folder / "marked.npz"
    )
    assert apex.status()["replay"]["demos"] >= 3
    assert len(shares) > 0 and set(shares) == {0.25}


@pytest.mark.full
def test_a_helper_that_corrects_every_mistake_becomes_idle(apex):
    results = apex.train_here("Lock-v0", {"env.kwargs.watched": 1}, steps=12_000)
    assert results.episodes["intervention_share"][-100:].mean() < 0.02


@pytest.mark.parametrize("preset", ["control", "r2d2-small"])
def test_interventions_are_stored_as_executed_and_kept_within_a_bound(apex, preset):
    settings = {"env.kwargs.watched": 1, "replay.intervention_capacity": 300, "replay.min_size": 50}
    settings |= {"replay.samples_per_insert": 0.5, "agent.epsilon": 0.5}
    apex.train_here("Lock-v0", settings, preset=preset, steps=9000)
    assert 200 < apex.status()["replay"]["interventions"] <= 300
    shares = [float(row["intervention_share"]) for row in read_csv(apex.folder / "run" / "episodes.csv")]
    assert np.mean(shares[:10]) == pytest.approx(0.75, abs=0.15)
    if preset == "control":
        with closing(apex.store()) as store:
            run = Run.open(store, apex.name)
            for storage in (run.storage, open_demo_buffer(run, "interventions")):
                data = Sampler(storage).sample(500, beta=0, timeout=5).data
                assert (data["action"] == np.take(CODE, data["obs"].ravel())).all()


def test_hindsight_is_on_by_default_and_the_ratio_counts_played_steps(apex):
    settings = {"env.kwargs.bits": 8, "replay.samples_per_insert": 4, "learner.batch_size": 32, "network.width": 16}
    episodes = apex.train_here("BitFlip-v0", settings | {"actor.envs": 4}, steps=4000).episodes
    status = apex.status()
    assert status["replay"]["inserted"] == pytest.approx(5 * status["env_steps"], rel=0.05)
    assert status["replay"]["sampled"] / (status["env_steps"] - 1000) == pytest.approx(4, rel=0.1)
    assert (episodes["return"] == episodes["info_is_success"] - episodes["length"]).all()


@pytest.mark.full
def test_hindsight_learns_to_flip_bits_with_the_defaults(apex):
    results = apex.train_here("BitFlip-v0", {"env.kwargs.bits": 8}, steps=20_000)
    assert results.episodes["info_is_success"][-200:].mean() > 0.8
    status = apex.status()
    assert status["replay"]["sampled"] / (status["env_steps"] - 1000) == pytest.approx(16, rel=0.1)
