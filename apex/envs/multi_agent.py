"""PettingZoo's parallel environments. Each possible agent has a row of the batch, and all share one policy."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from apex.core.arrays import Array
from apex.core.spaces import MASK, EnvironmentSpec
from apex.core.steps import Ending, Episode, TimeStep
from apex.envs.convert import describe, executed_action, observe, reward_of
from apex.envs.isolation import Env
from apex.envs.players import check_no_late_mask, checked, own_action
from apex.envs.settings import EnvSettings
from apex.envs.tally import EpisodeStatistics
from apex.errors import UsageError

_ACTIVE_AGENT = "active_agent"
"""The key of `info` that PettingZoo's `turn_based_aec_to_parallel` adds."""


def _turn_based() -> UsageError:
    return UsageError(
        "the players of this game take turns, and apex does not support turn-based games: it trains agents that all "
        "act at each step. To train one player, write a Gymnasium environment whose step also makes the others' moves"
    )


def pettingzoo_specs() -> dict[str, EnvSpec]:
    """Those in its own registry, also under the names of their modules, such as simple_spread_v4."""
    if not importlib.util.find_spec("pettingzoo"):
        return {}
    registered = getattr(importlib.import_module("pettingzoo"), "parallel_registry", {})
    specs = {name: EnvSpec(name, spec.make) for name, spec in registered.items()}
    return {name.rpartition("/")[2].replace("-v", "_v"): spec for name, spec in specs.items()} | specs


def as_gymnasium(create: Callable[..., Any]) -> Callable[..., Env]:
    """An entry point that may give a PettingZoo environment, as one that `gymnasium.make` takes."""
    if isinstance(create, type) and issubclass(create, gymnasium.Env):
        return create

    def created(**options: Any) -> Any:
        env = create(**options)
        return MultiAgentEnv(env) if not isinstance(env, gymnasium.Env) and hasattr(env, "possible_agents") else env

    if hasattr(create, "metadata"):
        created.metadata = create.metadata  # type: ignore[attr-defined]
    return created


class MultiAgentEnv(gymnasium.Env[Any, Any]):
    """Its spaces are those of each agent. Its observation is all that PettingZoo returns, and it ends with the last."""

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


class WorldPlayer:
    """A `EnvAdapter`. An episode is the world's, and its return the mean over the agents that took part."""

    spaces: EnvironmentSpec

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._present: set[Any] = set()
        self._tallies: dict[Any, tuple[EpisodeStatistics, dict[str, Any]]] = {}
        self._length = 0

    def reset(self, env: Env, seed: int | None) -> Array:
        world: Any = env.unwrapped
        (observations, infos), _ = env.reset(seed=seed)
        if not (present := list(world.parallel.agents)):
            raise ValueError("there is no agent after a reset")
        if not hasattr(self, "spaces"):
            options: Any = {"frame_stack": self._settings.frame_stack, "masks": self._settings.action_masks}
            options["info"] = infos.get(present[0], {})
            found = describe(self._settings.id, world.observation_space, world.action_space, **options)
            self.spaces = replace(found, agents=len(world.agents))
        self._present, self._tallies, self._length = set(present), {}, 0
        self._refuse_turns(present, observations, infos)
        first = self._joining(world, present, observations, infos)
        # A policy also acts in the rows of absent agents, so they get an observation that is a legal one.
        return np.array([first.get(agent, first[present[0]]) for agent in world.agents])

    def step(self, env: Env, row: int, actions: list[Any], observations: Array, outcome: TimeStep) -> bool:
        world: Any = env.unwrapped
        rows = {agent: at for at, agent in enumerate(world.agents, row)}
        acting = {agent: own_action(self.spaces, actions[at]) for agent, at in rows.items() if agent in self._present}
        outcome.idle.update(at for agent, at in rows.items() if agent not in acting)
        (seen, rewards, terminations, truncations, infos), _, is_empty, is_cut, _ = env.step(dict(acting))
        is_over, living, steps = bool(is_empty or is_cut), list(world.parallel.agents), {}
        if any(_ACTIVE_AGENT in infos.get(agent, {}) for agent in acting):
            raise _turn_based()
        for agent in acting:  # All is checked before anything is noted.
            info, before = infos.get(agent, {}), observations[rows[agent]]
            check_no_late_mask(self.spaces, self._settings, info)
            is_terminal = bool(terminations.get(agent, agent not in living and not truncations.get(agent)))
            ends = is_terminal or is_over or bool(truncations.get(agent)) or agent not in living
            if agent not in seen and not is_terminal:
                raise ValueError(f"agent {agent!r} has not terminated, but has no observation")
            after = observe(self.spaces, seen[agent], info, before, is_last=ends) if agent in seen else before
            ending = Ending(after.copy(), terminal=is_terminal) if ends else None
            steps[agent] = after, reward_of(rewards.get(agent, 0)), ending, executed_action(self.spaces, info, before)
        newcomers = self._joining(world, [each for each in living if each not in acting and not is_over], seen, infos)

        outcome.observations[row : row + len(rows)] = observations[row : row + len(rows)]
        for agent, (after, reward, ending, executed) in steps.items():
            outcome.observations[at := rows[agent]], outcome.rewards[at] = after, reward
            tally = self._tallies[agent][0] if agent in self._tallies else EpisodeStatistics(self._settings)
            tally.add(reward, infos.get(agent, {}), is_intervention=executed is not None)
            self._tallies[agent] = tally, infos.get(agent, {})
            if executed is not None:
                outcome.interventions[at] = executed
            if ending:
                outcome.endings[at] = ending
                self._present.remove(agent)
                if agent in living and not is_over:  # It is back at once, and its last observation is also its first.
                    newcomers |= self._joining(world, [agent], seen, infos)
        for agent, observation in newcomers.items():
            outcome.observations[rows[agent]] = observation
        self._present |= newcomers.keys()
        self._length += 1
        if is_over:
            outcome.episodes.append(self._episode(row))
        return is_over

    def _refuse_turns(self, agents: list[Any], seen: Any, infos: Any) -> None:
        """A turn-based game in parallel form begins with a player who has no legal action."""
        if self.spaces.mask and not self.spaces.choices:
            sources = infos if self.spaces.mask == "info" else seen
            masks = (sources.get(agent, {}).get(MASK) for agent in agents)
            if {bool(np.any(mask)) for mask in masks if mask is not None} == {True, False}:
                raise _turn_based()

    def _joining(self, world: MultiAgentEnv, agents: list[Any], seen: Any, infos: Any) -> dict[Any, Array]:
        for agent in agents:
            if agent not in world.agents or agent not in seen:
                raise ValueError(f"agent {agent!r} is in agents, but is not in possible_agents, or has no observation")
        return {agent: observe(self.spaces, seen[agent], infos.get(agent, {}), None).copy() for agent in agents}

    def _episode(self, row: int) -> Episode:
        each = [tally.episode(row, info) for tally, info in self._tallies.values()]
        names = dict.fromkeys(name for episode in each for name in episode.extras)
        extras = {name: fmean(episode.extras[name] for episode in each if name in episode.extras) for name in names}
        return Episode(row, fmean(episode.score for episode in each), self._length, extras)
