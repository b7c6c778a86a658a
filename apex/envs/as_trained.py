"""A run's environment as a single Gymnasium one, and how it differs from what `gymnasium.make` gives."""

from typing import Any

import gymnasium
import numpy as np

from apex.core.spaces import EnvironmentSpec
from apex.envs.closing import Env
from apex.envs.multi_agent import MultiAgentEnv
from apex.envs.registry import Builder, family, find_spec
from apex.envs.settings import AtariSettings, EnvSettings
from apex.envs.statistics import OBSERVATION_NORMALIZER
from apex.envs.wrappers import is_built_in_wrapper
from apex.errors import UsageError

LIFE_LOST = "life_lost"
"""The key of `info` by which an Atari game under `atari.life_loss` tells a policy to begin afresh."""

_DISPENSABLE = ("StickyAction", "TimeLimit")
"""A policy plays no worse without these."""
_RESHAPING = (
    *("FilterObservation", "FlattenObservation", "GrayscaleObservation"),
    *("ReshapeObservation", "ResizeObservation", "TimeAwareObservation"),
)
"""Without these, an observation either means the same or does not fit."""


def hidden_differences(env: EnvSettings, spaces: EnvironmentSpec, *, sees_rewards: bool) -> str:
    """How a run's environment differs from the plain one, where no observation would show it. Empty if it does not.

    The text completes "this policy was trained".
    """
    if family(env.id) == "atari":
        return f"with apex's Atari settings ({spaces.actions} actions, and the maximum of the last two of 4 frames)"
    harmless = (*_DISPENSABLE, *_RESHAPING, *(() if sees_rewards else ("ClipReward",)))
    added = [entry["name"] for entry in env.wrappers if not (is_built_in_wrapper(entry) and entry["name"] in harmless)]
    dropped = [name for name in spaces.dropped_wrappers if sees_rewards or name == OBSERVATION_NORMALIZER]
    differences = []
    if added:
        differences.append(f"under {', '.join(added)}")
    if dropped:
        differences.append(f"without {', '.join(dropped)}")
    return " and ".join(differences)


def make_as_trained(env: EnvSettings, atari: AtariSettings, spaces: EnvironmentSpec) -> Any:
    """A Gymnasium environment, or a PettingZoo parallel one. Its frames are stacked only if it is an Atari game."""
    if family(env.id) == "atari":
        return _AtariGame(env, atari, spaces)
    asks_method = spaces.mask == "info"
    built: Env = Builder.of(env, render=False, actor=0, asks_method=asks_method, dropped=spaces.dropped_wrappers).env(0)
    return built.unwrapped.parallel if isinstance(built.unwrapped, MultiAgentEnv) else built


class _AtariGame(gymnasium.Env[Any, Any]):
    """One game on the emulator that actors use. An episode is a whole game, with all its lives."""

    def __init__(self, env: EnvSettings, atari: AtariSettings, spaces: EnvironmentSpec) -> None:
        if env.kwargs not in ({}, {"render_mode": None}, {"render_mode": "rgb_array"}):
            raise UsageError('the only argument that an Atari game takes is render_mode="rgb_array"')
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
        self.render_mode = env.kwargs.get("render_mode")
        self.observation_space = gymnasium.spaces.Box(0, 255, spaces.shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(spaces.actions)
        self._name = find_spec(env.id).kwargs["game"]
        self._settings = atari
        self._max_steps = env.max_episode_steps
        self._games: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        from apex.envs.atari import AtariEnvs

        super().reset(seed=seed)
        self.close()
        seeds = [int(self.np_random.integers(2**31))]
        self._games = AtariEnvs(
            self._name, self._settings, seeds=seeds, max_steps=self._max_steps, threads=1, render=bool(self.render_mode)
        )
        return self._games.observations[0], {}

    def step(self, action: Any) -> Any:
        if self._games is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        outcome = self._games.step(np.array([action]))
        reward = float(outcome.rewards[0])
        if not outcome.episodes:
            return outcome.observations[0], reward, False, False, {LIFE_LOST: True} if outcome.endings else {}
        ending = outcome.endings[0]
        return ending.observation, reward, ending.terminal, not ending.terminal, {}

    def render(self) -> Any:
        return self._games.render() if self.render_mode else None

    def close(self) -> None:
        if self._games is not None:
            self._games.close()
            self._games = None
