"""An actor's environments, as they are lent to a candidate."""

import gymnasium
import numpy as np
import pytest

from apex.actor.trials import ActorPolicy
from apex.config.sections import EnvSettings
from apex.core.steps import PolicyOutput
from apex.envs.gym import GymEnvs
from apex.run.evaluation import Trial


class Constant:
    """Always takes the action that its weights name, and notes the actions that it is told were taken instead."""

    def __init__(self, action=0):
        self.action, self.overridden = action, 0

    def act(self, observations, env_ids):
        return PolicyOutput(np.full(len(observations), self.action), *np.zeros((2, len(observations))))

    def revalue(self, observations, decision):
        return decision.actions * 10

    def observe(self, step):
        self.overridden += np.count_nonzero(step.actions != self.action)

    def load(self, weights):
        self.action = weights["action"]

    def reset(self):
        pass

    def compile(self, compiler):
        pass


class ShortOrLong(gymnasium.Env):
    """Pays its action. Half of its episodes have 2 steps, and half 40. A long one raises midway under action 2."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.choice([2, 40]))
        return np.zeros(1), {}

    def step(self, action):
        self.left -= 1
        if action == 2 and self.left == 20:
            raise RuntimeError("it broke")
        return np.zeros(1), float(action), self.left == 0, False, {}


def play_trials(count, *, action, episodes):
    """Returns the trials' episodes, the others, the policy, and the steps that the candidate took."""
    envs = GymEnvs(EnvSettings(), lambda index: ShortOrLong(), seeds=list(range(8)))
    policy = ActorPolicy(Constant(), Constant(), envs=8, agents=1, episodes=6, can_reset=True)
    policy.compile(None)
    played, of_training, greedy_steps = [], [], 0
    for _ in range(count):
        policy.end_trial()
        policy.begin_trial({"action": action})
        policy.set_share(Trial("id", {}, None, None, False), episodes)
        while len(policy.played) < episodes:
            decision = policy.act(envs.observations, envs.env_ids)
            if decision.actions.any():
                np.testing.assert_array_equal(decision.action_values, 10 * decision.actions)
            greedy_steps += np.count_nonzero(decision.actions)
            of_training += policy.observe(envs.step(decision.actions))
        played += policy.played
    return played, of_training, policy, greedy_steps


def test_short_and_long_episodes_count_alike_and_each_is_wholly_one_policys():
    played, of_training, policy, greedy_steps = play_trials(100, action=1, episodes=4)
    assert len(played) == 400 and 0.43 < np.mean([episode.length == 40 for episode in played]) < 0.57
    assert all(episode.score == episode.length for episode in played)
    assert {episode.score for episode in of_training} == {0}
    assert greedy_steps == sum(episode.length for episode in played) == policy._exploring.overridden


def test_an_episode_that_breaks_off_is_played_again():
    played, _, policy, _ = play_trials(1, action=2, episodes=6)
    assert [episode.score for episode in played] == [4] * 6 and policy.broken > 0


def test_an_episode_that_a_candidate_has_mostly_played_is_not_one_of_training():
    envs = GymEnvs(EnvSettings(), lambda index: ShortOrLong(), seeds=[0])
    policy, of_training = ActorPolicy(Constant(), Constant(), envs=1, agents=1, episodes=6, can_reset=True), []
    policy.begin_trial({"action": 1})
    policy.set_share(Trial("id", {}, 30, None, False), 6)
    for _ in range(400):
        of_training += policy.observe(envs.step(policy.act(envs.observations, envs.env_ids).actions))
    assert {(episode.score, episode.is_whole) for episode in policy.played} == {(2, True), (30, False)}
    assert {episode.score for episode in of_training} == {0}


class OfLength(ShortOrLong):
    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        return np.zeros(1), {}


@pytest.mark.parametrize(("count", "are_numbered"), [(2, False), (4, False), (16, True)])
def test_an_environment_with_short_episodes_plays_no_more_of_a_trial_than_one_with_long_ones(count, are_numbered):
    envs = GymEnvs(EnvSettings(), lambda index: OfLength([2, 40][index % 2]), seeds=list(range(count)))
    options = {"envs": count, "agents": 1, "episodes": 8, "can_reset": True, "are_numbered": are_numbered}
    policy = ActorPolicy(Constant(), Constant(), **options)
    for step in range(400):
        if step == 3:
            policy.begin_trial({"action": 1})
            policy.set_share(Trial("id", {}, None, None, False), 8)
        policy.observe(envs.step(policy.act(envs.observations, envs.env_ids).actions))
    assert sorted(episode.score for episode in policy.played) == [2] * 4 + [40] * 4
