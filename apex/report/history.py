"""The curves of a run's plot and page, summarised in constant memory however long the run."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from apex.core.arrays import Array
from apex.run.events import Stream

_MAX_BINS = 128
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

    @classmethod
    def of(cls, env_steps: Array, scores: Array) -> "Bin":
        low, high = float(scores.min()), float(scores.max())
        size = max(-low, high) or 1.0
        shares = scores / size
        mean = min(max(float(shares.mean()) * size, low), high)
        return cls(len(scores), float(env_steps.mean()), mean, float(shares.std()) * size, low, high)

    def absorb(self, other: "Bin") -> None:
        ours, theirs = (count / (self.count + other.count) for count in (self.count, other.count))
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        between = (other.mean / 2 - self.mean / 2) * (2 * math.sqrt(ours * theirs))
        parts = self.deviation * math.sqrt(ours), other.deviation * math.sqrt(theirs), between
        deviation = 16 * math.hypot(*(part / 16 for part in parts))  # Else it needs denormals, which a learner lacks.
        self.deviation = min(deviation, self.high / 2 - self.low / 2)
        self.mean = min(max(self.mean * ours + other.mean * theirs, self.low), self.high)
        self.steps += (other.steps - self.steps) * theirs
        self.count += other.count


class Curve:
    """Bins of equal width, which doubles whenever there would be too many."""

    def __init__(self) -> None:
        self._width = 1
        self._bins: dict[int, Bin] = {}

    def add(self, env_steps: ArrayLike, scores: ArrayLike) -> None:
        """Add one point or many. Those that are not finite are left out."""
        x, y = np.atleast_1d(np.asarray(env_steps, float), np.asarray(scores, float))
        usable = np.isfinite(y) & (x >= 0) & (x < 2**63)
        x, y = x[usable], y[usable]
        while x.max(initial=0) >= self._width * _MAX_BINS:
            self._width *= 2
            self._bins = _halved(self._bins)
        indices = (x / self._width).astype(int)
        for start, end in pairwise(np.flatnonzero(np.diff(indices, prepend=-1, append=-1))):
            self._bins.setdefault(int(indices[start]), Bin()).absorb(Bin.of(x[start:end], y[start:end]))

    def bins(self) -> list[Bin]:
        """Return the bins in order, merged to about 4 points each, so that each has a spread."""
        bins = self._bins
        episodes = sum(part.count for part in bins.values())
        while len(bins) > max(8, episodes / 4):
            bins = _halved(bins)
        return [bins[index] for index in sorted(bins)]

    def drawable_bins(self) -> list[Bin]:
        return [Bin(b.count, b.steps, *drawable([b.mean, b.deviation, b.low, b.high]).tolist()) for b in self.bins()]


def _halved(bins: dict[int, Bin]) -> dict[int, Bin]:
    merged: dict[int, Bin] = {}
    for index, part in bins.items():
        merged.setdefault(index // 2, Bin()).absorb(part)
    return merged


Row = Mapping[str, Any]

RATES = ("produced_per_second", "received_per_second", "consumed_per_second")
VALUES = ("value", "obtained_return")
SINGLE = ("loss", "sample_age", "policy_lag", "effective_share", "ratio")
"""Each has a chart to itself."""
_METRICS = ("time", "replay_size", *SINGLE, *VALUES, *RATES)
_EVALUATION = ("env_steps", "mean_return", "ci_low", "ci_high")


def shown_columns(stream: Stream, names: Iterable[str]) -> list[str]:
    """Those of a stream's columns that a history needs."""
    if stream == "episodes":
        return [
            name for name in names if name in ("env_steps", "return", "intervention_share") or name.startswith("info_")
        ]
    if stream == "metrics":
        return [name for name in names if name in _METRICS or name.startswith("action_")]
    return [name for name in names if name in (*_EVALUATION, "score")]


class EvaluationPoint(NamedTuple):
    env_steps: int
    mean: float
    low: float
    high: float
    score: float = math.nan


class History:
    def __init__(self) -> None:
        self.episodes: dict[str, Curve] = defaultdict(Curve)
        """The return and the chosen info values, against environment steps."""
        self.metrics: dict[str, Curve] = defaultdict(Curve)
        """Against seconds, since a learner may have no actors."""
        self.evaluations: list[EvaluationPoint] = []

    def add_rows(self, stream: Stream, rows: Sequence[Row]) -> None:
        names = shown_columns(stream, dict.fromkeys(name for row in rows for name in row))
        self.add_columns(stream, {name: np.array([row.get(name) for row in rows], float) for name in names})

    def add_columns(self, stream: Stream, columns: Mapping[str, Array]) -> None:
        """Add rows of a stream, given as its `shown_columns`, with NaN for an empty cell."""
        if stream == "evaluations":
            scores = columns.get("score", np.full(len(columns["env_steps"]), np.nan))
            self.evaluations += map(EvaluationPoint, *(columns[name].tolist() for name in _EVALUATION), scores.tolist())
            return
        curves, x = (self.episodes, "env_steps") if stream == "episodes" else (self.metrics, "time")
        for name, values in columns.items():
            if name != x:
                curves[name].add(np.maximum(0, columns[x]), values)

    def scores(self) -> Curve:
        """The candidates' scores, against environment steps."""
        curve, in_order = Curve(), sorted(self.evaluations)
        curve.add(np.array([each.env_steps for each in in_order]), np.array([each.score for each in in_order]))
        return curve

    def replace(self, stream: Stream, other: "History") -> None:
        setattr(self, stream, getattr(other, stream))
