"""Copies a run's events into a folder's CSV files, and draws its plot. It only reads from Redis."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from apex.report.csv_log import CsvLog, read_rows
from apex.report.curve import Curve
from apex.report.plot import Evaluation, draw_rewards
from apex.run.events import Event, Stream
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.store.errors import FormatError

log = logging.getLogger(__name__)

_COUNTERS = ("time", "env_steps", "learner_steps")
_COLUMNS: dict[Stream, tuple[str, ...]] = {
    "episodes": (*_COUNTERS, "actor", "return", "length", "number", "event"),
    "metrics": (*_COUNTERS, "number", "event"),
    "evaluations": (*_COUNTERS, "mean_return", "ci_low", "ci_high", "episodes", "number", "event"),
}
_PAGE = 2000

Row = Mapping[str, Any]


class Recorder:
    """Goes on from the last row of each file, so no event is written twice. The caller holds the folder's lock."""

    def __init__(self, run: Run, folder: RunFolder, *, plot_every: float) -> None:
        self._run = run
        self._folder = folder
        self._plot_every = plot_every
        self._plotted_at = time.monotonic()
        self._curve = Curve()
        self._evaluations: list[Evaluation] = []
        self._copies = [
            _Copy(run, folder, "episodes", lambda row: self._curve.add(int(row["env_steps"]), float(row["return"]))),
            _Copy(run, folder, "metrics", lambda row: None),
            _Copy(run, folder, "evaluations", self._add_evaluation),
        ]

    def step(self, *, is_last: bool = False) -> None:
        for copy in self._copies:
            copy.catch_up()
        if is_last or time.monotonic() - self._plotted_at >= self._plot_every:
            manifest = self._run.manifest
            title, frames_per_step = manifest.settings["env"]["id"], manifest.spaces["frames_per_step"]
            draw_rewards(self._folder.plot, title, self._curve, self._evaluations, frames_per_step)
            self._plotted_at = time.monotonic()

    def _add_evaluation(self, row: Row) -> None:
        scores = (float(row[name]) for name in ("mean_return", "ci_low", "ci_high"))
        self._evaluations.append(Evaluation(int(row["env_steps"]), *scores))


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
