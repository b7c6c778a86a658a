"""Workers that step at their own pace."""

from contextlib import closing

import numpy as np
import psutil
import pytest

import tests.support.slow_envs  # noqa: F401
from apex.config.sections import EnvSettings
from apex.envs.make import Builder
from apex.envs.parallel import ParallelEnvs, WorkerPool
from apex.errors import ApexError


def open_pool(name, count, *, kind=WorkerPool, room=None, **kwargs):
    settings = EnvSettings(f"Slow{name}-v0", kwargs={"index": "$env", **kwargs}, workers=count)
    return closing(kind(settings, Builder(settings).bundle(), seeds=list(range(count)), room=room))


def play(pool, until):
    """Check that each step follows from its environment's observation and action. Returns the steps of each id."""
    rng = np.random.default_rng(0)
    expected, steps = {}, {}
    while not until(steps):
        env_ids, observations = pool.ready()
        actions = rng.integers(5, size=len(env_ids))
        for env_id, observation, action in zip(env_ids.tolist(), observations, actions, strict=True):
            assert env_id not in expected
            expected[env_id] = observation + np.array([0, 1, action])
        pool.send(env_ids, actions)
        step = pool.recv(0.05)
        for row, env_id in enumerate(step.env_ids.tolist() if step else []):
            wanted = expected.pop(env_id)
            if step.valid[row]:
                np.testing.assert_array_equal(step.next_observation(row), wanted)
            steps.setdefault(env_id, []).append(step.failures.get(env_id))
    while pool.is_stepping:
        pool.recv()
    return steps


def test_no_worker_waits_for_one_that_is_resetting_or_being_replaced(tmp_path):
    def until(steps):
        if len(steps.get(2, ())) >= 100 and not (tmp_path / "open").exists():
            assert len(steps.get(0, ())) <= 9
            (tmp_path / "die").touch()
            (tmp_path / "open").touch()
        return len(steps.get(0, ())) > 20 and any(steps.get(1, ())) and not any(steps[1][-20:])

    before = set(psutil.Process().children(recursive=True))
    with open_pool("Gated", 3, folder=str(tmp_path)) as pool:
        steps = play(pool, until)
    assert [cause for causes in steps.values() for cause in causes if cause] == ["its process died with status -9"]
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_pool_grows_to_the_instances_that_a_licence_allows_and_soon_stops_asking(tmp_path, caplog):
    with open_pool("Licensed", 40, room=2**40, folder=str(tmp_path), seats=3) as pool:
        steps = play(pool, lambda steps: "going on with" in caplog.text and len(steps) == 3)
    assert sorted(steps) == [0, 1, 2]
    assert "going on with 3 of SlowLicensed-v0" in caplog.text and "no licence is free" in caplog.text
    assert len((tmp_path / "refused").read_text().splitlines()) <= 5


def test_a_number_that_was_asked_for_is_not_lowered(tmp_path):
    with pytest.raises(ApexError, match="no licence is free"):
        open_pool("Licensed", 3, folder=str(tmp_path), seats=2)


def test_only_as_many_workers_start_as_fit_into_memory(monkeypatch):
    monkeypatch.setattr("apex.envs.parallel.private_memory", lambda processes: 1000)
    with open_pool("Counter", 8, kind=ParallelEnvs, room=3500) as envs:
        assert envs.step(np.array([1, 2, 3])).observations.tolist() == [[0, 1, 1], [1, 1, 2], [2, 1, 3]]
