"""Gets an actor out of an environment's step that does not return."""

import faulthandler
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from apex.envs.vector import SECONDS_TO_BUILD, Envs

_SECONDS_TO_STOP = 3.0
_STARVED_MARGIN = 5.0


@contextmanager
def watched_start(timeout: float | None, *, envs: int) -> Iterator[None]:
    """Exit, and show where, if building the environments and resetting each once hangs."""
    if timeout:
        faulthandler.dump_traceback_later(envs * (SECONDS_TO_BUILD + timeout), exit=True)
    try:
        yield
    finally:
        if timeout:
            faulthandler.cancel_dump_traceback_later()


class Watchdog:
    """The actor steps inside `with watchdog:`. Another thread calls `check`, and may abandon the step.

    The actor's own thread then never leaves the `with`, so the other one is free to use the actor's parts.
    """

    def __init__(self, envs: Sequence[Envs], stop: threading.Event, *, timeout: float | None) -> None:
        self._envs = envs
        self._stop = stop
        self._timeout = timeout
        self._leaving = threading.Lock()
        self._entered_at: float | None = None
        self._stopping_since: float | None = None

    def __enter__(self) -> None:
        self._entered_at = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        with self._leaving:
            self._entered_at = None

    def check(self, abandon: Callable[[str | None], None]) -> None:
        """`abandon` gets the cause, or None if the step holds up a stop. It must end or replace the process."""
        now = time.monotonic()
        if self._stop.is_set():
            self._stopping_since = self._stopping_since or now
        if self._timeout:
            # A hang that holds the interpreter's lock starves this thread too. This timer needs no lock.
            faulthandler.dump_traceback_later(self._timeout + _STARVED_MARGIN, exit=True)
        with self._leaving:
            if self._entered_at is None:
                return
            if self._stopping_since and now - self._stopping_since > _SECONDS_TO_STOP:
                abandon(None)
            elif (
                self._timeout and now - max(self._entered_at, *(envs.step_began for envs in self._envs)) > self._timeout
            ):
                self.close()
                abandon(f"an environment hung for more than {self._timeout:g} s")

    def close(self) -> None:
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()
