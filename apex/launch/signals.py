"""Turns Ctrl-C and SIGTERM into a request to stop, which loops notice between steps."""

import _thread
import os
import signal
import threading
import time
from types import FrameType

LIFELINE = "APEX_LIFELINE"
"""Set for a supervised process, whose standard input then closes when its supervisor dies."""


class Stop(threading.Event):
    exit_code = 0
    """128 plus the number of the signal that asked for the stop."""
    is_supervised = False


def stop_on_signals(*, deadline: float | None = None) -> Stop:
    """A second Ctrl-C exits at once. So does a process that is still there `deadline` seconds after the first."""
    stop = Stop()

    def request_stop() -> None:
        stop.set()
        if deadline is not None:
            time.sleep(deadline)
            os._exit(stop.exit_code)

    def handle(number: int, frame: FrameType | None) -> None:
        if not stop.exit_code:
            stop.exit_code = 128 + number
            _thread.start_new_thread(request_stop, ())  # The interrupted code may be holding the event's lock.
        elif number == signal.SIGINT:  # SIGTERM often comes twice: from a scheduler, and from a supervisor.
            os._exit(128 + number)

    def watch_lifeline() -> None:
        while os.read(0, 1):
            pass
        if not stop.exit_code:
            stop.exit_code = 128 + signal.SIGTERM
            request_stop()

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, handle)
    if os.environ.pop(LIFELINE, None):
        stop.is_supervised = True
        threading.Thread(target=watch_lifeline, daemon=True).start()
    return stop
