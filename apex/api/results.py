"""What the Python calls hand back."""

from dataclasses import dataclass
from pathlib import Path

from apex.replay.fields import Array
from apex.report.tables import read_table
from apex.run.folder import RunFolder


@dataclass(frozen=True)
class Results:
    folder: Path
    reason: str
    """Why the run ended."""
    env_steps: int
    learner_steps: int
    mean_return: float | None
    """Of the last 100 episodes."""

    @property
    def episodes(self) -> dict[str, Array]:
        """The numeric columns of episodes.csv."""
        return read_table(self.folder / "episodes.csv")

    @property
    def metrics(self) -> dict[str, Array]:
        """The numeric columns of metrics.csv."""
        return read_table(self.folder / "metrics.csv")

    def _repr_png_(self) -> bytes | None:
        """A notebook shows the learning curve."""
        plot = RunFolder(self.folder).plot
        return plot.read_bytes() if plot.is_file() else None


@dataclass(frozen=True)
class Progress:
    """What a callback is told."""

    folder: Path
    env_steps: int
    learner_steps: int
    episodes: int
    mean_return: float
    """Of the last 100 episodes. Until one has ended it is NaN, which is neither above nor below any number."""
    findings: tuple[str, ...]
    """What `apex status` would warn of."""


@dataclass(frozen=True)
class Evaluation:
    mean: float
    ci_low: float | None
    ci_high: float | None
    """The ends of Student's 95% interval, or None after a single episode."""
    returns: list[float]
    lengths: list[int]
    extras: dict[str, float]
    """The means of the episodes' other columns, such as info_is_success."""
