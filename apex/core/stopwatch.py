"""How fast counts grow, and where a loop's time goes."""

import time
from collections import deque
from collections.abc import Mapping

_WINDOW_SECONDS = 3.0


class Rates:
    """Growth per second over the last few seconds, or since the call before if that is longer ago."""

    def __init__(self, totals: Mapping[str, float]) -> None:
        self._history = deque([(time.monotonic(), totals)])

    def of(self, totals: Mapping[str, float]) -> dict[str, float]:
        now = time.monotonic()
        self._history.append((now, totals))
        while self._history[1][0] < now - _WINDOW_SECONDS:
            self._history.popleft()
        then, earlier = self._history[0]
        return {name: round(max(0, total - earlier[name]) / max(now - then, 1e-9), 3) for name, total in totals.items()}


class Stopwatch:
    """A loop says which stage it enters, and starts in the first. Another thread may ask for the shares."""

    def __init__(self, *stages: str) -> None:
        self._seconds = dict.fromkeys(stages, 0.0)
        self._rates = Rates(dict(self._seconds))
        self._current = stages[0], time.monotonic()

    def enter(self, stage: str) -> None:
        (left, since), self._current = self._current, (stage, now := time.monotonic())
        self._seconds[left] += now - since

    def shares(self) -> dict[str, float]:
        seconds, (stage, since) = dict(self._seconds), self._current
        seconds[stage] += time.monotonic() - since
        return self._rates.of(seconds)
