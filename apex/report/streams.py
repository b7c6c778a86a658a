"""Reads a run's streams whole: the rows of its CSV files, and after those the events that only its server has."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import Protocol, get_args

from apex.errors import ApexError
from apex.report.csv_log import last_row, read_rows
from apex.report.history import History, Row, shown_columns
from apex.report.tables import Table
from apex.run.events import Event, Stream
from apex.run.folder import RunFolder
from apex.run.state import Run

log = logging.getLogger(__name__)

_EVENTS_PER_PAGE = 2000
_EARLIER_ROWS_PER_STEP = 5000


class Sink(Protocol):
    """TensorBoard, or an experiment tracker."""

    written: dict[str, dict[str, str]]
    """The `number` and `event` of the last row that it has of each stream."""

    def add(self, stream: str, rows: Sequence[Row]) -> None: ...


def names_event(row: Row) -> bool:
    """Whether a row from a file says which event it is."""
    return bool(re.fullmatch(r"[0-9]{1,19}-[0-9]{1,19} [0-9]{1,19}", f"{row.get('event')} {row.get('number')}"))


class Cursor:
    """Reads one of a run's streams, from after the row `last`. If that names no event, it starts at the oldest."""

    def __init__(self, run: Run, stream: Stream, last: Row | None = None) -> None:
        self._run = run
        self._stream = stream
        self._position = "0-0"
        self.number = 0
        if last:
            self.move_to(last)

    def move_to(self, row: Row) -> None:
        if names_event(row):
            self._position = row["event"]
            self.number = int(row["number"])

    def pages(self) -> Iterator[list[Row]]:
        """Yield the new events as rows. The cursor moves when the next page is asked for, so a failed page repeats."""
        self._find_place()
        while events := self._run.events(self._stream, after=self._position, limit=_EVENTS_PER_PAGE):
            rows = [self._row(event) for event in events]
            yield rows
            self.move_to(rows[-1])
            if len(events) < _EVENTS_PER_PAGE:
                return

    def _find_place(self) -> None:
        """Find the position again by the events' numbers, if the newest event has an earlier id than the cursor.

        That happens on a server whose clock is behind that of the server before it.
        """
        for newest in self._run.latest_events(self._stream, 1):
            if _moment(newest.id) < _moment(self._position):
                self._position = "0-0"
                while page := self._run.events(self._stream, after=self._position, limit=_EVENTS_PER_PAGE):
                    written = [event for event in page if event.number <= self.number]
                    if not written:
                        return
                    self._position = written[-1].id

    def _row(self, event: Event) -> Row:
        seconds = event.time
        counters = {"time": seconds, "env_steps": event.env_steps, "learner_steps": event.learner_steps}
        return {**counters, **event.data, "number": event.number, "event": event.id}


def _moment(event_id: str) -> tuple[int, ...]:
    return tuple(map(int, event_id.split("-")))


def read_history(folder: RunFolder) -> History:
    history = History()
    for stream in get_args(Stream):
        _read_file(folder.csv(stream), stream, history)
    return history


def _read_file(path: Path, stream: Stream, history: History) -> Row | None:
    """Put a file's rows in the place of those that the history has of the stream, and return the last, if any."""
    size = path.stat().st_size if path.is_file() else 0
    last = last_row(path) or {}
    if not names_event(last):
        return None
    table = Table(path)
    damage = _Damage()
    history.forget(stream)
    for columns in table.pages(shown_columns(table.names), skip=damage.note):
        if path.stat().st_size != size:  # Rows after the last one are left for the server to tell.
            is_later = (columns["number"] > int(last["number"])) & (columns["time"] >= float(last["time"]))
            columns = {name: column[~is_later] for name, column in columns.items()}
        history.add_columns(stream, columns)
    if damage.rows:
        log.warning("%s. Such rows are left out of the curves: %d in all", damage.first, damage.rows)
    return last


class StreamHistory:
    """Adds one stream to a history: first the rows of its CSV file, and then the server's newer events."""

    def __init__(self, run: Run, stream: Stream, path: Path | None, history: History) -> None:
        self.path = path
        self._stream = stream
        self._history = history
        self._cursor = Cursor(run, stream)
        self._has_read_file = False

    def read_file(self) -> None:
        if self.path and not self._has_read_file and (last := _read_file(self.path, self._stream, self._history)):
            self._cursor.move_to(last)
            self._has_read_file = True

    def catch_up(self) -> None:
        for rows in self._cursor.pages():
            if self._has_read_file and rows[0]["number"] > self._cursor.number + 1:
                written = last_row(self.path or Path()) or {}
                self._has_read_file = not (names_event(written) and int(written["number"]) > self._cursor.number)
            self._history.add_rows(self._stream, rows)


class RunHistory:
    """The history of all of a run's streams. `folder` has their earlier rows, if it is on this machine."""

    def __init__(self, run: Run, folder: RunFolder | None) -> None:
        self.history = History()
        self.streams = [
            StreamHistory(run, stream, folder.csv(stream) if folder else None, self.history)
            for stream in get_args(Stream)
        ]

    def catch_up(self) -> None:
        for stream in self.streams:
            with suppress(ApexError, OSError, KeyError, ValueError):  # The history then says what it lacks.
                stream.read_file()
            stream.catch_up()


@dataclass
class _Damage:
    """Counts the rows of a file that cannot be read, and keeps the first reason."""

    rows: int = 0
    first: str = ""

    def note(self, reason: str) -> None:
        self.rows += 1
        self.first = self.first or reason


class StreamCopier:
    """Copies one stream to a board. One that is behind the CSV file first gets its rows, some at each step."""

    def __init__(self, run: Run, stream: Stream, path: Path, board: Sink) -> None:
        self._stream = stream
        self._board = board
        written = board.written.get(stream, {})
        self._cursor = Cursor(run, stream, written)
        self._earlier: Iterator[Row] = iter(())
        last = last_row(path) or {}
        if names_event(last) and int(last["number"]) > self._cursor.number:
            self._earlier = read_rows(path, ("event",))
            if names_event(written):
                self._earlier = islice(dropwhile(lambda row: row["event"] != written["event"], self._earlier), 1, None)
        self._unwritten: list[Row] = []

    def catch_up(self, *, wholly: bool) -> None:
        while rows := self._unwritten or list(islice(self._earlier, _EARLIER_ROWS_PER_STEP)):
            self._unwritten = rows
            self._board.add(self._stream, rows)
            self._cursor.move_to(rows[-1])
            self._unwritten = []
            if len(rows) == _EARLIER_ROWS_PER_STEP and not wholly:
                return
        for rows in self._cursor.pages():
            self._board.add(self._stream, rows)
