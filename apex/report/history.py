"""The curves of a run's plot and page, summarised in constant memory however long the run."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from apex.core.arrays import Array
from apex.run.events import RETURN_WINDOW, TEXT_COLUMNS, Stream

_MAX_BINS = 256
_LARGEST_DRAWN = 1e300


def drawable(values: ArrayLike) -> Array:
    """Clip huge values, since an axis needs room beyond them for margins and ticks."""
    clipped: Array = np.clip(values, -_LARGEST_DRAWN, _LARGEST_DRAWN)
    return clipped


@dataclass
class Bin:
    """Summarises the values in one stretch of a curve. It holds no sums or squares, which could overflow."""

    count: int = 0
    steps: float = 0.0
    """The mean of its episodes' environment steps."""
    mean: float = 0.0
    deviation: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    seconds: float = 0.0
    """The mean of their training times."""

    @classmethod
    def of(cls, env_steps: Array, scores: Array, seconds: Array) -> "Bin":
        low, high = float(scores.min()), float(scores.max())
        size = max(-low, high) or 1.0
        shares = scores / size
        mean = min(max(float(shares.mean()) * size, low), high)
        return cls(
            len(scores), float(env_steps.mean()), mean, float(shares.std()) * size, low, high, float(seconds.mean())
        )

    def absorb(self, other: "Bin") -> None:
        ours, theirs = (count / (self.count + other.count) for count in (self.count, other.count))
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        between = (other.mean / 2 - self.mean / 2) * (2 * math.sqrt(ours * theirs))
        parts = self.deviation * math.sqrt(ours), other.deviation * math.sqrt(theirs), between
        deviation = 16 * math.hypot(*(part / 16 for part in parts))  # Else it needs denormals, which a learner lacks.
        self.deviation = min(deviation, self.high / 2 - self.low / 2)
        self.mean = min(max(self.mean * ours + other.mean * theirs, self.low), self.high)
        self.steps += (other.steps - self.steps) * theirs
        self.seconds += (other.seconds - self.seconds) * theirs
        self.count += other.count


class Curve:
    """Bins of equal width, which doubles whenever there would be too many: in steps, or `by_time` in seconds."""

    def __init__(self, *, by_time: bool = False) -> None:
        self._by_time = by_time
        self._width = 1
        self._bins: dict[int, Bin] = {}

    def add(self, env_steps: ArrayLike, scores: ArrayLike, seconds: ArrayLike = 0) -> None:
        """Add one point or many. Those that are not finite are left out."""
        steps, y, times = np.broadcast_arrays(
            *(np.atleast_1d(np.asarray(each, float)) for each in (env_steps, scores, seconds))
        )
        usable = np.isfinite(y) & (steps >= 0) & (steps < 2**63) & (abs(times) < 2**63)
        steps, y, times = steps[usable], y[usable], times[usable].clip(min=0)
        x = times if self._by_time else steps
        while x.max(initial=0) >= self._width * _MAX_BINS:
            self._width *= 2
            self._bins = _halved(self._bins)
        indices = (x / self._width).astype(int)
        for start, end in pairwise(np.flatnonzero(np.diff(indices, prepend=-1, append=-1))):
            part = Bin.of(steps[start:end], y[start:end], times[start:end])
            self._bins.setdefault(int(indices[start]), Bin()).absorb(part)

    def bins(self, least: int = 4, most: int | None = None) -> list[Bin]:
        """Return the bins in order, merged to about `least` points each, so that each has a spread."""
        bins = self._bins
        points = sum(part.count for part in bins.values())
        while len(bins) > min(max(8, points / least), most or _MAX_BINS):
            bins = _halved(bins)
        return [bins[index] for index in sorted(bins)]

    def drawable_bins(self, least: int = 4, most: int | None = None) -> list[Bin]:
        bins = self.bins(least, most)
        clipped = drawable([(b.mean, b.deviation, b.low, b.high) for b in bins]).tolist()
        return [replace(b, mean=v[0], deviation=v[1], low=v[2], high=v[3]) for b, v in zip(bins, clipped, strict=True)]


def _halved(bins: dict[int, Bin]) -> dict[int, Bin]:
    merged: dict[int, Bin] = {}
    for index, part in bins.items():
        merged.setdefault(index // 2, Bin()).absorb(part)
    return merged


Row = Mapping[str, Any]

_NO_CURVES = ("time", "env_steps", "learner_steps", "actor", "number")


def shown_columns(names: Iterable[str]) -> list[str]:
    """Those of a stream's columns that a history needs."""
    return [name for name in names if name not in (*TEXT_COLUMNS, "learner_steps", "actor")]


class EvaluationPoint(NamedTuple):
    """Its mean return with the ends of that one's interval, and then the same for its score."""

    env_steps: int
    mean: float
    low: float
    high: float
    score: float = math.nan
    score_low: float = math.nan
    score_high: float = math.nan
    time: float = math.nan
    steered: float = 0


class History:
    def __init__(self) -> None:
        self.rows = 0
        """It grows whenever the history changes."""
        self.episodes: dict[str, Curve] = defaultdict(Curve)
        self.last_returns: deque[float] = deque(maxlen=RETURN_WINDOW)
        self.metrics: dict[str, Curve] = defaultdict(partial(Curve, by_time=True))
        """By time, since a learner may have no actors."""
        self.evaluations: list[EvaluationPoint] = []
        self.greedy: dict[str, Curve] = defaultdict(Curve)
        """The means of the evaluations' values from `info`."""
        self._episodes_seen = self._last_episode = 0

    @property
    def missing_episodes(self) -> int:
        return self._last_episode - self._episodes_seen

    def add_rows(self, stream: Stream, rows: Sequence[Row]) -> None:
        names = shown_columns(dict.fromkeys(name for row in rows for name in row))
        self.add_columns(stream, {name: np.array([row.get(name) for row in rows], float) for name in names})

    def add_columns(self, stream: Stream, columns: Mapping[str, Array]) -> None:
        """Add rows of a stream, given as its `shown_columns`, with NaN for an empty cell."""
        self.rows += len(columns["number"])
        names = [name for name in columns if name not in _NO_CURVES]
        if stream == "evaluations":
            self._add_evaluations(columns)
            curves, names = self.greedy, [name for name in names if name.startswith(("info_", "intervention_"))]
        elif stream == "episodes":
            self._count_episodes(columns)
            curves = self.episodes
        else:  # These two only repeat what the other streams say.
            curves, names = self.metrics, [name for name in names if name not in ("score", "mean_return")]
        for name in names:
            curves[name].add(columns["env_steps"], columns[name], columns["time"])

    def forget(self, stream: Stream) -> None:
        if stream == "episodes":
            self.episodes.clear()
            self.last_returns.clear()
            self._episodes_seen = self._last_episode = 0
        elif stream == "metrics":
            self.metrics.clear()
        else:
            self.evaluations.clear()
            self.greedy.clear()

    def _count_episodes(self, columns: Mapping[str, Array]) -> None:
        returns = columns["return"][-RETURN_WINDOW:]
        self.last_returns.extend(returns[np.isfinite(returns)].tolist())
        self._episodes_seen += len(columns["number"])
        self._last_episode = int(np.nanmax(columns["number"], initial=self._last_episode))

    def _add_evaluations(self, columns: Mapping[str, Array]) -> None:
        """A score has an interval of its own only if it is not the return."""
        empty = np.full(len(columns["env_steps"]), np.nan)
        returns = [columns[name] for name in ("mean_return", "ci_low", "ci_high")]
        scores = columns.get("score", empty)
        ends = [
            np.where(scores == returns[0], columns[f"ci_{end}"], columns.get(f"score_{end}", empty))
            for end in ("low", "high")
        ]
        table = np.array(
            [columns["env_steps"], *returns, scores, *ends, columns["time"], columns.get("steered", empty)]
        )
        self.evaluations += [EvaluationPoint(*row) for row in table.T.tolist()]
