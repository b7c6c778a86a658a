"""Returns against environment steps, summarised in constant memory however long the run."""

import math
from dataclasses import dataclass

_MAX_BINS = 128


@dataclass
class Bin:
    count: int = 0
    steps: float = 0.0
    """The mean of its episodes' environment steps."""
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared differences from the mean."""
    low: float = math.inf
    high: float = -math.inf

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.count)

    def absorb(self, other: "Bin") -> None:
        share = other.count / (self.count + other.count)
        difference = other.mean - self.mean
        self.squares += other.squares + difference**2 * self.count * share
        self.mean += difference * share
        self.steps += (other.steps - self.steps) * share
        self.count += other.count
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)


class Curve:
    """Bins of equal width, which doubles whenever there would be too many."""

    def __init__(self) -> None:
        self._width = 1
        self._bins: dict[int, Bin] = {}

    def add(self, env_steps: int, score: float) -> None:
        while env_steps >= self._width * _MAX_BINS:
            self._width *= 2
            self._bins = _halved(self._bins)
        self._bins.setdefault(env_steps // self._width, Bin()).absorb(Bin(1, env_steps, score, 0.0, score, score))

    def bins(self) -> list[Bin]:
        """In order, and wide enough for about 4 episodes each, so that each has a spread."""
        bins, episodes = self._bins, sum(part.count for part in self._bins.values())
        while len(bins) > max(8, episodes / 4):
            bins = _halved(bins)
        return [bins[index] for index in sorted(bins)]


def _halved(bins: dict[int, Bin]) -> dict[int, Bin]:
    merged: dict[int, Bin] = {}
    for index, part in bins.items():
        merged.setdefault(index // 2, Bin()).absorb(part)
    return merged
