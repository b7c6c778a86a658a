"""Turns Ctrl-C, SIGTERM and a supervisor's wish into a request to stop, which loops notice between steps."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from apex.errors import StoppedError, UnreachableError


class Stop(threading.Event):
    """Set when the process has been asked to stop."""

    def __init__(self) -> None:
        super().__init__()
        self.exit_code = 0
        """128 plus the number of the signal that asked for the stop."""
        self.rescues: list[Callable[[], object]] = []
        """The steps that `rescuing` has been given, innermost first."""
        self.resume_options: list[str] = []
        """What the command needs besides its own options to go on, if it has to be started anew."""

    @contextmanager
    def rescuing(self, *steps: Callable[[], object]) -> Iterator[None]:
        """If a simulator hangs for good or holds up the stop in this block, another thread takes these last steps."""
        outer = self.rescues
        self.rescues = [*steps, *outer]
        try:
            yield
        finally:
            self.rescues = outer


def stop_on_signals(
    *, deadline: float | None = None, delay: float = 0, wait_for_supervisor: Callable[[], object] | None = None
) -> Stop:
    """Handle the signals of a process that is apex's own. The stop is set `delay` seconds after the first.

    It is also set, at once, when `wait_for_supervisor` returns. A second Ctrl-C exits without saving. So does a
    process that is still there `deadline` seconds after the stop was set.
    """
    stop = Stop()
    signals, wakeup = os.pipe()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)

    def set_stop(after: float) -> None:
        stop.wait(after)
        stop.set()
        if deadline is not None:
            time.sleep(deadline)
            os._exit(stop.exit_code)

    def watch_signals() -> None:
        """Python writes each signal to the pipe, even while a simulator has its handler, or holds the main thread."""
        while number := os.read(signals, 1)[0]:
            if number in numbers and not stop.exit_code:
                stop.exit_code = 128 + number
                threading.Thread(target=set_stop, args=(delay,), daemon=True).start()
            elif number == signal.SIGINT:  # SIGTERM may well come twice.
                os._exit(128 + number)

    def watch_supervisor(wait: Callable[[], object]) -> None:
        wait()
        stop.exit_code = stop.exit_code or 128 + signal.SIGTERM
        set_stop(0)

    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    if wait_for_supervisor:
        threading.Thread(target=watch_supervisor, args=(wait_for_supervisor,), daemon=True).start()
    threading.Thread(target=watch_signals, daemon=True).start()
    return stop


@contextmanager
def stop_on_interrupt() -> Iterator[Stop]:
    """Handle Ctrl-C for the length of a call in the user's process, and raise `KeyboardInterrupt` once it has stopped.

    A second interrupt goes to the caller's own handler.
    """
    stop = Stop()
    was_interrupted = False
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal was_interrupted
        if was_interrupted:
            (previous if callable(previous) else signal.default_int_handler)(number, frame)
        else:
            was_interrupted = True
            threading.Thread(target=stop.set).start()  # The interrupted code may be holding the event's lock.

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield stop
    except (StoppedError, UnreachableError):
        if not was_interrupted:
            raise
    finally:
        signal.signal(signal.SIGINT, previous)
    if was_interrupted:
        raise KeyboardInterrupt
