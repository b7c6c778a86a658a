"""Copies a run's events into a folder's CSV files, and draws its plot and its report. It only reads from Redis."""

import logging
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import get_args

from apex.core.files import disk_fault, replace_file
from apex.errors import ApexError, NotFoundError, ReplacedError, StoppedError, StoreError
from apex.report.csv_log import CsvLog, last_row, not_ours, read_rows
from apex.report.history import History, Row, shown_columns
from apex.report.page import render_page
from apex.report.plot import draw_rewards
from apex.report.tables import Table
from apex.report.tensorboard import TensorBoard
from apex.run.events import Event, Stream
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.run.status import read_status
from apex.store.address import key

log = logging.getLogger(__name__)

_COUNTERS = ("time", "env_steps", "learner_steps")
_COLUMNS: dict[Stream, tuple[str, ...]] = {
    "episodes": (*_COUNTERS, "actor", "return", "length", "number", "event"),
    "metrics": (*_COUNTERS, "number", "event"),
    "evaluations": (*_COUNTERS, "mean_return", "ci_low", "ci_high", "episodes", "number", "event"),
}
_EVENTS_PER_PAGE = 2000
_EARLIER_ROWS_PER_STEP = 5000


class Outputs:
    """Warns when an output starts to fail, and says when it works again."""

    def __init__(self) -> None:
        self._failures: dict[str, str] = {}

    @contextmanager
    def attempt(self, task: str) -> Iterator[None]:
        """Turn a failure of the block into the warning "cannot TASK". Errors of the server or of the run get out."""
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


class FolderRecorder:
    """Records a run into a folder, from the moment that no other process does. What fails is only a warning."""

    def __init__(self, run: Run, folder: RunFolder, *, plot_every: float, tensorboard: bool) -> None:
        self.outputs = Outputs()
        self._tensorboard = tensorboard
        self._run = run
        self._folder = folder
        self._plot_every = plot_every
        self._recorder: RunRecorder | None = None
        self._take_over(is_first=True)

    @property
    def history(self) -> History:
        return self._recorder.history if self._recorder else History()

    def step(self, *, is_last: bool = False) -> None:
        if self._recorder is None:
            self._take_over()
        if self._recorder:
            self._recorder.step(is_last=is_last)

    def _take_over(self, *, is_first: bool = False) -> None:
        folder = self._folder
        with self.outputs.attempt(f"lock the CSV files in {folder.path}"):
            if folder.try_lock("files"):
                self._recorder = RunRecorder(
                    self._run, folder, plot_every=self._plot_every, tensorboard=self._tensorboard, outputs=self.outputs
                )
            elif is_first:
                log.warning("another process is writing the CSV files in %s: leaving them to it", folder.path)


class RunRecorder:
    """Writes a run's CSV files, plot, report and TensorBoard events. The caller holds the folder's lock.

    Each output reads the streams by itself, so one that fails holds up no other, and later catches up.
    """

    def __init__(
        self,
        run: Run,
        folder: RunFolder,
        *,
        plot_every: float,
        tensorboard: bool = False,
        outputs: Outputs | None = None,
    ) -> None:
        self.history = History()
        self._run = run
        self._folder = folder
        self._plot_every = plot_every
        self._plotted_at = time.monotonic()
        self._outputs = outputs or Outputs()
        self._curves = [_Curves(run, stream, folder.csv(stream), self.history) for stream in _COLUMNS]
        self._scalars: list[_Scalars] = []
        if tensorboard:
            last_rows: dict[str, Row] = {stream: last_row(folder.csv(stream)) or {} for stream in _COLUMNS}
            board = TensorBoard(folder.tensorboard, run.manifest.created, last_rows)
            self._scalars = [_Scalars(run, stream, folder.csv(stream), board) for stream in _COLUMNS]
        self._is_first = True

    def step(self, *, is_last: bool = False) -> None:
        attempt = self._outputs.attempt
        folder = self._folder
        is_due = is_last or time.monotonic() - self._plotted_at >= self._plot_every
        for stream in _COLUMNS:
            with attempt(f"write {folder.csv(stream)}"):
                _continue_file(self._run, stream, folder.csv(stream))
        for curves in self._curves:
            if is_due or self._is_first:
                with attempt(f"draw the earlier rows of {curves.path}"):
                    curves.read_file()
            with attempt(f"draw the new rows of {curves.path}"):
                curves.catch_up()
        with attempt(f"write {folder.tensorboard}"):
            for scalars in self._scalars:
                scalars.catch_up(wholly=is_last)
        if is_due:
            self._draw()
        self._is_first = False

    def _draw(self) -> None:
        manifest = self._run.manifest
        history = self.history
        folder = self._folder
        with self._outputs.attempt(f"write {folder.plot}"):
            title = manifest.settings["env"]["id"]
            returns = history.episodes["return"]
            draw_rewards(folder.plot, title, returns, history.evaluations, manifest.spaces["frames_per_step"])
        with self._outputs.attempt(f"write {folder.report}"):
            page = render_page(read_status(Run(self._run.storage, manifest)), history)
            replace_file(folder.report, page.encode(errors="replace"))
        self._plotted_at = time.monotonic()


def _continue_file(run: Run, stream: Stream, path: Path) -> None:
    """Append a stream's new events to its CSV file. The file's last row says where to go on, so none is repeated."""
    if stream == "evaluations" and not (path.exists() or run.latest_events(stream, 1)):
        return  # A run without evaluations gets no file for them.
    file = CsvLog(path, _COLUMNS[stream])
    if file.last_row and not names_event(file.last_row):
        raise not_ours(path, "its last line has no event's number and id")
    cursor = Cursor(run, stream, file.last_row)
    for rows in cursor.pages():
        file.append(rows)
        missed = rows[0]["number"] - cursor.number - 1
        if missed > 0:
            log.warning("%s lacks %d rows that the server had trimmed or lost", path, missed)


class _Curves:
    """Adds one stream to a history: first the rows of its CSV file, and then the server's newer events."""

    def __init__(self, run: Run, stream: Stream, path: Path, history: History) -> None:
        self.path = path
        self._stream = stream
        self._history = history
        self._cursor = Cursor(run, stream)
        self._has_read_file = False

    def read_file(self) -> None:
        if self._has_read_file:
            return
        last = last_row(self.path) or {}
        if not names_event(last):
            return
        table = Table(self.path)
        earlier = History()
        damage = _Damage()
        for columns in table.pages(shown_columns(self._stream, table.names), skip=damage.note):
            earlier.add_columns(self._stream, columns)
        if damage.rows:
            log.warning("%s. Such rows are left out of the curves: %d in all", damage.first, damage.rows)
        self._history.replace(self._stream, earlier)
        self._cursor.move_to(last)
        self._has_read_file = True

    def catch_up(self) -> None:
        for rows in self._cursor.pages():
            self._history.add_rows(self._stream, rows)


@dataclass
class _Damage:
    """Counts the rows of a file that cannot be read, and keeps the first reason."""

    rows: int = 0
    first: str = ""

    def note(self, reason: str) -> None:
        self.rows += 1
        self.first = self.first or reason


class _Scalars:
    """Copies one stream to TensorBoard. A board that is behind the CSV file first gets its rows, some at each step."""

    def __init__(self, run: Run, stream: Stream, path: Path, board: TensorBoard) -> None:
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


def seconds_trained(run: Run, folder: RunFolder) -> float:
    """The time from which a learner that takes the run over counts on.

    The folder is ahead of a server that has lost data. The events tell for a run whose learners did not count.
    """
    known = [float(run.store.call("HGET", key(run.name, "state"), "time") or 0)]
    for stream in get_args(Stream):
        known += [event.time for event in run.latest_events(stream, 1)]
        with suppress(KeyError, ValueError):  # The file is missing, or someone has changed it.
            known.append(float((last_row(folder.csv(stream)) or {})["time"]))
    return max(filter(math.isfinite, known))
