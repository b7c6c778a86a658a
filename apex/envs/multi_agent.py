"""PettingZoo's parallel environments. Each possible agent has a row of the batch, and all share one policy."""

import importlib
import importlib.util
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from apex.config.sections import EnvSettings
from apex.core.arrays import Array
from apex.core.spaces import MASK, EnvironmentSpec
from apex.core.steps import Episode, TimeStep
from apex.envs.convert import executed_action, observe, reward_of
from apex.envs.gym_spaces import describe
from apex.envs.isolation import Env
from apex.envs.vector import EpisodeStatistics, check_no_late_mask, checked, env_action
from apex.errors import UsageError

_ACTIVE_AGENT = "active_agent"
"""The key of `info` that PettingZoo's `turn_based_aec_to_parallel` adds."""


def _turn_based() -> UsageError:
    return UsageError(
        "the players of this game take turns, and apex does not support turn-based games: it trains agents that all "
        "act at each step. To train one player, write a Gymnasium environment whose step also makes the others' moves"
    )


def pettingzoo_specs() -> dict[str, EnvSpec]:
    """Find PettingZoo's registered environments, also under their modules' names, such as simple_spread_v4."""
    if not importlib.util.find_spec("pettingzoo"):
        return {}
    registered = getattr(importlib.import_module("pettingzoo"), "parallel_registry", {})
    specs = {name: EnvSpec(name, spec.make) for name, spec in registered.items()}
    return {name.rpartition("/")[2].replace("-v", "_v"): spec for name, spec in specs.items()} | specs


class MultiAgentEnv(gymnasium.Env[Any, Any]):
    """Carries a PettingZoo environment through Gymnasium's wrappers, such as the time limit.

    Its spaces are those of one agent. Its observation is all that PettingZoo returns. It ends with its last agent.
    """

    def __init__(self, parallel: Any) -> None:
        if hasattr(type(parallel), "agent_iter"):
            if not getattr(parallel, "metadata", {}).get("is_parallelizable"):
                raise _turn_based()
            raise UsageError("this PettingZoo environment steps its agents one by one: use its parallel_env")
        self.parallel = parallel
        self.agents = list(parallel.possible_agents)
        self.render_mode = getattr(parallel, "render_mode", None)
        if not self.agents:
            raise UsageError("a PettingZoo environment needs all its agents in possible_agents")
        for name in ("observation_space", "action_space"):
            first, *others = map(getattr(parallel, name), self.agents)
            for agent, space in zip(self.agents[1:], others, strict=True):
                if space != first:
                    raise UsageError(
                        f"agents share one policy, but the {name} of {self.agents[0]!r} is {first}, and that of "
                        f"{agent!r} is {space}: SuperSuit's pad_observations_v0 and pad_action_space_v0 make them equal"
                    )
            setattr(self, name, first)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return checked(self.parallel.reset(seed=seed), "reset", ("observations", "infos")), {}

    def step(self, action: Any) -> Any:
        names = ("observations", "rewards", "terminations", "truncations", "infos")
        return checked(self.parallel.step(action), "step", names), 0.0, not self.parallel.agents, False, {}

    def render(self) -> Any:
        return self.parallel.render()

    def close(self) -> None:
        self.parallel.close()


class _AgentStep(NamedTuple):
    observation: Array
    reward: float
    terminated: bool
    is_last: bool
    executed: Array | None
    info: dict[str, Any]


class MultiAgentAdapter:
    """Does for a `MultiAgentEnv` what `GymAdapter` does for one agent, with a row for each possible agent.

    An episode is the whole environment's, and its return is the mean over the agents that took part.
    """

    spaces: EnvironmentSpec

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._present: set[Any] = set()
        self._statistics: dict[Any, EpisodeStatistics] = {}
        self._last_infos: dict[Any, dict[str, Any]] = {}
        self._length = 0

    def reset(self, env: Env, seed: int | None) -> Array:
        world: Any = env.unwrapped
        (seen, infos), _ = env.reset(seed=seed)
        present = list(world.parallel.agents)
        if not present:
            raise ValueError("there is no agent after a reset")
        if not hasattr(self, "spaces"):
            spaces = describe(
                self._settings.id,
                world.observation_space,
                world.action_space,
                frame_stack=self._settings.frame_stack,
                masks=self._settings.action_masks,
                info=infos.get(present[0], {}),
            )
            self.spaces = replace(spaces, agents=len(world.agents))
        self._present = set(present)
        self._statistics = {}
        self._length = 0
        self._refuse_turns(present, seen, infos)
        first = self._first_observations(world, present, seen, infos)
        # A policy also acts in the rows of absent agents, so they get an observation that is a legal one.
        return np.array([first.get(agent, first[present[0]]) for agent in world.agents])

    def step(self, env: Env, row: int, actions: list[Any], observations: Array, step: TimeStep) -> bool:
        world: Any = env.unwrapped
        rows = {agent: row + index for index, agent in enumerate(world.agents)}
        acting = [agent for agent in world.agents if agent in self._present]
        given = {agent: env_action(self.spaces, actions[rows[agent]]) for agent in acting}
        returned, _, is_empty, is_cut, _ = env.step(given)
        seen, *_, infos = returned
        is_over = bool(is_empty or is_cut)
        living = list(world.parallel.agents)
        if any(_ACTIVE_AGENT in infos.get(agent, {}) for agent in acting):
            raise _turn_based()

        # All is checked before anything is noted. An agent that ends and is still listed is back at once.
        taken = {agent: self._read(agent, observations[rows[agent]], returned, living, is_over) for agent in acting}
        joining = [] if is_over else [agent for agent in living if agent not in taken or taken[agent].is_last]
        newcomers = self._first_observations(world, joining, seen, infos)

        for agent, at in rows.items():
            if agent in taken:
                self._note(agent, taken[agent], at, step)
            else:
                step.skip(at)
                step.observations[at] = observations[at]
            if agent in newcomers:
                step.observations[at] = newcomers[agent]
                self._present.add(agent)
        self._length += 1
        if is_over:
            step.episodes.append(self._episode(row))
        return is_over

    def _read(self, agent: Any, before: Array, returned: Any, living: list[Any], is_over: bool) -> _AgentStep:
        """Take one agent's share out of what PettingZoo's `step` has returned, and check it."""
        seen, rewards, terminations, truncations, infos = returned
        info = infos.get(agent, {})
        check_no_late_mask(self.spaces, self._settings, info)
        truncated = bool(truncations.get(agent))
        terminated = bool(terminations.get(agent, agent not in living and not truncated))
        is_last = terminated or truncated or is_over or agent not in living
        if agent not in seen and not terminated:
            raise ValueError(f"agent {agent!r} has not terminated, but has no observation")
        observation = observe(self.spaces, seen[agent], info, before, is_last=is_last) if agent in seen else before
        reward = reward_of(rewards.get(agent, 0))
        return _AgentStep(observation, reward, terminated, is_last, executed_action(self.spaces, info, before), info)

    def _note(self, agent: Any, taken: _AgentStep, row: int, step: TimeStep) -> None:
        if agent not in self._statistics:
            self._statistics[agent] = EpisodeStatistics(self._settings)
        self._statistics[agent].add(taken.reward, taken.info, is_intervention=taken.executed is not None)
        self._last_infos[agent] = taken.info
        step.observations[row] = taken.observation
        step.rewards[row] = taken.reward
        if taken.executed is not None:
            step.intervene(row, taken.executed)
        if taken.is_last:
            step.end(row, taken.observation, terminated=taken.terminated)
            self._present.remove(agent)

    def _refuse_turns(self, agents: list[Any], seen: Any, infos: Any) -> None:
        """Raise for a turn-based game in parallel form, which begins with a player who has no legal action."""
        if self.spaces.mask and not self.spaces.choices:
            sources = infos if self.spaces.mask == "info" else seen
            masks = (sources.get(agent, {}).get(MASK) for agent in agents)
            if {bool(np.any(mask)) for mask in masks if mask is not None} == {True, False}:
                raise _turn_based()

    def _first_observations(self, world: MultiAgentEnv, agents: list[Any], seen: Any, infos: Any) -> dict[Any, Array]:
        for agent in agents:
            if agent not in world.agents or agent not in seen:
                raise ValueError(f"agent {agent!r} is in agents, but is not in possible_agents, or has no observation")
        return {agent: observe(self.spaces, seen[agent], infos.get(agent, {}), None).copy() for agent in agents}

    def _episode(self, row: int) -> Episode:
        each = [statistics.episode(row, self._last_infos[agent]) for agent, statistics in self._statistics.items()]
        names = dict.fromkeys(name for episode in each for name in episode.extras)
        extras = {name: fmean(episode.extras[name] for episode in each if name in episode.extras) for name in names}
        return Episode(row, fmean(episode.score for episode in each), self._length, extras)
