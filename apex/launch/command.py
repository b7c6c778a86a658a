"""Sets up the process of a command, or of a supervised role.

It gets its log lines, signals, one-line errors and exit codes here, and ways out of user code that does not return.
"""

import atexit
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import TextIO

import psutil

from apex.core.files import absolute
from apex.core.process import Parent, print_traceback_if_asked
from apex.core.signals import Stop, stop_on_signals
from apex.errors import ApexError, StoppedError, UnreachableError, UsageError
from apex.report.text import printable

log = logging.getLogger(__name__)

EXIT_USAGE = 2
EXIT_HUNG = os.EX_TEMPFAIL
"""The exit code by which a supervised process says that its simulator has hung beyond interruption."""

_SECONDS_TO_RETURN = 4.0
_FIRST_START = "apex_first_start"
"""A command that replaces itself after a hang passes its start to its successor in this `-X` option of Python."""


@contextmanager
def errors_as_exit_codes(
    role: str, *, user_code: bool = False, stop: Stop | None = None, supervisor: Parent | None = None
) -> Iterator[None]:
    """Log under the name `role`, and turn an error into one line and an exit code.

    A command that may run `user_code` prints its results to `own_output`.
    """
    _log_as(role)
    with ExitStack() as stack:
        code, cause = 1, ""
        stack.callback(lambda: _report(cause, supervisor))  # Last, after what closing prints.
        if user_code:
            stack.enter_context(_ready_for_user_code(role, stop or Stop(), supervisor))
            stack.callback(lambda: _in_background(_limit_exit, code, cause, supervisor))
        try:
            yield
            code = 0
        except SystemExit as error:
            code = int(error.code or 0)
        except KeyboardInterrupt:
            code = 130
        except (ApexError, OSError) as error:
            print_traceback_if_asked()
            code = EXIT_USAGE if isinstance(error, UsageError) else 1
            cause = printable(" ".join(str(error).split()))
    if code:
        sys.exit(code)


@contextmanager
def until_signalled(
    role: str,
    *,
    deadline: float | None = None,
    delay: float = 0,
    user_code: bool = False,
    supervisor: Parent | None = None,
) -> Iterator[Stop]:
    """Like `errors_as_exit_codes`, for work that winds down by itself when the stop is set. See `stop_on_signals`."""
    wait_for_supervisor = partial(supervisor.poll, None) if supervisor else None
    stop = stop_on_signals(deadline=deadline, delay=delay, wait_for_supervisor=wait_for_supervisor)
    with errors_as_exit_codes(role, user_code=user_code, stop=stop, supervisor=supervisor):
        if user_code:
            _in_background(_limit_stop, stop)
        try:
            yield stop
        except (StoppedError, UnreachableError):
            if not stop.is_set():  # Otherwise the signal is why it gave up waiting.
                raise
        sys.exit(stop.exit_code)


@cache
def own_output() -> TextIO:
    """Return standard output, for apex alone. What else is printed there from now on, even from C, goes to stderr."""
    sys.stdout.flush()
    ours = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
    return ours


def first_start() -> float | None:
    """If this command has started itself anew after a hang, return when it first started, by `time.monotonic`."""
    return float(sys._xoptions[_FIRST_START]) if _FIRST_START in sys._xoptions else None


def collect_less_garbage() -> None:
    """Collect seldom, which is slow with torch and matplotlib loaded, and not at exit, where it is of no use."""

    def skip_the_last_collection() -> None:
        if "triton" in sys.modules:  # It prints pages of leak warnings if its objects are not collected.
            gc.unfreeze()
        else:
            gc.freeze()

    gc.set_threshold(50_000)
    atexit.register(skip_the_last_collection)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Pause the garbage collector, which would take a fifth of the import to search torch's lasting objects."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up each time, because the live view replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # The reader is gone, which must not keep this process from saving.
            print(printable(self.format(record)), file=sys.stderr, flush=True)


def _log_as(role: str) -> None:
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter(f"{role}: %(message)s"))
    logger = logging.getLogger("apex")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def _report(cause: str, supervisor: Parent | None) -> None:
    """Give the cause of a failure, if any. A supervisor gets it apart from the output, where a simulator may print."""
    if cause and supervisor:
        supervisor.send(cause[:10_000])
    elif cause:
        with suppress(OSError):
            print(f"error: {cause}", file=sys.stderr, flush=True)


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


# The rest is for processes that run the user's code. It imports `apex.envs` late, so that the others start sooner.


def _ready_for_user_code(role: str, stop: Stop, supervisor: Parent | None) -> AbstractContextManager[None]:
    """Keep the user's code from our output, arguments and global state, and tell the watchdog what to do on a hang."""
    from apex.envs.isolation import isolate_global_state
    from apex.envs.watchdog import watchdog

    own_output()
    del sys.argv[1:]  # A simulator that parses the command line must not find ours.
    watchdog.role = role
    watchdog.needs_workers = first_start() is not None
    watchdog.start_anew = partial(_start_anew, stop, supervisor, time.monotonic())
    return isolate_global_state()


def _start_anew(stop: Stop, supervisor: Parent | None, started: float, cause: str) -> None:
    """Save, and have this process run again with its simulators in workers, since its main thread hangs for good."""
    from apex.envs.isolation import boundary
    from apex.envs.watchdog import watchdog

    def leave() -> None:
        failure = f"the environment cannot be interrupted: {cause}"
        if not (watchdog.needs_workers or stop.exit_code):
            log.warning("%s. Starting anew, with the environments in a worker process", failure)
        _rescue(stop)
        watchdog.kill()
        if stop.exit_code:
            os._exit(stop.exit_code)
        if supervisor or watchdog.needs_workers:
            _report(failure, supervisor)
            os._exit(EXIT_HUNG if supervisor else 1)
        _replace_this_process(started, stop.resume_options)

    boundary.if_inside(leave)


def _replace_this_process(started: float, further_options: list[str]) -> None:
    """Run the same command in this process's place, as a supervisor would."""
    for child in psutil.Process().children(recursive=True):  # The simulator's processes would keep its ports.
        with suppress(psutil.Error, OSError):
            if os.getpgid(child.pid) == os.getpgrp():
                child.terminate()
    os.chdir(absolute())
    os.dup2(own_output().fileno(), 1)
    python = [sys.executable, "-X", f"{_FIRST_START}={started}"]
    os.execv(sys.executable, [*python, *sys.orig_argv[1:], *further_options])


def _rescue(stop: Stop) -> None:
    """Take the last steps, such as saving a checkpoint, that the main thread can no longer take."""
    for rescue in stop.rescues:
        with suppress(ApexError):
            rescue()


def _limit_stop(stop: Stop) -> None:
    """Save and exit if a stop has been asked for, and a simulator does not return."""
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


def _limit_exit(code: int, cause: str, supervisor: Parent | None) -> None:
    """Exit if the work is done, and a `close()` that hangs in C, a thread or an exit handler holds the process."""
    from apex.envs.isolation import SECONDS_TO_CLOSE, boundary

    done_at = time.monotonic()
    while time.monotonic() - max(done_at, boundary.crossed_at) < SECONDS_TO_CLOSE + 1:
        time.sleep(0.1)
    log.warning("the environment's code does not end: exiting without it")
    _report(cause, supervisor)
    os._exit(code)
