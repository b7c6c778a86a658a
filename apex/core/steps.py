"""What passes between environments, a policy and an adder in one step of an actor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from apex.core.arrays import Array

MAX_REWARD = 1e30  # Sums of rewards must still fit float32.
INTERVENTION_SHARE = "intervention_share"
NO_ACTION = -1
"""The last action, at an episode's start."""


class PolicyOutput(NamedTuple):
    """A policy's answer for a batch of observations, with a row for each."""

    actions: Array
    action_values: Array
    """The return expected after the chosen action. Initial priorities come from these and `state_values`."""
    state_values: Array
    """The return expected under the best action. A policy without values gives zeros for both."""
    q_values: Array | None = None
    """[rows, actions], from a policy that values every action. No mask has been applied."""
    states: Array | None = None
    next_states: Array | None = None
    """A recurrent policy's state before and after the observation."""


class Memory(NamedTuple):
    """What a recurrent policy brings to an observation. Each array has a row per environment."""

    states: Array
    last_actions: Array
    last_rewards: Array
    """After clipping and scaling."""


@dataclass  # A frozen one takes much longer to make, and a large batch ends dozens in a step.
class Episode:
    """A finished game, as it is scored: raw rewards, and all its lives."""

    env: int
    """Its environment's id. Of a multi-agent environment, that of the first agent."""
    score: float
    length: int
    extras: dict[str, float] = field(default_factory=dict)
    is_whole: bool = True
    """Otherwise it is a stretch of an episode that may never end."""
    last_reward: float = 0.0
    """Of several agents, the lowest. Only a trial's episodes tell it."""


class Relabelling(NamedTuple):
    """Other goals for the oldest steps of an episode that have had none yet. Each array begins [steps, goals]."""

    goals: Array
    rewards: Array
    """Of the next n steps under that goal, with 0 beyond the window's end."""
    lengths: Array
    """The steps in that window."""
    terminal: Array


@dataclass(slots=True)
class TimeStep:
    """One step of a batch of environments. Each array has a row for each environment that has answered.

    In a multi-agent environment, each agent has an id and a row. The environments make a step with `of`, and fill it
    in. After that, nothing changes its arrays, so they may be kept.
    """

    env_ids: Array
    actions: Array
    """As they were executed."""
    rewards: Array
    observations: Array
    """What to act on next. Where an episode has ended, it is the first observation of the next one."""
    terminated: Array
    truncated: Array
    """Whether the episode was cut short, so that its final observation still has a value. Never with `terminated`."""
    valid: Array
    """False where no step was taken: the environment failed, its client left, or its agent is absent."""
    abandoned: Array
    """Whether the episode is over without a score. Its last step may still be valid."""
    intervened: Array
    """Whether the environment executed another action than the one that it was sent."""
    steps: int
    """The number of valid rows."""
    final_observations: Array | None = None
    """Where the step led, in the rows that terminated or were truncated. None if there are no such rows."""
    episodes: list[Episode] = field(default_factory=list)
    """The scores. Under `atari.life_loss`, and for one agent of several, a row can terminate before its episode."""
    failures: dict[int, str] = field(default_factory=dict)
    """By id, why an environment was built again. If its step is valid, it was the reset afterwards that failed."""
    relabellings: dict[int, Relabelling] = field(default_factory=dict)
    """By id."""

    @classmethod
    def of(cls, env_ids: Array, actions: Array, rewards: Array, observations: Array) -> "TimeStep":
        """Make a step in which every row is valid, and no episode ends."""
        no = np.zeros(len(env_ids), bool)
        return cls(env_ids, actions, rewards, observations, no, no.copy(), ~no, no.copy(), no.copy(), len(no))

    @property
    def ended(self) -> Array:
        """Whether each row's next observation does not follow from its last, so that a policy must forget."""
        ended: Array = self.terminated | self.truncated | ~self.valid
        return ended

    def next_observation(self, row: int) -> Array:
        """Where a row's step led, before any reset."""
        is_final = self.terminated[row] or self.truncated[row]
        source = self.final_observations if is_final and self.final_observations is not None else self.observations
        observation: Array = source[row]
        return observation

    def end(self, row: int, final_observation: Array, *, terminated: bool) -> None:
        """Mark a row as terminated, or else as truncated."""
        if self.final_observations is None:
            self.final_observations = np.zeros_like(self.observations)
        self.final_observations[row] = final_observation
        self.terminated[row] = terminated
        self.truncated[row] = not terminated

    def intervene(self, row: int, action: Array) -> None:
        """Note the action that was executed in place of the policy's."""
        if not self.intervened.any():
            self.actions = self.actions.copy()  # Until now they were the policy's own array.
        self.actions[row] = action
        self.intervened[row] = True

    def skip(self, rows: int | slice) -> None:
        """Mark rows in which no step was taken."""
        self.valid[rows] = False
        self.steps = int(np.count_nonzero(self.valid))

    def drop(self, rows: int | slice) -> None:
        """Mark rows whose episodes broke off without a step."""
        self.skip(rows)
        self.abandoned[rows] = True

    def shape_rewards(self, shape: Callable[[Array], Array]) -> None:
        """Replace the rewards by those that the agent learns from. The episodes' scores stay raw."""
        self.rewards = shape(self.rewards)
        for env_id, relabelling in self.relabellings.items():
            self.relabellings[env_id] = relabelling._replace(rewards=shape(relabelling.rewards))

    def shifted(self, offset: int) -> "TimeStep":
        """Return the step with `offset` added to every id."""
        if not offset:
            return self
        return replace(
            self,
            env_ids=self.env_ids + offset,
            episodes=[replace(episode, env=episode.env + offset) for episode in self.episodes],
            failures={env + offset: cause for env, cause in self.failures.items()},
            relabellings={env + offset: goals for env, goals in self.relabellings.items()},
        )

    @classmethod
    def concatenate(cls, parts: Sequence["TimeStep"]) -> "TimeStep":
        """Join the steps of different environments into one batch."""
        if len(parts) == 1:
            return parts[0]
        arrays: dict[str, Any] = {name: join_rows([getattr(part, name) for part in parts]) for name in _ARRAYS}
        step = cls(**arrays, steps=sum(part.steps for part in parts))
        first_row = 0
        for part in parts:
            if part.final_observations is not None:
                for row in np.flatnonzero(part.terminated | part.truncated).tolist():
                    step.end(first_row + row, part.final_observations[row], terminated=part.terminated[row])
            step.episodes += part.episodes
            step.failures |= part.failures
            step.relabellings |= part.relabellings
            first_row += len(part.env_ids)
        return step


_ARRAYS = "env_ids", "actions", "rewards", "observations", "terminated", "truncated", "valid", "abandoned", "intervened"


def join_rows(batches: Sequence[Array]) -> Array:
    """Concatenate batches of one dtype. NumPy by itself would repack a structured one."""
    return np.concatenate(batches, dtype=batches[0].dtype)


def check_reward(reward: float) -> float:
    if not abs(reward) <= MAX_REWARD:
        raise ValueError(f"the reward is {reward}")
    return reward
