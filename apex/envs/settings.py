"""The settings of environments."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval


@dataclass(frozen=True)
class EnvSettings:
    id: str = "CartPole-v1"
    """A Gymnasium id."""
    max_episode_steps: Annotated[int, Ge(1)] | None = None
    """Cut an episode after this many steps. Unset, the environment's own limit holds."""
    step_timeout: Annotated[float, Gt(0)] | None = None
    """Seconds after which a step counts as hung, and the actor restarts. Unset, a step may take any time."""


@dataclass(frozen=True)
class AtariSettings:
    protocol: Literal["saber", "classic"] = "saber"
    """saber: sticky actions, 18 actions, a game ends after 5 minutes without reward. classic: 30 no-ops,
    minimal actions, a game ends after 30 minutes."""
    sticky_actions: Annotated[float, Interval(ge=0, le=1)] | None = None
    """The chance that a frame repeats the last action. Unset, 0.25 under saber and 0 under classic."""
    actions: Literal["full", "minimal"] | None = None
    """All 18 actions, or those that the game uses. Unset, the protocol decides."""
    life_loss: bool = False
    """Learn as if losing a life ended the game. Scores are still those of whole games."""
    fire_reset: bool = False
    """Press FIRE at the start of a game."""
