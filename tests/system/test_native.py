"""Whole runs on natively vectorised simulators, and the tools around them."""

import re
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import apex as library
from apex.errors import UsageError
from tests.support import native_envs
from tests.support.audit import audit_counting
from tests.support.processes import QUICK, QUICK_SETTINGS
from tests.support.toy_envs import Corridor, Counting

SETTINGS = {name: value for name, value in QUICK_SETTINGS.items() if name != "actor.envs"}
OPTIONS = [option for option in QUICK if "actor.envs" not in option]
NATIVE_ENVS = str(Path(native_envs.__file__))


def test_each_step_is_stored_once_and_the_ratio_holds_with_a_large_batch(apex):
    settings = SETTINGS | {"eval.every": 5000, "eval.episodes": 3, "replay.samples_per_insert": 0.1}
    results = apex.train_here(lambda: SyncVectorEnv([Counting] * 600), settings, steps=30_000)
    assert sum(audit_counting(apex.export()).values()) == results.env_steps
    # No updates are owed for the steps that are still in the adder at the end, fewer than 19 of each environment.
    assert results.env_steps - 19 * 600 < 32 * results.learner_steps / 0.1 <= results.env_steps
    episodes = results.episodes
    np.testing.assert_array_equal(episodes["return"], episodes["length"] * (episodes["length"] + 1) / 2)


def test_a_horizon_counts_only_true_steps_in_a_run_and_in_an_evaluation(apex):
    settings = SETTINGS | {"eval.horizon": 2, "eval.every": 200, "env.kwargs.num_envs": 12}
    results = apex.train_here("Clocks-v0", settings, steps=800)
    assert set(results.evaluations["mean_return"]) == {1 + 2}
    assert library.evaluate(results.folder, episodes=30).returns == [1 + 2] * 30
    with pytest.raises(UsageError, match="is built with 12 environments"):
        apex.train_here("Clocks-v0", {"actor.envs": 4}, steps=1000)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dqn", "r2d2"])
def test_a_policy_is_learnt_and_plays_a_single_environment(apex, kind):
    settings = {"agent.kind": kind, "agent.gamma": 0.9}
    if kind == "r2d2":
        settings |= {"r2d2.length": 6, "r2d2.period": 6, "r2d2.burn_in": 0}
    results = apex.train_here(SyncVectorEnv([Corridor] * 32), settings, steps=150_000, stop_at_return=0.9)
    assert library.evaluate(results.folder, env=Corridor, episodes=20).returns.count(1) >= 14


@pytest.mark.full
@pytest.mark.parametrize(
    "env",
    [
        ["--env=envpool/Pendulum-v1", "--set=actor.envs=64", "--set=env.max_episode_steps=20"],
        ["--env=Clocks-v0", "--set=env.kwargs={library = 'jax', mode = 'SameStep', num_envs = 20}"],
        ["--env=SizedClocks-v0", "--set=env.kwargs.library=torch", "--set=env.step_timeout=60"],
    ],
    ids=["envpool", "jax", "torch-in-a-worker"],
)
def test_the_commands_check_train_resume_evaluate_and_export(apex, env):
    code = f"--import={NATIVE_ENVS}"
    assert "natively vectorised" in apex.run("check", code, *env, "--seconds=0.2")
    options = [option for option in OPTIONS if "quantiles" not in option]
    apex.run("train", code, *env, *options, "--steps=3000", "--out=run")
    assert "the budget" in apex.run("train", code, "--steps=6000", "--out=run")
    apex.run("eval", "run", code, "--episodes=5", "--record=played.npz")
    assert np.count_nonzero((played := np.load(apex.folder / "played.npz"))["terminated"] | played["truncated"]) == 5
    apex.run("policy", "export", "run", "policy.onnx")


@pytest.mark.full
def test_an_envpool_object_reaches_actors_in_other_processes(apex):
    import envpool

    pool = envpool.make_gymnasium("CartPole-v1", num_envs=32)
    where = {"out": apex.folder / "run", "redis": apex.url, "run": apex.name}
    results = library.train(pool, settings=SETTINGS, steps=3000, actors=1, **where)
    assert len(library.evaluate(results.folder, env=pool, episodes=40).returns) == 40
    policy = library.load_policy(results.folder)
    assert isinstance(simulator := policy.make_env(pool), gymnasium.vector.VectorEnv)
    assert policy.act(simulator.reset()[0][0]) in (0, 1)


@pytest.mark.full
def test_the_guides_example_runs(apex):
    guide = (Path(__file__).parents[2] / "docs" / "your-environment.md").read_text()
    example = re.search(r"## Natively vectorised.*?```python\n(.*?)```", guide, re.S)[1]
    (apex.folder / "example.py").write_text(re.sub(r"steps=[\d_]+", "steps=3000", example))
    assert "the budget" in apex.run("example.py", program=[sys.executable], private=True)


def test_an_episode_whose_final_observation_is_lost_is_recorded_without_its_last_step(apex):
    settings = SETTINGS | {"eval.share": 0, "env.kwargs": {"mode": "SameStep", "final_key": "", "num_envs": 1}}
    results = apex.train_here("Clocks-v0", settings, steps=300)
    assert library.evaluate(results.folder, episodes=2, record=apex.folder / "played.npz").returns == [3, 3]
    played = np.load(apex.folder / "played.npz")
    assert played["terminated"].tolist() == [False, True, False]
    assert played["truncated"].tolist() == [False, False, True]
