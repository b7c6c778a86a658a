from contextlib import closing

import numpy as np
import pytest

from apex.config.sections import AtariSettings, EnvSettings
from apex.core.steps import TimeStep
from apex.envs.make import make_envs
from apex.envs.vector import DoubleBufferedEnvs


def make(env_id, seeds):
    return make_envs(EnvSettings(env_id, max_episode_steps=3), AtariSettings(), seeds=seeds)


def test_nothing_is_received_unless_actions_were_sent():
    envs = make("CartPole-v1", [0])
    assert envs.recv() is None
    envs.send(envs.ready()[0], np.zeros(1, int))
    assert envs.recv().steps == 1
    assert envs.recv() is None


@pytest.mark.parametrize("env_id", ["CartPole-v1", "ALE/Pong-v5"])
def test_two_halves_in_turn_take_the_steps_that_all_would_take_together(env_id):
    actions = np.random.default_rng(0).integers(2, size=(4, 3))
    with (
        closing(make(env_id, [0, 1, 2])) as together,
        closing(DoubleBufferedEnvs(make(env_id, [0]), make(env_id, [1, 2]))) as halves,
    ):
        expected = [together.step(each) for each in actions]
        received = []
        for turn in range(8):
            env_ids, _ = halves.ready()
            halves.send(env_ids, actions[turn // 2, env_ids])
            received.append(halves.recv())
        assert halves.is_stepping
        received.append(halves.recv())
        assert not halves.is_stepping
    assert received[0] is None  # The second half got its actions while the first was stepping.
    for turn, whole in enumerate(expected):
        joined = TimeStep.concatenate(received[1 + 2 * turn : 3 + 2 * turn])
        assert joined.episodes == whole.episodes
        for name in ("env_ids", "actions", "observations", "truncated"):
            np.testing.assert_array_equal(getattr(joined, name), getattr(whole, name))
        np.testing.assert_array_equal(joined.next_observation(2), whole.next_observation(2))
    assert len(expected[2].episodes) == 3


def test_a_cut_reaches_the_half_whose_turn_it_is():
    halves = DoubleBufferedEnvs(make("CartPole-v1", [0]), make("CartPole-v1", [1, 2]))
    halves.send(halves.ready()[0], np.zeros(1, int))
    halves.recv()
    halves.cut(2)
    halves.send(halves.ready()[0], np.zeros(2, int))
    assert [[episode.env for episode in halves.recv().episodes] for _ in range(2)] == [[], [2]]
