"""A call's dealings with the process that made it: interrupts, the callback, and the modules to import."""

import importlib.util
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from apex.api.results import Progress
from apex.errors import StoppedError, UnreachableError
from apex.run.status import Status
from apex.runtime.signals import Stop

_SECONDS_BETWEEN_CALLS = 1.0


class Callback:
    """It stops the run if the user's function returns a true value or raises. The failure is kept for afterwards."""

    def __init__(self, function: Callable[[Progress], object] | None, folder: Path, stop: Stop) -> None:
        self.has_stopped = False
        self.failure: BaseException | None = None
        self._function = function
        self._folder = folder
        self._stop = stop
        self._due_at = 0.0

    def __call__(self, status: Status) -> None:
        if self._function is None or self._stop.is_set() or time.monotonic() < self._due_at:
            return
        progress = Progress(
            self._folder,
            **{name: status[name] for name in ("env_steps", "learner_steps", "episodes")},
            mean_return=math.nan if status["mean_return"] is None else status["mean_return"],
            findings=tuple(status["findings"].values()),
        )
        try:
            self.has_stopped = bool(self._function(progress))
        except BaseException as failure:
            self.failure = failure
        if self.has_stopped or self.failure is not None:
            self._stop.set()
        self._due_at = time.monotonic() + _SECONDS_BETWEEN_CALLS


@contextmanager
def stop_on_interrupt() -> Iterator[Stop]:
    """A second interrupt goes to the caller's own handler, and so does what it always did."""
    stop, setters = Stop(), list[threading.Thread]()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def handle(number: int, frame: FrameType | None) -> None:
        if setters:
            (previous if callable(previous) else signal.default_int_handler)(number, frame)
        else:
            setters.append(threading.Thread(target=stop.set))  # The interrupted code may be holding the event's lock.
            setters[0].start()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield stop
    except (StoppedError, UnreachableError):
        if not setters:
            raise
    finally:
        signal.signal(signal.SIGINT, previous)
    if setters:
        raise KeyboardInterrupt


def as_texts(given: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> tuple[str, ...]:
    """Of an argument that takes one or several."""
    return tuple(map(str, [given] if isinstance(given, str | os.PathLike) else given))


def for_other_processes(module: str) -> str:
    """They lack what a script or notebook has added to `sys.path`, so they are told where the module is found."""
    if module.endswith(".py") or not (top := module.partition(".")[0]).isidentifier():
        return module
    spec = getattr(sys.modules.get(top), "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    if not (spec and spec.has_location and spec.origin):
        return module
    return f"{Path(spec.origin).parents[Path(spec.origin).name == '__init__.py']}{os.sep}{module}"
