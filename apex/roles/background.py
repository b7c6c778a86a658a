"""Work that runs beside a loop, on threads, or in turn with it when a run must be repeatable."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Chores:
    """Repeats functions. The loop that owns them calls `tend` at every step, and `close` at its end."""

    def __init__(self) -> None:
        self._in_turn: list[Callable[[], None]] = []
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._failures: list[Exception] = []

    def add(self, chore: Callable[[], None], *, every: float, in_turn: bool = False) -> None:
        """Run `chore` on a thread with `every` seconds between calls, or with `in_turn`, at each `tend`."""
        if in_turn:
            self._in_turn.append(chore)
        else:
            self._threads.append(threading.Thread(target=self._repeat, args=(chore, every), daemon=True))
            self._threads[-1].start()

    def tend(self) -> None:
        """Raises what a thread has raised."""
        if self._failures:
            raise self._failures[0]
        for chore in self._in_turn:
            chore()

    def close(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, chore: Callable[[], None], every: float) -> None:
        try:
            while not self._stopping.wait(every):
                chore()
        except Exception as error:
            self._failures.append(error)


class InTurnExecutor(Executor):
    """Runs each function as it is submitted."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*args, **kwargs))
        return future
