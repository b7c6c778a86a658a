"""What a real actor stores and plays, in a serial run."""

import numpy as np
import pytest

from tests.support.audit import audit_counting
from tests.support.processes import QUICK_SETTINGS

SETTINGS = QUICK_SETTINGS | {"eval.share": 0}


@pytest.mark.parametrize(
    "acting",
    [
        {},
        {"actor.overlap": True, "actor.envs": 5},
        {"actor.overlap": True, "actor.envs": 1, "actor.throttle_between_episodes": True},
    ],
)
def test_every_step_is_stored_once_though_the_run_stops_within_episodes(apex, acting):
    results = apex.train_here("Counting-v0", SETTINGS | acting | {"agent.n_step": 4, "agent.gamma": 0.5}, steps=600)
    assert sum(audit_counting(apex.export(), n=4, gamma=0.5).values()) == results.env_steps


def test_stored_rewards_are_clipped_and_then_scaled_and_reported_returns_are_neither(apex):
    shaping = {"agent.n_step": 1, "agent.reward_clip": 3, "agent.reward_scale": 0.5}
    episodes = apex.train_here("Counting-v0", SETTINGS | shaping, steps=300).episodes
    stored = np.load(apex.export())
    paid = stored["obs"][:, 1] + 1
    np.testing.assert_array_equal(stored["n_step_return"], 0.5 * np.minimum(paid, 3))
    np.testing.assert_array_equal(episodes["return"], episodes["length"] * (episodes["length"] + 1) / 2)


def test_it_keeps_up_with_the_published_weights_and_plays_better(apex):
    learning = {"agent.gamma": 0, "agent.n_step": 1, "optimizer.learning_rate": 0.01, "replay.samples_per_insert": 4}
    often = {"actor.pull_every": 32, "actor.flush": 32, "learner.report_every": 0.05}
    results = apex.train_here("Valve-v0", SETTINGS | learning | often, steps=2000)
    assert results.learner_steps > 200
    assert np.nanmax(results.metrics["policy_lag"]) < 60  # The learner publishes every 20 updates.
    returns = results.episodes["return"]
    assert returns[:20].mean() < 3 and returns[-20:].mean() > 6  # Random play earns 0, and the best 10.
