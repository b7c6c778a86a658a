"""What a callback of `apex.train` is told, and how it steers the run."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from apex.core.signals import Stop
from apex.run.folder import RunFolder
from apex.run.status import Status
from apex.run.steering import Command, SteeringFile, refuse_unless_allowed

_SECONDS_BETWEEN_CALLBACKS = 1.0


@dataclass(frozen=True)
class Progress:
    """What a callback is told."""

    score: float
    """That of the newest evaluation. Until there is one it is NaN, which is neither above nor below any number."""
    score_interval: tuple[float, float]
    score_env_steps: int
    """The run's steps when the policy with that score was set aside."""
    folder: Path
    seed: int
    env_steps: int
    learner_steps: int
    episodes: int
    mean_return: float
    """Of the last 100 training episodes, or NaN until one has ended."""
    metrics: dict[str, float]
    """The learner's newest row of metrics.csv."""
    findings: tuple[str, ...]
    """What `apex status` would warn of."""
    _steering: SteeringFile = field(repr=False, compare=False)
    _allowed: Sequence[str] = field(repr=False, compare=False)

    @classmethod
    def from_status(cls, folder: Path, status: Status, steering: SteeringFile, allowed: Sequence[str]) -> "Progress":
        score = status["score"]
        if score and score["steered"] != len(steering.read()):  # It is from before the last command.
            score = None
        return cls(
            score=score["mean"] if score else math.nan,
            score_interval=(score["ci_low"], score["ci_high"]) if score else (math.nan, math.nan),
            score_env_steps=score["env_steps"] if score else 0,
            folder=folder,
            **{name: status[name] for name in ("seed", "env_steps", "learner_steps", "episodes", "metrics")},
            mean_return=math.nan if status["mean_return"] is None else status["mean_return"],
            findings=tuple(status["findings"].values()),
            _steering=steering,
            _allowed=allowed,
        )

    @property
    def steered(self) -> dict[str, Any]:
        """Each attribute's last value, and each method's last positional arguments, also from before a resume."""
        return {each.name: each.args[0] if each.kind == "set" else each.args for each in self._steering.read()}

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of every environment."""
        self._send(Command("set", name, [value]))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Call a method of every environment. It does not wait, and returns nothing."""
        self._send(Command("call", name, list(args), kwargs))

    def _send(self, command: Command) -> None:
        refuse_unless_allowed(command.name, self._allowed)
        self._steering.append(command)


@dataclass
class Callback:
    """Calls the user's function for one run. Returns why that should end, if the function has returned a true value.

    If it raises, `stop` is set, and the failure is kept for afterwards.
    """

    function: Callable[[Progress], object] | None
    folder: Path
    steer: Sequence[str]
    stop: Stop
    failure: BaseException | None = None

    def __post_init__(self) -> None:
        self._steering = SteeringFile(RunFolder(self.folder).steering)
        self._due_at = 0.0
        self._reason: str | None = None

    def __call__(self, status: Status) -> str | None:
        if self.function is None or self._reason or self.stop.is_set() or time.monotonic() < self._due_at:
            return self._reason
        try:
            if self.function(Progress.from_status(self.folder, status, self._steering, self.steer)):
                self._reason = "the callback stopped it"
        except BaseException as failure:
            self.failure = failure
            self.stop.set()
        self._due_at = time.monotonic() + _SECONDS_BETWEEN_CALLBACKS
        return self._reason
