"""What passes between environments, a policy and an adder in one step of an actor."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from apex.replay.fields import Array


@dataclass(frozen=True)
class Spaces:
    """What an environment gives and takes."""

    shape: tuple[int, ...]
    dtype: str
    actions: int
    """Actions are numbered from 0, whatever the environment's own first number is."""
    stacked: bool = False
    """Within an episode, each observation is the one before, less its first slice, plus a new last one."""
    frames_per_step: int = 1

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"shape": list(self.shape)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Spaces":
        return replace(cls(**stored), shape=tuple(stored["shape"]))

    def differences(self, stored: dict[str, Any]) -> str:
        """How these differ from what `to_dict` once returned, in words. Empty if they do not."""
        ours = self.to_dict().items()
        return ", ".join(f"{name} {value}, not {stored.get(name)}" for name, value in ours if value != stored.get(name))


@dataclass(frozen=True)
class Decision:
    """A policy's answer for a batch of observations."""

    actions: Array
    extras: dict[str, Array]
    """What the agent's own adder needs. The loops pass it on unread."""


@dataclass(frozen=True)
class Episode:
    """A finished game, as it is scored: raw rewards, and all its lives."""

    env: int
    score: float
    length: int
    extras: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    """Where the chain of observations that the agent learns from breaks off."""

    observation: Array
    """The last one, which the reset has replaced in `Outcome.observations`."""
    terminal: bool
    """False if the episode was only cut short, so that its last observation still has a value."""


@dataclass(frozen=True)
class Outcome:
    """One step of a batch of environments. The arrays are the caller's: no later step changes them."""

    observations: Array
    """What to act on next. After an ending or a failure, it begins a new episode."""
    rewards: Array
    endings: dict[int, Ending]
    episodes: list[Episode]
    failures: dict[int, str] = field(default_factory=dict)
    """The environments whose step did not count, each with the cause."""
    reset_failures: dict[int, str] = field(default_factory=dict)
    """Those whose step did count, but whose reset after it failed."""

    @property
    def steps(self) -> int:
        return len(self.rewards) - len(self.failures)
