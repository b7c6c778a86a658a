"""Scripted episodes, for the tests of adders."""

from typing import NamedTuple

import numpy as np

from apex.core.spaces import EnvironmentSpec
from apex.core.steps import PolicyOutput, TimeStep
from apex.replay.reader import Reader


class Ending(NamedTuple):
    observation: np.ndarray
    terminal: bool


def time_step(observations, rewards, endings=None, *, actions=None, failed=()):
    """A step of environments in lockstep. `endings` has an `Ending` for some rows."""
    actions = np.zeros(len(rewards), int) if actions is None else actions
    step = TimeStep.of(np.arange(len(rewards)), actions, rewards, observations)
    for row, ending in (endings or {}).items():
        step.end(row, ending.observation, terminated=ending.terminal)
    for row in failed:
        step.drop(row)
    return step


def read_back(layout, batches):
    """The columns of what an adder has returned, after a trip through the stored format."""
    return read_blocks(layout, [block for items in batches for block in items.pack(layout)])


def read_blocks(layout, blocks):
    sealed = [same for block in blocks for same in [layout.seal(block.data)] * block.items]
    return Reader(layout).gather(sealed, np.concatenate([np.arange(block.items) for block in blocks]))


def endings_of(step):
    rows = np.flatnonzero(step.terminated | step.truncated).tolist()
    return {row: Ending(step.next_observation(row), bool(step.terminated[row])) for row in rows}


def value(observations, memory=None):
    """A made-up state value, from the newest frame's first number."""
    return observations.reshape(len(observations), -1)[:, -2] / 7


class Script:
    """Random episodes in several environments. A frame is (100 * episode + t, environment)."""

    def __init__(self, seed, *, envs, depth, in_lockstep=True):
        """Unless they are `in_lockstep`, each step has some of the environments, in any order, and ever more join."""
        self.in_lockstep, self.turns = in_lockstep, 0
        self.rng = np.random.default_rng(seed)
        self.spaces = EnvironmentSpec((depth, 2) if depth else (2,), "float32", 3, stacked=bool(depth))
        self.depth, self.episodes = depth, []
        self.current = [self._begin(env) for env in range(envs)]

    def _begin(self, env):
        self.episodes.append({"env": env, "id": len(self.episodes) + 1, "steps": [], "terminal": False})
        return self.episodes[-1]

    def observation(self, episode, t):
        def frame(t):
            return [100 * episode["id"] + t, episode["env"]] if t >= 0 else [0, 0]

        return np.array([frame(t - back) for back in reversed(range(self.depth))] if self.depth else frame(t), "f4")

    def observations(self, env_ids):
        return np.array([self.observation(self.current[env], len(self.current[env]["steps"])) for env in env_ids])

    def step(self):
        self.turns += 1
        env_ids = np.arange(len(self.current))
        if not self.in_lockstep:
            env_ids = self.rng.permutation(env_ids[: 1 + self.turns // 8])[: self.rng.integers(1, len(env_ids) + 1)]
        observations, count = self.observations(env_ids), len(env_ids)
        actions, rewards, values = self.rng.integers(3, size=count), self.rng.normal(size=count), self.rng.random(count)
        endings, failures = {}, {}
        for row, env in enumerate(env_ids):
            episode = self.current[env]
            event = self.rng.choice(["step", "terminate", "truncate", "fail"], p=[0.88, 0.04, 0.04, 0.04])
            if event == "fail":
                failures[row] = "broken"
            else:
                episode["steps"].append((actions[row], rewards[row], values[row]))
            if event in ("terminate", "truncate"):
                episode["terminal"] = event == "terminate"
                endings[row] = Ending(self.observation(episode, len(episode["steps"])), episode["terminal"])
            if event != "step":
                self.current[env] = self._begin(env)
        states = observations.reshape(count, -1)[:, -2:]  # A recurrent state that tells which step it is of.
        next_states = states + np.float32([1, 0])
        decision = PolicyOutput(actions, values, value(observations), states=states, next_states=next_states)
        step = time_step(self.observations(env_ids), rewards, endings, actions=actions, failed=failures)
        step.env_ids = env_ids
        return observations, decision, step
