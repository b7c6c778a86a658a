import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from apex.config.sections import AtariSettings, EnvSettings
from apex.envs.gym import GymEnvs
from apex.envs.make import make_envs
from apex.envs.registry import find_spec
from apex.errors import ApexError, UsageError
from tests.support.episodes import endings_of


class Scripted(gymnasium.Env):
    """Shows 100 * episode + t in a reused buffer of the wrong dtype. Its time limit is 3 steps."""

    observation_space = Box(0, 1000, (2,), np.float32)
    action_space = Discrete(2, start=-1)

    def __init__(self, faults=()):
        self.faults, self.episode, self.buffer = faults, -1, np.zeros(2)

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.buffer[:] = 100 * self.episode
        return self.buffer, {}

    def step(self, action):
        self.buffer += 1
        if self.faults and (fault := self.faults.pop(0)):
            return fault()
        return self.buffer, action, False, self.buffer[0] % 100 == 3, {}


def test_the_final_observation_survives_the_reset_and_the_reused_buffer():
    envs = GymEnvs(EnvSettings(), lambda _: Scripted(), seeds=[0])
    outcomes = [envs.step(np.array([0])) for _ in range(4)]
    assert [outcome.observations[0, 0] for outcome in outcomes] == [1, 2, 100, 101]
    assert outcomes[0].observations.dtype == np.float32
    ending, (episode,) = endings_of(outcomes[2])[0], outcomes[2].episodes
    assert (ending.observation[0], ending.terminal, episode.score, episode.length) == (3, False, -3, 3)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero (test_gym.py, line"),
        (sys.exit, "SystemExit"),
        (lambda: (np.zeros(2), 0, False, {}), "step must return (observation, reward, terminated"),
        (lambda: (np.zeros(2), 0, False, False, {"action_mask": [1, 1]}), "but reset did not"),
        (lambda: (np.array([np.nan, 0]), 0, False, False, {}), "NaN"),
        (lambda: (np.zeros(1), 0, False, False, {}), "shape (1,)"),
        (lambda: (np.zeros(2), np.nan, True, False, {}), "reward is nan"),
    ],
)
def test_a_broken_step_cuts_its_own_episode_only_and_is_not_scored(fault, cause):
    faults = [None, None, fault]
    envs = GymEnvs(EnvSettings(), lambda _: Scripted(faults), seeds=[0, 1])
    _, broken, following = (envs.step(np.array([1, 1])) for _ in range(3))
    assert cause in broken.failures[0]
    assert (broken.steps, endings_of(broken), broken.episodes) == (1, {}, [])
    assert broken.observations[:, 0].tolist() == [0, 2]
    assert [(episode.env, episode.length) for episode in following.episodes] == [(1, 3)]


def test_a_reset_that_fails_is_reported_and_costs_no_step():
    class Once(Scripted):
        def reset(self, **options):
            assert self.episode < 0, "it cannot reset"
            return super().reset(**options)

    envs = GymEnvs(EnvSettings(), lambda _: Once(), seeds=[0])
    *_, last = (envs.step(np.array([1])) for _ in range(3))
    assert (last.steps, len(last.episodes), last.observations[0, 0]) == (1, 1, 0)
    assert "it cannot reset" in last.failures[0]


def test_an_environment_that_never_works_is_an_error_with_its_cause():
    envs = GymEnvs(EnvSettings(), lambda _: Scripted([lambda: 1 / 0]), seeds=[0])
    with pytest.raises(ApexError, match="5 times in a row: ZeroDivisionError"):
        for _ in range(5):
            envs.step(np.array([0]))


def test_an_id_is_never_taken_for_a_module_to_import(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match="--import"):
        find_spec("planted:CartPole-v1")


@pytest.mark.parametrize(("env", "shape"), [("MinAtar/Breakout-v0", (10, 10, 4)), ("LunarLander-v3", (8,))])
def test_the_extras_make_their_environments(env, shape):
    envs = make_envs(EnvSettings(env, max_episode_steps=2), AtariSettings(), seeds=[0])
    assert envs.spaces.shape == shape
    assert [len(envs.step(np.array([0])).episodes) for _ in range(2)] == [0, 1]
