"""The settings of environments."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval

OBJECT_PREFIX = "python/"
"""Begins the id of a class or function that was passed to `apex.train`."""
REMOTE = "remote"


@dataclass(frozen=True)
class EnvSettings:
    id: str = "CartPole-v1"
    """A Gymnasium or PettingZoo id, or "remote" for simulators that connect as clients."""
    fingerprint: str | None = None
    """Set by apex.train: a digest of the class or function that it was given. A resume with another is refused."""
    spaces_from_actor: bool = False
    """Let the first actor describe the environment, so that the learner's host need not have it."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """For its constructor. A value of "$actor" becomes the actor's id, and "$env" the environment's index in it."""
    wrappers: list[dict[str, Any]] = field(default_factory=list)
    """From the innermost, each a registered name and its arguments, as in {name = "ActionRepeat", times = 4}."""
    frame_stack: Annotated[int, Interval(ge=1, le=64)] = 1
    """The frames in a stack. Images are stacked, or if there are none, the other Boxes."""
    action_masks: bool = True
    """Obey an action_mask in the observation or in info."""
    info_last: list[str] = field(default_factory=list)
    """Keys of info whose value at an episode's end becomes a column of episodes.csv."""
    info_sum: list[str] = field(default_factory=list)
    """Keys of info whose sum over an episode does."""
    workers: Annotated[int, Interval(ge=0, le=1024)] = 0
    """Processes in which an actor's environments step in parallel. With 0 they take turns in its own."""
    max_episode_steps: Annotated[int, Interval(ge=1, le=2**63 - 1)] | None = None
    """Cut an episode after this many steps. Unset, the environment's own limit holds."""
    seed_limit: Annotated[int, Interval(ge=0, le=2**63 - 1)] | None = None
    """The seeds that reset gets lie below this, and with 0 it gets none. Unset, they have 31 bits."""
    step_timeout: Annotated[float, Interval(gt=0, le=1e30)] | None = None
    """Seconds after which a step or a reset counts as hung. Unset, a step has 90 s, or 10 times the longest so far."""

    def __post_init__(self) -> None:
        if both := set(self.info_last) & set(self.info_sum):
            raise ValueError(f"{both.pop()!r} is in both env.info_last and env.info_sum, but it has one column")
        built = ("kwargs", "wrappers", "workers", "max_episode_steps", "seed_limit", "step_timeout")
        for name in built if self.id == REMOTE else ():
            if getattr(self, name) not in (None, {}, []) and (name, self.workers) != ("workers", 0):
                raise ValueError(f"env.{name} does not apply to clients: give it to `apex rollout`, or to your own")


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
