"""Copies a run's events into a folder's CSV files, and draws its plot and its report. It only reads from Redis."""

import logging
import re
import time
from collections.abc import Callable
from functools import partial

from apex.report.csv_log import CsvLog, read_rows
from apex.report.history import History, Row
from apex.report.page import render_page
from apex.report.plot import draw_rewards
from apex.report.tensorboard import TensorBoard
from apex.run.events import Event, Stream
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.run.status import read_status
from apex.store.errors import FormatError
from apex.store.files import replace_file

log = logging.getLogger(__name__)

_COUNTERS = ("time", "env_steps", "learner_steps")
_COLUMNS: dict[Stream, tuple[str, ...]] = {
    "episodes": (*_COUNTERS, "actor", "return", "length", "number", "event"),
    "metrics": (*_COUNTERS, "number", "event"),
    "evaluations": (*_COUNTERS, "mean_return", "ci_low", "ci_high", "episodes", "number", "event"),
}
_PAGE = 2000


class Recorder:
    """Goes on from the last row of each file, so no event is written twice. The caller holds the folder's lock."""

    def __init__(self, run: Run, folder: RunFolder, *, plot_every: float, tensorboard: bool = False) -> None:
        self.history = History()
        self._run = run
        self._folder = folder
        self._plot_every = plot_every
        self._plotted_at = time.monotonic()
        board = TensorBoard(folder.tensorboard, run.manifest.created) if tensorboard else None
        self._board = board if board and board.is_new else None  # Only a new one needs the rows in the files.
        self._copies = [_Copy(run, folder, stream, partial(self._add, stream)) for stream in _COLUMNS]
        self._board = board

    def step(self, *, is_last: bool = False) -> None:
        for copy in self._copies:
            copy.catch_up()
        if self._board:
            self._board.flush()
        if is_last or time.monotonic() - self._plotted_at >= self._plot_every:
            manifest, history = self._run.manifest, self.history
            title, frames_per_step = manifest.settings["env"]["id"], manifest.spaces["frames_per_step"]
            draw_rewards(self._folder.plot, title, history.episodes["return"], history.evaluations, frames_per_step)
            page = render_page(read_status(Run(self._run.storage, manifest)), history)
            replace_file(self._folder.report, page.encode(errors="replace"))
            self._plotted_at = time.monotonic()

    def _add(self, stream: Stream, row: Row) -> None:
        self.history.add(stream, row)
        if self._board:
            self._board.add(stream, row)


class _Copy:
    """One stream and its file. `on_row` sees every row: those found in the file, then the new ones."""

    def __init__(self, run: Run, folder: RunFolder, stream: Stream, on_row: Callable[[Row], None]) -> None:
        self._run = run
        self._stream = stream
        self._on_row = on_row
        self._path = folder.csv(stream)
        self._position, self._number = "0-0", 0
        for row in read_rows(self._path, _COLUMNS[stream]):
            try:
                self._advance(row)
            except ValueError as error:
                raise FormatError(
                    f"{self._path} is not as apex wrote it ({error}): restore it, or move it away to start it anew"
                ) from None
        # Most runs have no evaluations, and get no file for them.
        self._log = None if stream == "evaluations" else CsvLog(self._path, _COLUMNS[stream])

    def catch_up(self) -> None:
        self._find_place()
        while events := self._run.events(self._stream, after=self._position, limit=_PAGE):
            if (missed := events[0].number - self._number - 1) > 0:
                log.warning("%s lacks %d rows that the server had trimmed or lost", self._path, missed)
            rows = [self._row(event) for event in events]
            self._log = self._log or CsvLog(self._path, _COLUMNS[self._stream])
            self._log.append(rows)
            for row in rows:
                self._advance(row)
            if len(events) < _PAGE:
                return

    def _find_place(self) -> None:
        """A server whose clock is behind its predecessor's gives new events earlier ids than the file's last."""
        for newest in self._run.latest_events(self._stream, 1):
            if _moment(newest.id) < _moment(self._position):
                self._position = "0-0"
                while page := self._run.events(self._stream, after=self._position, limit=_PAGE):
                    if not (written := [event for event in page if event.number <= self._number]):
                        return
                    self._position = written[-1].id

    def _row(self, event: Event) -> Row:
        elapsed = round(event.time - self._run.manifest.created, 3)
        counters = {"time": elapsed, "env_steps": event.env_steps, "learner_steps": event.learner_steps}
        return {**counters, **event.data, "number": event.number, "event": event.id}

    def _advance(self, row: Row) -> None:
        if not re.fullmatch(r"[0-9]+-[0-9]+", row["event"]):
            raise ValueError(f"{row['event']!r} is not an event's id")
        self._position, self._number = row["event"], int(row["number"])
        self._on_row(row)


def _moment(event_id: str) -> tuple[int, ...]:
    return tuple(map(int, event_id.split("-")))
