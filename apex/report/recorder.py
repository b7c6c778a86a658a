"""Copies a run's events into a folder's CSV files, and draws its plot and its report. It only reads from Redis."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import get_args

from apex.config.sources import saved_settings
from apex.core.files import disk_fault, replace_file
from apex.errors import ApexError, NotFoundError, ReplacedError, StoppedError, StoreError
from apex.report.csv_log import CsvLog, last_row, not_ours
from apex.report.history import Row
from apex.report.page import render_report
from apex.report.plot import draw_rewards
from apex.report.run_view import view_of_folder, view_of_status
from apex.report.streams import Cursor, RunHistory, StreamCopier, names_event, read_history
from apex.report.tensorboard import TensorBoard
from apex.run.ending import Ending
from apex.run.events import Stream
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.run.status import read_status
from apex.run.withheld import redact
from apex.store.address import key

log = logging.getLogger(__name__)

_COUNTERS = ("time", "env_steps", "learner_steps")
_COLUMNS: dict[Stream, tuple[str, ...]] = {
    "episodes": (*_COUNTERS, "actor", "return", "length", "number", "event"),
    "metrics": (*_COUNTERS, "number", "event"),
    "evaluations": (*_COUNTERS, "mean_return", "ci_low", "ci_high", "episodes", "number", "event"),
}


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
        self._followed = RunHistory(run, folder)
        self.history = self._followed.history
        self._run = run
        self._folder = folder
        self._plot_every = plot_every
        self._plotted_at = time.monotonic()
        self._outputs = outputs or Outputs()
        self._scalars: list[StreamCopier] = []
        if tensorboard:
            last_rows: dict[str, Row] = {stream: last_row(folder.csv(stream)) or {} for stream in _COLUMNS}
            board = TensorBoard(folder.tensorboard, run.manifest.created, last_rows)
            self._scalars = [StreamCopier(run, stream, folder.csv(stream), board) for stream in _COLUMNS]
        self._is_first = True

    def step(self, *, is_last: bool = False) -> None:
        attempt = self._outputs.attempt
        folder = self._folder
        is_due = is_last or time.monotonic() - self._plotted_at >= self._plot_every
        for stream in _COLUMNS:
            with attempt(f"write {folder.csv(stream)}"):
                _continue_file(self._run, stream, folder.csv(stream))
        for curves in self._followed.streams:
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
            run = Run(self._run.storage, manifest)
            view = view_of_status(read_status(run), run.manifest, history)
            replace_file(folder.report, render_report({view.name: [view]}))
        self._plotted_at = time.monotonic()


def record_failure(folder: RunFolder, cause: str) -> Ending:
    """Say in the folder and its report why the run has failed. It needs no server, which may be the cause."""
    with suppress(ApexError):
        if settings := saved_settings(folder):
            cause = redact(cause, settings.env.kwargs, settings.env.wrappers)
    ending = Ending("failed", cause[:2000])
    ending.write(folder.ending)
    with suppress(Exception):  # The cause is what the user needs to hear.
        view = view_of_folder(folder, read_history(folder))
        replace_file(folder.report, render_report({view.name: [view]}))
    return ending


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
