"""A call's dealings with the process that made it: interrupts, the callback, and the modules to import."""

import importlib.util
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
from apex.core.signals import Stop
from apex.errors import StoppedError, UnreachableError
from apex.run.status import Status

_SECONDS_BETWEEN_CALLS = 1.0


class Callback:
    """Calls the user's function, and returns why the run should end, if that function has returned a true value.

    If it raises, the run is stopped at once, and the failure is kept for afterwards.
    """

    def __init__(self, function: Callable[[Progress], object] | None, folder: Path, stop: Stop) -> None:
        self.failure: BaseException | None = None
        self._function = function
        self._folder = folder
        self._stop = stop
        self._due_at = 0.0
        self._reason: str | None = None

    def __call__(self, status: Status) -> str | None:
        if self._function is None or self._reason or self._stop.is_set() or time.monotonic() < self._due_at:
            return self._reason
        try:
            if self._function(Progress.from_status(self._folder, status)):
                self._reason = "the callback stopped it"
        except BaseException as failure:
            self.failure = failure
            self._stop.set()
        self._due_at = time.monotonic() + _SECONDS_BETWEEN_CALLS
        return self._reason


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
