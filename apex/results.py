"""What the Python calls hand back."""

import math
from dataclasses import dataclass
from pathlib import Path

from apex.core.arrays import Array
from apex.report.tables import read_table
from apex.run.folder import RunFolder
from apex.run.status import Status


@dataclass(frozen=True)
class Results:
    """What `apex.train` returns."""

    score: float | None
    """Of the policy that the run delivers, from episodes without exploration. None if it was never evaluated."""
    score_interval: tuple[float, float] | None
    """The ends of its 95% interval."""
    score_env_steps: int | None
    """The run's steps when that policy was set aside."""
    folder: Path
    reason: str
    """Why the run ended."""
    env_steps: int
    learner_steps: int
    mean_return: float | None
    """Of the last 100 training episodes."""

    @classmethod
    def from_status(cls, folder: Path, status: Status) -> "Results":
        best = status["best"]
        return cls(
            score=best and best["mean"],
            score_interval=best and (best["ci_low"], best["ci_high"]),
            score_env_steps=best and best["env_steps"],
            folder=folder,
            **{name: status[name] for name in ("reason", "env_steps", "learner_steps", "mean_return")},
        )

    @property
    def episodes(self) -> dict[str, Array]:
        """The numeric columns of episodes.csv."""
        return read_table(self.folder / "episodes.csv")

    @property
    def metrics(self) -> dict[str, Array]:
        """The numeric columns of metrics.csv."""
        return read_table(self.folder / "metrics.csv")

    @property
    def evaluations(self) -> dict[str, Array]:
        """The numeric columns of evaluations.csv."""
        path = self.folder / "evaluations.csv"
        return read_table(path) if path.exists() else {}

    def _repr_png_(self) -> bytes | None:
        """Let a notebook show the learning curve."""
        plot = RunFolder(self.folder).plot
        return plot.read_bytes() if plot.is_file() else None


@dataclass(frozen=True)
class Progress:
    """What a callback is told."""

    score: float
    """That of the newest evaluation. Until there is one it is NaN, which is neither above nor below any number."""
    score_interval: tuple[float, float]
    score_env_steps: int
    """The run's steps when the policy with that score was set aside."""
    folder: Path
    env_steps: int
    learner_steps: int
    episodes: int
    mean_return: float
    """Of the last 100 training episodes, or NaN until one has ended."""
    findings: tuple[str, ...]
    """What `apex status` would warn of."""

    @classmethod
    def from_status(cls, folder: Path, status: Status) -> "Progress":
        score = status["score"]
        return cls(
            score=score["mean"] if score else math.nan,
            score_interval=(score["ci_low"], score["ci_high"]) if score else (math.nan, math.nan),
            score_env_steps=score["env_steps"] if score else 0,
            folder=folder,
            **{name: status[name] for name in ("env_steps", "learner_steps", "episodes")},
            mean_return=math.nan if status["mean_return"] is None else status["mean_return"],
            findings=tuple(status["findings"].values()),
        )


@dataclass(frozen=True)
class Evaluation:
    """What `apex.evaluate` returns."""

    mean: float
    ci_low: float | None
    ci_high: float | None
    """The ends of Student's 95% interval, or None after a single episode."""
    returns: list[float]
    lengths: list[int]
    extras: dict[str, float]
    """The means of the episodes' other columns, such as info_is_success."""
