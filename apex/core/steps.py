"""What passes between environments, a policy and an adder in one step of an actor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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


@dataclass(frozen=True)
class Episode:
    """A finished game, as it is scored: raw rewards, and all its lives."""

    env: int
    """Its environment's first row."""
    score: float
    length: int
    extras: dict[str, float] = field(default_factory=dict)
    is_whole: bool = True
    """Otherwise it is a stretch of an episode that may never end."""


@dataclass(frozen=True)
class Ending:
    """Where the chain of observations that the agent learns from breaks off."""

    observation: Array
    """The last one, which the reset has replaced in `TimeStep.observations`."""
    terminal: bool
    """False if the episode was only cut short, so that its last observation still has a value."""


class Relabelling(NamedTuple):
    """Other goals for the oldest steps of an episode that have had none yet. Each array begins [steps, goals]."""

    goals: Array
    rewards: Array
    """Of the next n steps under that goal, with 0 beyond the window's end."""
    lengths: Array
    """The steps in that window."""
    terminal: Array


@dataclass(frozen=True)
class TimeStep:
    """One step of a batch of environments, by rows. The arrays are the caller's: no later step changes them."""

    observations: Array
    """What to act on next. After an ending or a failure, it begins a new episode."""
    rewards: Array
    endings: dict[int, Ending]
    episodes: list[Episode]
    failures: dict[int, str] = field(default_factory=dict)
    """The environments whose step did not count, each with the cause."""
    reset_failures: dict[int, str] = field(default_factory=dict)
    """Those whose step did count, but whose reset after it failed."""
    interventions: dict[int, Array] = field(default_factory=dict)
    """The actions that were executed in place of the policy's."""
    relabellings: dict[int, Relabelling] = field(default_factory=dict)
    idle: set[int] = field(default_factory=set)
    """The rows of agents that were not in their world, and so took no step."""
    slots: Sequence[int] | None = None
    """If only some of an actor's slots have stepped, the one of each row. Otherwise a row's number is its slot."""
    cut_slots: Sequence[int] = ()
    """Those whose episodes were given up after these steps."""
    greedy_episodes: list[Episode] = field(default_factory=list)
    """Those that clients have played for a score alone."""
    greedy_steps: int = 0

    @property
    def steps(self) -> int:
        return len(self.rewards) - len(self.failures) - len(self.idle)

    @property
    def row_slots(self) -> Sequence[int]:
        return range(len(self.rewards)) if self.slots is None else self.slots


class Step(NamedTuple):
    """With the same rows in all three."""

    observations: Array
    decision: PolicyOutput
    outcome: TimeStep


def check_reward(reward: float) -> float:
    if not abs(reward) <= MAX_REWARD:
        raise ValueError(f"the reward is {reward}")
    return reward
