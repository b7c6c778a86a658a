"""A task of each optional package trains with the defaults that apex chooses for it."""

import gymnasium
import numpy as np
import pytest

import apex as library


@pytest.mark.parametrize(
    ("package", "env_id"),
    [("mujoco", "InvertedPendulum-v5"), ("Box2D", "LunarLander-v3"), ("minigrid", "MiniGrid-Empty-5x5-v0")],
)
def test_a_task_trains_and_its_policy_acts(apex, package, env_id):
    pytest.importorskip(package)
    settings = {"replay.min_size": 100, "replay.samples_per_insert": 2, "learner.batch_size": 16}
    results = apex.train_here(env_id, settings | {"actor.envs": 2, "eval.share": 0}, steps=400)
    assert results.learner_steps > 0 and np.isfinite(results.metrics["loss"][-1])
    with gymnasium.make(env_id) as env:
        assert env.action_space.contains(library.load_policy(results.folder).act(*env.reset(seed=0)))
