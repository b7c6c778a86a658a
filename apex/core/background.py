"""Work that runs beside a loop, on threads, or within it when a run must be repeatable."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class BackgroundTasks:
    """Repeats functions. The loop that owns them calls `poll` at every step, and `close` at its end."""

    def __init__(self) -> None:
        self._inline: list[Callable[[], None]] = []
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._failures: list[Exception] = []

    def add(self, task: Callable[[], None], *, every: float, inline: bool = False) -> None:
        """Run `task` on a thread with `every` seconds between calls, or with `inline`, at each `poll`."""
        if inline:
            self._inline.append(task)
        else:
            self._threads.append(threading.Thread(target=self._repeat, args=(task, every), daemon=True))
            self._threads[-1].start()

    def poll(self) -> None:
        """Raises what a thread has raised."""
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


class InlineExecutor(Executor):
    """Runs each function as it is submitted."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*args, **kwargs))
        return future
