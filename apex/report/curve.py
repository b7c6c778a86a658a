"""Returns against environment steps, summarised in constant memory however long the run."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from apex.core.arrays import Array

_MAX_BINS = 128
_LARGEST_DRAWN = 1e300


def drawable(values: ArrayLike) -> Array:
    """An axis needs room beyond its values, for margins and ticks."""
    clipped: Array = np.clip(values, -_LARGEST_DRAWN, _LARGEST_DRAWN)
    return clipped


@dataclass
class Bin:
    """It holds no sums or squares, which large scores would overflow."""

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
        """One episode or many. Those whose score is no finite number are left out."""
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
        """In order, and wide enough for about 4 episodes each, so that each has a spread."""
        bins, episodes = self._bins, sum(part.count for part in self._bins.values())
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
