"""What every command shares: log lines, signals, one-line errors, exit codes, and living with the user's code."""

import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import TextIO

from apex.core.files import absolute
from apex.core.signals import REGISTERED, START_ANEW, STARTED, Stop, lifeline, report_failure, stop_on_signals
from apex.errors import ApexError, StoppedError, UnreachableError, UsageError
from apex.report.text import printable

log = logging.getLogger(__name__)

_SECONDS_TO_RETURN = 4.0


class _Handler(logging.Handler):
    """Looks `sys.stderr` up each time, because the live view replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # The reader is gone, which must not keep this process from saving.
            print(printable(self.format(record)), file=sys.stderr, flush=True)


@cache
def own_output() -> TextIO:
    """Standard output, for apex alone. What anything else prints there from now on, even from C, goes to stderr."""
    sys.stdout.flush()
    ours = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
    return ours


@contextmanager
def errors_as_exit_codes(role: str, *, user_code: bool = False, stop: Stop | None = None) -> Iterator[None]:
    """A command that may run `user_code` prints its results to `own_output`."""
    handler = _Handler()
    handler.setFormatter(logging.Formatter(f"{role}: %(message)s"))
    logger = logging.getLogger("apex")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    with ExitStack() as stack:
        code, cause = 1, ""
        stack.callback(lambda: report_failure(cause) if cause else None)  # Last, after what closing prints.
        if user_code:
            _host_user_code(stack, role, stop or Stop())
            stack.callback(lambda: _limit_exit(code, cause))
        try:
            yield
            code = 0
        except SystemExit as error:
            code = int(error.code or 0)
        except KeyboardInterrupt:
            code = 130
        except (ApexError, OSError) as error:
            if os.environ.get("APEX_TRACEBACK"):
                raise
            code, cause = 2 if isinstance(error, UsageError) else 1, printable(" ".join(str(error).split()))
    if code:
        sys.exit(code)


@contextmanager
def until_signalled(
    role: str, *, deadline: float | None = None, goes_last: bool = False, user_code: bool = False
) -> Iterator[Stop]:
    """For a command that winds down by itself when the event is set."""
    stop = stop_on_signals(deadline=deadline, goes_last=goes_last)
    with errors_as_exit_codes(role, user_code=user_code, stop=stop):
        if user_code:
            threading.Thread(target=_limit_stop, args=(stop,), daemon=True).start()
        try:
            yield stop
        except (StoppedError, UnreachableError):
            if not stop.is_set():  # Otherwise the signal is why it gave up waiting.
                raise
        sys.exit(stop.exit_code)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Torch makes so many lasting objects that collecting garbage among them takes a fifth of its import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _host_user_code(stack: ExitStack, role: str, stop: Stop) -> None:
    from apex.envs.isolation import hosting
    from apex.envs.watchdog import watchdog

    own_output()
    del sys.argv[1:]  # A simulator that parses the command line must not find ours.
    watchdog.role, watchdog.start_anew = role, partial(_start_anew, stop, time.monotonic())
    stack.enter_context(hosting())
    if REGISTERED in os.environ:
        from apex.launch.code import unpack

        unpack(int(os.environ[REGISTERED]))


def _start_anew(stop: Stop, started: float, cause: str) -> None:
    """The main thread hangs in the simulator for good. Save, and run the command again with its simulators in workers.

    A supervisor does the second for its children.
    """
    import psutil

    from apex.envs.isolation import boundary
    from apex.envs.watchdog import NEEDS_WORKERS, needs_workers, watchdog

    def leave() -> None:
        failure = f"the environment cannot be interrupted: {cause}"
        if not (needs_workers() or stop.exit_code):
            log.warning("%s. Starting anew, with the environments in a worker process", failure)
        _rescue(stop)
        watchdog.kill()
        if stop.exit_code:
            os._exit(stop.exit_code)
        if lifeline() is not None or needs_workers():
            report_failure(failure)
            os._exit(1 if lifeline() is None else START_ANEW)
        for child in psutil.Process().children(recursive=True):  # The simulator's processes would keep its ports.
            with suppress(psutil.Error, OSError):
                if os.getpgid(child.pid) == os.getpgrp():
                    child.terminate()
        os.chdir(absolute())
        os.dup2(own_output().fileno(), 1)
        variables = {NEEDS_WORKERS: "1"} | ({STARTED: str(started)} if stop.resume_options else {})
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:], *stop.resume_options], os.environ | variables)

    boundary.if_inside(leave)


def _rescue(stop: Stop) -> None:
    for rescue in stop.rescues:
        with suppress(ApexError):
            rescue()


def _limit_stop(stop: Stop) -> None:
    """A simulator that does not return must not hold up a stop."""
    from apex.envs.isolation import boundary

    def leave() -> None:
        if time.monotonic() - boundary.crossed_at > _SECONDS_TO_RETURN:
            log.warning("the environment's code does not return: stopping without it")
            _rescue(stop)
            os._exit(stop.exit_code)

    stop.wait()
    time.sleep(_SECONDS_TO_RETURN)
    while True:
        boundary.if_inside(leave)
        time.sleep(0.1)


def _limit_exit(code: int, cause: str) -> None:
    """The work is done. A `close()` that hangs in C, a thread or an exit handler must not keep the process alive."""
    from apex.envs.isolation import SECONDS_TO_CLOSE, boundary

    def watch(done_at: float) -> None:
        while time.monotonic() - max(done_at, boundary.crossed_at) < SECONDS_TO_CLOSE + 1:
            time.sleep(0.1)
        log.warning("the environment's code does not end: exiting without it")
        if cause:
            report_failure(cause)
        os._exit(code)

    threading.Thread(target=watch, args=(time.monotonic(),), daemon=True).start()
