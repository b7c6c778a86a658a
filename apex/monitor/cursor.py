"""A reader's place in one of a run's streams."""

import re
from collections.abc import Iterator

from apex.report.history import Row
from apex.run.events import Event, Stream
from apex.run.state import Run

_PAGE = 2000


def has_place(row: Row) -> bool:
    """Whether a row from a file says which event it is."""
    return bool(re.fullmatch(r"[0-9]{1,19}-[0-9]{1,19} [0-9]{1,19}", f"{row.get('event')} {row.get('number')}"))


class Cursor:
    """Starts after the row `last`, or if that has no place, at the oldest event."""

    def __init__(self, run: Run, stream: Stream, last: Row | None = None) -> None:
        self._run = run
        self._stream = stream
        self._position, self.number = "0-0", 0
        if last:
            self.move_to(last)

    def move_to(self, row: Row) -> None:
        if has_place(row):
            self._position, self.number = row["event"], int(row["number"])

    def pages(self) -> Iterator[list[Row]]:
        """The new events, as rows. It passes a page only once the next is asked for, so one that failed comes again."""
        self._find_place()
        while events := self._run.events(self._stream, after=self._position, limit=_PAGE):
            yield (rows := [self._row(event) for event in events])
            self.move_to(rows[-1])
            if len(events) < _PAGE:
                return

    def _find_place(self) -> None:
        """A server whose clock is behind its predecessor's gives new events earlier ids than the file's last."""
        for newest in self._run.latest_events(self._stream, 1):
            if _moment(newest.id) < _moment(self._position):
                self._position = "0-0"
                while page := self._run.events(self._stream, after=self._position, limit=_PAGE):
                    if not (written := [event for event in page if event.number <= self.number]):
                        return
                    self._position = written[-1].id

    def _row(self, event: Event) -> Row:
        seconds = event.seconds(self._run.manifest.created)
        counters = {"time": seconds, "env_steps": event.env_steps, "learner_steps": event.learner_steps}
        return {**counters, **event.data, "number": event.number, "event": event.id}


def _moment(event_id: str) -> tuple[int, ...]:
    return tuple(map(int, event_id.split("-")))
