"""Copies a run's events into a folder's CSV files, and draws its plot and its report. It only reads from Redis."""

import logging
import time
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path

from apex.core.files import replace_file
from apex.monitor.cursor import Cursor, has_place
from apex.report.csv_log import CsvLog, last_row, not_ours, read_rows
from apex.report.history import History, Row, shown_columns
from apex.report.outputs import Outputs
from apex.report.page import render_page
from apex.report.plot import draw_rewards
from apex.report.tables import Table
from apex.report.tensorboard import TensorBoard
from apex.run.events import Stream
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.run.status import read_status

log = logging.getLogger(__name__)

_COUNTERS = ("time", "env_steps", "learner_steps")
_COLUMNS: dict[Stream, tuple[str, ...]] = {
    "episodes": (*_COUNTERS, "actor", "return", "length", "number", "event"),
    "metrics": (*_COUNTERS, "number", "event"),
    "evaluations": (*_COUNTERS, "mean_return", "ci_low", "ci_high", "episodes", "number", "event"),
}
_EARLIER_ROWS_PER_STEP = 5000


class FolderRecorder:
    """Records a run into a folder, from the moment that no other process does. What fails is only a warning."""

    def __init__(self, run: Run, folder: RunFolder, *, plot_every: float, tensorboard: bool) -> None:
        self.outputs = Outputs()
        self._tensorboard = tensorboard
        self._run = run
        self._folder = folder
        self._plot_every = plot_every
        self._recorder: Recorder | None = None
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
        run, folder = self._run, self._folder
        with self.outputs.attempt(f"lock the CSV files in {folder.path}"):
            if folder.try_lock("files"):
                self._recorder = Recorder(
                    run, folder, plot_every=self._plot_every, tensorboard=self._tensorboard, outputs=self.outputs
                )
            elif is_first:
                log.warning("another process is writing the CSV files in %s: leaving them to it", folder.path)


class Recorder:
    """Each output reads the streams by itself, so one that fails holds up no other, and later catches up.

    The caller holds the folder's lock.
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
        attempt, folder = self._outputs.attempt, self._folder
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
        manifest, history, folder = self._run.manifest, self.history, self._folder
        with self._outputs.attempt(f"write {folder.plot}"):
            title, frames_per_step = manifest.settings["env"]["id"], manifest.spaces["frames_per_step"]
            draw_rewards(folder.plot, title, history.episodes["return"], history.evaluations, frames_per_step)
        with self._outputs.attempt(f"write {folder.report}"):
            page = render_page(read_status(Run(self._run.storage, manifest)), history)
            replace_file(folder.report, page.encode(errors="replace"))
        self._plotted_at = time.monotonic()


def _continue_file(run: Run, stream: Stream, path: Path) -> None:
    """Only the file says where to go on, so no event is written twice, whatever has happened to it since."""
    if stream == "evaluations" and not (path.exists() or run.latest_events(stream, 1)):
        return  # Most runs have no evaluations, and get no file for them.
    file = CsvLog(path, _COLUMNS[stream])
    if file.last_row and not has_place(file.last_row):
        raise not_ours(path, "its last line has no event's number and id")
    cursor = Cursor(run, stream, file.last_row)
    for rows in cursor.pages():
        file.append(rows)
        if (missed := rows[0]["number"] - cursor.number - 1) > 0:
            log.warning("%s lacks %d rows that the server had trimmed or lost", path, missed)


class _Curves:
    """One stream's part of a history. Until its file can be read, that is what the server still has."""

    def __init__(self, run: Run, stream: Stream, path: Path, history: History) -> None:
        self.path = path
        self._stream = stream
        self._history = history
        self._cursor = Cursor(run, stream)
        self._has_read_file = False

    def read_file(self) -> None:
        if self._has_read_file or not has_place(last := last_row(self.path) or {}):
            return
        table, earlier, damage = Table(self.path), History(), _Damage()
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


class _Damage:
    def __init__(self) -> None:
        self.rows, self.first = 0, ""

    def note(self, reason: str) -> None:
        self.rows, self.first = self.rows + 1, self.first or reason


class _Scalars:
    """One stream in TensorBoard. A board that is behind the file first gets the file's rows, a part at each step."""

    def __init__(self, run: Run, stream: Stream, path: Path, board: TensorBoard) -> None:
        self._stream = stream
        self._board = board
        self._cursor = Cursor(run, stream, written := board.written.get(stream, {}))
        self._earlier: Iterator[Row] = iter(())
        if has_place(last := last_row(path) or {}) and int(last["number"]) > self._cursor.number:
            self._earlier = read_rows(path, ("event",))
            if has_place(written):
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
