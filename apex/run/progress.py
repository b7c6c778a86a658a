"""How far a run has come."""

from dataclasses import dataclass
from typing import NamedTuple

from apex.replay.storage import Stats
from apex.run.evaluation import Trial


class Baseline(NamedTuple):
    """The counters at the moment from which the throttle keeps the ratio."""

    inserted: int
    learner_steps: int


@dataclass(frozen=True)
class Counters:
    """The counts that a run carries over when it is restored into an empty server."""

    env_steps: int = 0
    learner_steps: int = 0
    sampled: int = 0
    episodes: int = 0


@dataclass(frozen=True)
class Progress:
    env_steps: int
    learner_steps: int
    sampled: int
    """The items that the learner has trained on."""
    episodes: int
    anchor: Baseline | None
    """None while the replay fills."""
    weights_version: int
    """0 until there are trained weights."""
    revision: str
    """Changes when a learner resumes the run with other settings. Empty until the first learner is ready."""
    finished: str
    """Why the run ended, or empty."""
    learner_is_alive: bool
    replay: Stats
    now: float
    """Unix time, by the server's clock."""
    trial: Trial | None = None
    """The evaluation that actors are asked to play."""
    stop_request: str = ""
    """Why someone has asked the learner to end the run."""

    def counts_behind(self, **known: int) -> dict[str, int]:
        """Those of the `known` counts that the server has not reached, because it lost data."""
        return {name: count for name, count in known.items() if count > getattr(self, name)}
