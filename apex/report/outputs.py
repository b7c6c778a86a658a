"""Keeps a failure of one of a run's outputs from ending the run, or from holding up the other outputs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from apex.core.files import disk_fault
from apex.errors import ApexError, NotFoundError, ReplacedError, StoppedError, StoreError

log = logging.getLogger(__name__)


class Outputs:
    """Warns when an output starts to fail, and says when it works again."""

    def __init__(self) -> None:
        self._failures: dict[str, str] = {}

    @contextmanager
    def attempt(self, task: str) -> Iterator[None]:
        """`task` completes "cannot ...". Only errors of the server or of the run get out."""
        try:
            yield
        except (StoreError, NotFoundError, ReplacedError, StoppedError):
            raise
        except Exception as error:
            is_news = task not in self._failures
            self._failures[task] = f"cannot {task}: {_explain(error)}"
            if is_news:
                log.warning("%s. Training does not depend on it", self._failures[task])
        else:
            if self._failures.pop(task, None):
                log.info("can %s again", task)

    def check(self) -> None:
        """Raises if any task failed when it was last attempted."""
        if self._failures:
            raise ApexError("; ".join(self._failures.values()))


def _explain(error: Exception) -> str:
    if isinstance(error, OSError):
        return disk_fault(error.__cause__ if isinstance(error.__cause__, OSError) else error)
    return str(error) if isinstance(error, ApexError) else f"{type(error).__name__}: {error}"
