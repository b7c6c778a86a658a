from collections import Counter
from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import (
    ClipReward,
    DelayObservation,
    FrameStackObservation,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    TransformObservation,
)

from apex.config.sections import AtariSettings, EnvSettings
from apex.config.sources import Overrides
from apex.core.spaces import EnvironmentSpec
from apex.envs.make import make_envs
from apex.errors import UsageError
from apex.launch.planning import plan


class Steady(gymnasium.Env):
    """It shows 20 and pays 3, for two steps."""

    observation_space, action_space = Box(-3e38, 3e38, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([20]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([20]), 3.0, self.steps == 2, False, {}


class Centred(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean += 0.01 * (observation - self.mean)
        return observation - self.mean


class ScaledPay(gymnasium.Wrapper):
    largest = 1e-8

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.largest = max(self.largest, abs(reward))
        return observation, reward / self.largest, *rest


class Noisy(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return np.float32(observation + np.random.normal() + np.random.default_rng().normal())


class Curriculum(gymnasium.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward / self.steps


class Novelty(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.visits = Counter()

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.visits[side := observation[0] > 0] += 1
        return observation, reward + 1 / self.visits[side], *rest


class Difference(gymnasium.ObservationWrapper):
    """It forgets to reset its last observation."""

    last = 0

    def observation(self, observation):
        change, self.last = observation - self.last, observation
        return change


def frozen(env):
    env = NormalizeObservation(env)
    env.update_running_mean = False
    return env


@pytest.fixture
def open_envs(monkeypatch):
    def open_envs(wrap, workers=0, **options):
        spec = EnvSpec("Steady-v0", lambda: wrap(Steady()), max_episode_steps=9)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return closing(make_envs(EnvSettings(id=spec.id, workers=workers), AtariSettings(), seeds=[0], **options))

    return open_envs


@pytest.mark.parametrize("workers", [0, 1])
def test_gymnasiums_normalisers_are_left_out_so_that_all_is_raw(open_envs, workers):
    with open_envs(lambda env: RecordEpisodeStatistics(NormalizeReward(NormalizeObservation(env))), workers) as envs:
        assert EnvironmentSpec.from_dict(envs.spaces.to_dict()).dropped_wrappers == (
            "NormalizeObservation",
            "NormalizeReward",
        )
        _, outcome = (envs.step(np.zeros(1, int)) for _ in range(2))
    assert (outcome.observations[0, 0], outcome.episodes[0].score) == (20, 6)


def test_apex_normalises_in_their_place(open_envs):
    with open_envs(lambda env: NormalizeReward(NormalizeObservation(env))):
        settings = plan(Overrides.load(assignments=["env.id=Steady-v0", "run.preset=minatar"])).settings
    assert settings.network.normalize_observations and settings.agent.normalize_rewards


def test_a_run_that_was_trained_with_a_normaliser_keeps_it(open_envs):
    with open_envs(NormalizeObservation) as envs:
        stored = replace(envs.spaces, dropped_wrappers=())
    with open_envs(NormalizeObservation, stored=stored) as envs:
        assert abs(envs.observations[0, 0]) < 1


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (Centred, "Centred carries statistics"),
        (ScaledPay, "ScaledPay carries statistics"),
        (type("Mine", (NormalizeObservation,), {}), "Mine carries statistics"),
        (type("Mine", (NormalizeReward,), {}), "Mine carries statistics"),
        (lambda env: TransformObservation(NormalizeObservation(env), np.tanh, None), "TransformObservation around it"),
        (lambda env: ClipReward(NormalizeReward(env), -1, 1), "ClipReward around it"),
    ],
)
def test_other_running_statistics_are_refused(open_envs, wrap, cause):
    with pytest.raises(UsageError, match=cause):
        open_envs(wrap)


@pytest.mark.parametrize(
    "wrap",
    [
        *(Noisy, Curriculum, Novelty, Difference, frozen),
        lambda env: FrameStackObservation(env, 3),
        lambda env: DelayObservation(env, 2),
    ],
)
def test_other_state_is_left_alone(open_envs, wrap):
    with open_envs(wrap) as envs:
        assert not envs.spaces.dropped_wrappers
        assert not envs.step(np.zeros(1, int)).episodes  # The real environment has taken no other step.
