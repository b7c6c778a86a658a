import gymnasium
import numpy as np
import pytest

from apex.config.sections import EnvSettings
from apex.core.scores import student_t_975, summarise
from apex.core.steps import Episode
from apex.envs.gym import GymEnvs
from apex.evaluator.play import EndlessEpisodeError, play
from tests.support.agents import make_agent


class ShortOrLong(gymnasium.Env):
    """Its episodes have 1 step if its seed is even, and otherwise 50."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.length = 50 if seed % 2 else 1
        self.t = 0
        return np.zeros(3), {}

    def step(self, action):
        self.t += 1
        return np.zeros(3), 1.0, self.t == self.length, False, {}


def test_short_episodes_are_not_favoured():
    envs, policy = (
        GymEnvs(EnvSettings(), lambda _: ShortOrLong(), seeds=[0, 1]),
        make_agent().make_greedy_policy(epsilon=0, seed=0),
    )
    assert [episode.score for episode in play(envs, policy, 5, on_step=lambda _: True)] == [1, 50, 1, 50, 1]


def test_fewer_environments_play_the_same_episodes_in_turn():
    envs = GymEnvs(EnvSettings(), lambda _: ShortOrLong(), seeds=[0, 1])
    played = play(envs, make_agent().make_greedy_policy(epsilon=0, seed=0), 4, on_step=lambda _: True, seeds=[0, 1, 3])
    assert [episode.score for episode in played] == [1, 50, 50, 1]


def test_an_episode_that_does_not_end_is_given_up_with_the_remedy():
    envs = GymEnvs(EnvSettings(), lambda _: ShortOrLong(), seeds=[1])
    with pytest.raises(EndlessEpisodeError, match=r"in 40 steps: set env\.max_episode_steps"):
        play(envs, make_agent().make_greedy_policy(epsilon=0, seed=0), 1, on_step=lambda _: True, longest=40)


@pytest.mark.parametrize(("freedom", "tabulated"), [(1, 12.706), (2, 4.303), (9, 2.262), (100, 1.984), (10**5, 1.960)])
def test_students_t_agrees_with_the_tables(freedom, tabulated):
    assert student_t_975(freedom) == pytest.approx(tabulated, abs=1e-3)


def test_the_interval_is_students_and_one_episode_has_none():
    # 1, 2, 3 have mean 2 and standard deviation 1, so the margin is 4.303 / sqrt(3).
    summary = summarise([Episode(0, score, 1) for score in (1, 2, 3)])
    assert (summary["ci_low"], summary["mean"], summary["ci_high"]) == pytest.approx((-0.484, 2, 4.484), abs=1e-3)
    assert summarise([Episode(0, 1, 1)])["ci_low"] is None
