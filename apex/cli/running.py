"""What every command shares: log lines, signals, one-line errors and exit codes."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from apex.launch.children import ERROR_PREFIX
from apex.launch.signals import Stop, stop_on_signals
from apex.report.status_text import printable
from apex.store.errors import ApexError, StoppedError, UnreachableError, UsageError


class _Handler(logging.Handler):
    """Looks `sys.stderr` up each time, because the live view replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # The reader is gone, which must not keep this process from saving.
            print(printable(self.format(record)), file=sys.stderr, flush=True)


@contextmanager
def errors_as_exit_codes(role: str) -> Iterator[None]:
    handler = _Handler()
    handler.setFormatter(logging.Formatter(f"{role}: %(message)s"))
    logger = logging.getLogger("apex")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (ApexError, OSError) as error:
        if os.environ.get("APEX_TRACEBACK"):
            raise
        print(ERROR_PREFIX + printable(" ".join(str(error).split())), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


@contextmanager
def until_signalled(role: str, *, deadline: float | None = None) -> Iterator[Stop]:
    """For a command that winds down by itself when the event is set."""
    stop = stop_on_signals(deadline=deadline)
    with errors_as_exit_codes(role):
        try:
            yield stop
        except (StoppedError, UnreachableError):
            if not stop.is_set():  # Otherwise the signal is why it gave up waiting.
                raise
    if stop.exit_code:
        sys.exit(stop.exit_code)
