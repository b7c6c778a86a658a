"""A process that waits says what it waits for."""

import logging
import math
import time

log = logging.getLogger(__name__)

_WORTH_SAYING = 2.0
_RECENT = 1.0


class Waiting:
    """Logs the waits that last. The short ones, by which the throttle works, show only in `recent`."""

    def __init__(self, *, sleeps: bool = True, says: bool = True) -> None:
        self._says = says
        self._sleeps = sleeps
        self._reason: str | None = None
        self._said: str | None = None
        self._since: float | None = None
        self._last = -math.inf

    @property
    def recent(self) -> str | None:
        """What was waited for in the last second. Any thread may ask."""
        return self._reason if time.monotonic() - self._last < _RECENT else None

    def on(self, reason: str) -> None:
        """Sleep for a moment, which grows with the wait, so that idle processes hardly load the server."""
        self._reason, self._last = reason, time.monotonic()
        self._since = self._since or self._last
        waited = self._last - self._since
        if self._says and waited > _WORTH_SAYING and self._said != reason:
            log.info("waiting for %s", reason)
            self._said = reason
        if self._sleeps:
            time.sleep(min(0.1, max(0.005, waited / 4)))

    def over(self) -> bool:
        """Returns whether a long wait has just ended."""
        was_long, self._since, self._said = self._said is not None, None, None
        if was_long:
            log.info("going on")
        return was_long
