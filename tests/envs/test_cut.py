from contextlib import closing

import numpy as np
import pytest

from apex.config.sections import AtariSettings, EnvSettings
from apex.envs.gym import GymEnvs
from apex.envs.make import make_envs
from apex.envs.multi_agent import MultiAgentEnv
from tests.envs.test_multi_agent import Relay
from tests.support.episodes import endings_of


@pytest.mark.parametrize(("env_id", "workers"), [("Acrobot-v1", 0), ("Acrobot-v1", 2), ("ALE/Pong-v5", 0)])
def test_a_cut_ends_one_episode_exactly_as_a_time_limit_would(env_id, workers):
    def make(**settings):
        return closing(make_envs(EnvSettings(env_id, **settings), AtariSettings(), seeds=[0, 1, 2]))

    actions = np.ones(3, int)
    with make(workers=workers) as envs, make(max_episode_steps=2) as limited:
        envs.step(actions)
        limited.step(actions)
        envs.cut(2)
        outcome, expected = envs.step(actions), limited.step(actions)
        following = envs.step(actions)
    assert outcome.episodes == [expected.episodes[2]]
    assert (outcome.steps, list(endings_of(outcome)), endings_of(outcome)[2].terminal) == (3, [2], False)
    np.testing.assert_array_equal(endings_of(outcome)[2].observation, endings_of(expected)[2].observation)
    np.testing.assert_array_equal(outcome.observations[2], expected.observations[2])
    assert following.episodes == []


def test_a_cut_ends_the_episode_of_every_agent_in_a_world():
    envs = GymEnvs(EnvSettings(), lambda _: MultiAgentEnv(Relay()), seeds=[0, 1])
    envs.cut(3)
    outcome = envs.step(np.zeros(6, int))
    endings = {row: (ending.observation.tolist(), ending.terminal) for row, ending in endings_of(outcome).items()}
    assert endings == {3: ([0, 1], False), 4: ([1, 1], False)}
    assert [(episode.env, episode.score, episode.length) for episode in outcome.episodes] == [(3, 1, 1)]


def test_a_restart_takes_a_cut_back():
    envs = make_envs(EnvSettings("Acrobot-v1"), AtariSettings(), seeds=[0])
    envs.cut(0)
    envs.restart()
    assert envs.step(np.ones(1, int)).episodes == []
