"""How a loop spends its time: work beside it, waits, and a stopwatch."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_LONG_WAIT_SECONDS = 2.0
_RECENT_SECONDS = 1.0
_RATE_WINDOW_SECONDS = 3.0


class Scheduler:
    """Gives a role its threads, its clock and its sleep. Whatever can change the course of a run asks for them here."""

    is_inline = False
    """Whether the role takes turns with the others on one thread, so that a seed fixes the result."""

    def executor(self, threads: int = 1, *, initializer: Callable[[], object] | None = None) -> Executor:
        return ThreadPoolExecutor(threads, initializer=initializer)

    def clock(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class _InlineScheduler(Scheduler):
    """For a serial run. Work is done as it is submitted, the clock stands still, and a wait passes the turn on."""

    is_inline = True

    def executor(self, threads: int = 1, *, initializer: Callable[[], object] | None = None) -> Executor:
        return InlineExecutor()

    def clock(self) -> float:
        return 0.0

    def sleep(self, seconds: float) -> None:
        pass


THREADED = Scheduler()
INLINE = _InlineScheduler()


class InlineExecutor(Executor):
    """Runs each function as it is submitted."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*args, **kwargs))
        return future


class BackgroundTasks:
    """Repeats functions. The loop that owns them calls `poll` at every step, and `close` at its end."""

    def __init__(self) -> None:
        self._inline: list[Callable[[], None]] = []
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._failures: list[Exception] = []

    def add(self, task: Callable[[], None], *, every: float, scheduler: Scheduler = THREADED) -> None:
        """Run `task` on a thread with `every` seconds between calls. An inline scheduler runs it at each `poll`."""
        if scheduler.is_inline:
            self._inline.append(task)
        else:
            self._threads.append(threading.Thread(target=self._repeat, args=(task, every), daemon=True))
            self._threads[-1].start()

    def poll(self) -> None:
        """Run the inline tasks, and raise what a thread has raised."""
        if self._failures:
            raise self._failures[0]
        for task in self._inline:
            task()

    def close(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, task: Callable[[], None], every: float) -> None:
        try:
            while not self._stopping.wait(every):
                task()
        except Exception as error:
            self._failures.append(error)


class Waiting:
    """Sleeps while a loop waits, and logs what it waits for. Short waits, as for the rate limiter, are not logged."""

    def __init__(self, scheduler: Scheduler = THREADED, *, says: bool = True) -> None:
        self._scheduler = scheduler
        self._says = says
        self._reason: str | None = None
        self._said: str | None = None
        self._since: float | None = None
        self._last = -math.inf

    @property
    def recent(self) -> str | None:
        """What was waited for in the last second. Any thread may ask."""
        return self._reason if time.monotonic() - self._last < _RECENT_SECONDS else None

    def on(self, reason: str) -> None:
        """Sleep for a moment, which grows with the wait, so that idle processes hardly load the server."""
        self._reason = reason
        self._last = time.monotonic()
        self._since = self._since or self._last
        waited = self._last - self._since
        if self._says and waited > _LONG_WAIT_SECONDS and self._said != reason:
            log.info("waiting for %s", reason)
            self._said = reason
        self._scheduler.sleep(min(0.1, max(0.005, waited / 4)))

    def over(self) -> bool:
        """End the wait, and return whether it was a long one."""
        was_long = self._said is not None
        self._since = self._said = None
        if was_long:
            log.info("going on")
        return was_long


class Rates:
    """Measures how fast totals grow: over the last few seconds, or since the call before if that is longer ago."""

    def __init__(self, totals: Mapping[str, float]) -> None:
        self._history = deque([(time.monotonic(), totals)])

    def of(self, totals: Mapping[str, float]) -> dict[str, float]:
        """Return each total's growth per second."""
        now = time.monotonic()
        self._history.append((now, totals))
        while self._history[1][0] < now - _RATE_WINDOW_SECONDS:
            self._history.popleft()
        then, earlier = self._history[0]
        return {name: round(max(0, total - earlier[name]) / max(now - then, 1e-9), 3) for name, total in totals.items()}


class Stopwatch:
    """Measures the share of its time that a loop spends in each stage. The loop starts in the first."""

    def __init__(self, *stages: str) -> None:
        self._seconds = dict.fromkeys(stages, 0.0)
        self._rates = Rates(dict(self._seconds))
        self._current = stages[0], time.monotonic()

    def enter(self, stage: str) -> None:
        left, since = self._current
        now = time.monotonic()
        self._current = stage, now
        self._seconds[left] += now - since

    def shares(self) -> dict[str, float]:
        """Return each stage's share of the last few seconds. Any thread may ask."""
        seconds = dict(self._seconds)
        stage, since = self._current
        seconds[stage] += time.monotonic() - since
        return self._rates.of(seconds)
