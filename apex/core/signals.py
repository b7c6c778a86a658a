"""Turns Ctrl-C, SIGTERM and the end of a supervisor into a request to stop, which loops notice between steps."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

LIFELINE = "APEX_LIFELINE"
"""Tells a supervised process the descriptor of a socket. It ends when the supervisor dies, or wants a stop."""

STARTED = "APEX_STARTED"
"""Tells a restarted learner when its time limit began to count, by `time.monotonic`."""
REGISTERED = "APEX_REGISTERED"
"""Tells a child of `apex.train` the descriptor of what its caller has registered."""
START_ANEW = os.EX_TEMPFAIL
"""The exit code by which a supervised process says that its simulator has hung beyond interruption."""
_SECONDS_FOR_ACTORS = 8.0


class Stop(threading.Event):
    exit_code = 0
    """128 plus the number of the signal that asked for the stop."""

    def __init__(self) -> None:
        super().__init__()
        self.rescues: list[Callable[[], object]] = []
        self.resume_options: list[str] = []
        """What the command needs besides its own options to go on, if it has to be started anew."""

    @contextmanager
    def rescuing(self, *steps: Callable[[], object]) -> Iterator[None]:
        """If a simulator hangs for good or holds up the stop in this block, another thread takes these last steps."""
        outer, self.rescues = self.rescues, [*steps, *self.rescues]
        try:
            yield
        finally:
            self.rescues = outer

    @property
    def is_supervised(self) -> bool:
        return lifeline() is not None


@cache
def lifeline() -> int | None:
    if descriptor := os.environ.pop(LIFELINE, None):
        os.set_inheritable(int(descriptor), False)
    return int(descriptor) if descriptor else None


def report_failure(cause: str) -> None:
    """A supervisor is told apart from the output, in which a simulator may print anything."""
    with suppress(OSError):
        if (descriptor := lifeline()) is None:
            print(f"error: {cause}", file=sys.stderr, flush=True)
        else:
            os.write(descriptor, cause.encode(errors="replace")[:10_000])


def stop_on_signals(*, deadline: float | None = None, goes_last: bool = False) -> Stop:
    """A second Ctrl-C exits at once. So does a process that is still there `deadline` seconds after the first.

    A scheduler signals all processes at once. One that `goes_last` then leaves its supervisor time to stop the others.
    """
    stop, (signals, wakeup) = Stop(), os.pipe()

    def request_stop(number: int, delay: float = 0) -> None:
        stop.exit_code = stop.exit_code or 128 + number
        stop.wait(delay)
        stop.set()
        if deadline is not None:
            time.sleep(deadline)
            os._exit(stop.exit_code)

    def watch_signals() -> None:
        """Python writes each signal here, even while a simulator has its handler, or holds the main thread."""
        delay = _SECONDS_FOR_ACTORS if goes_last and stop.is_supervised else 0
        while number := os.read(signals, 1)[0]:
            if number in numbers and not stop.exit_code:
                stop.exit_code = 128 + number
                threading.Thread(target=request_stop, args=(number, delay), daemon=True).start()
            elif number == signal.SIGINT:  # SIGTERM may well come twice.
                os._exit(128 + number)

    def watch_lifeline(descriptor: int) -> None:
        with suppress(OSError):
            os.read(descriptor, 1)
        request_stop(signal.SIGTERM)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    if (descriptor := lifeline()) is not None:
        threading.Thread(target=watch_lifeline, args=(descriptor,), daemon=True).start()
    threading.Thread(target=watch_signals, daemon=True).start()
    return stop
