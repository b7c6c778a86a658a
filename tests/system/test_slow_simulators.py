"""Whole runs on simulators that are slow or scarce, as on a machine with room for several actors."""

import numpy as np
import pytest

import apex as library
from apex.launch import train

pytestmark = pytest.mark.full

SLOW_ENVS = "tests.support.slow_envs"
SMALL = {"network.width": 16, "learner.batch_size": 32, "replay.min_size": 100, "eval.episodes": 3}


@pytest.fixture(autouse=True)
def three_actors(monkeypatch):
    monkeypatch.setattr(train, "_default_actors", lambda settings: 3)


def run(apex, name, settings=None, *, steps, callback=None, **kwargs):
    settings = SMALL | {"env.kwargs": kwargs} | (settings or {})
    options = {"out": apex.folder / "run", "steps": steps, "callback": callback, "imports": [SLOW_ENVS]}
    return library.train(f"Slow{name}-v0", settings=settings, **options)


def test_one_actor_steps_a_slow_simulator_in_workers_and_stores_each_step_once(apex):
    results = run(apex, "Counter", {"actor.max_envs": 4, "agent.n_step": 1}, steps=1500, wait=0.02)
    assert results.score == 10 and set(results.episodes["actor"]) == {0}
    items = np.load(apex.export(results.folder))
    assert len(items["action"]) == results.env_steps
    np.testing.assert_array_equal(
        items["next_obs"][:, 1:] - items["obs"][:, 1:], np.c_[[1] * results.env_steps, items["action"]]
    )


def test_a_run_goes_on_with_the_actors_that_a_licence_allows(apex, tmp_path, caplog):
    def has_given_up(progress):
        return "going on without actor" in caplog.text

    options = {"folder": str(tmp_path), "seats": 2, "callback": has_given_up}
    results = run(apex, "Licensed", {"actor.quick_envs": 2}, steps=10**9, **options)
    assert results.score == 10 and "no licence is free" in caplog.text


def test_one_robot_never_has_two_instances(apex, tmp_path):
    results = run(apex, "Licensed", {"actor.envs": 1}, steps=300, folder=str(tmp_path), seats=1, wait=0.002)
    assert results.score == 10 and not (tmp_path / "refused").exists()
