"""`apex monitor`: shows a run's progress, and keeps its CSV files, plot and page. It only reads from Redis."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from apex.core.lazy import import_extra
from apex.core.scheduler import BackgroundTasks
from apex.errors import UnreachableError, UsageError
from apex.report.board import Board
from apex.report.groups import runs_in
from apex.report.recorder import FolderRecorder
from apex.report.serving import PageServer
from apex.report.view import View, open_view
from apex.run.connecting import RunAddress, join_run, readable
from apex.run.folder import Label, RunFolder
from apex.run.state import Run
from apex.run.status import read_status

log = logging.getLogger(__name__)

_SECONDS_TO_SETTLE = 2.0
"""The board has then seen the same end as the terminal."""


@dataclass
class Monitor:
    run: Run
    show: View
    files: FolderRecorder | None

    def step(self, *, is_last: bool = False) -> bool:
        """Show and record what is new. Return whether the run has finished, and its learner has left."""
        status = read_status(self.run)
        self.show(status)
        if self.files:
            self.files.step(is_last=is_last)
        return status["state"] == "finished" and not status["learner"]


def serve_monitor(board: Board, port: int, stop: threading.Event, follow: Callable[[], None]) -> None:
    """Serve the board's page until `stop` is set. Meanwhile call `follow`, and again whenever a run is resumed."""
    with closing(board), PageServer(port, board.data) as server, closing(BackgroundTasks()) as tasks:
        log.info("serving %s", server.url)
        tasks.add(board.refresh, every=1)
        try:
            while not stop.is_set():
                follow()
                if not stop.is_set():
                    log.info("the run is over; the page stays up until Ctrl-C, and follows a resume")
                stop.wait(_SECONDS_TO_SETTLE)
                while not (board.is_training or stop.wait(0.5)):
                    pass
        finally:
            server.shutdown()


def wait_for_folder(path: Path, seconds: float, stop: threading.Event) -> bool:
    """Wait for a run to appear in a folder, or in folders within it. Returns False if stopped first."""
    deadline = time.monotonic() + seconds
    if seconds and not runs_in(path):
        log.info("waiting for a run in %s", path)
    while not runs_in(path) and time.monotonic() < deadline:
        if stop.wait(0.2):
            return False
    return True


def run_monitor(
    address: RunAddress,
    out: RunFolder | None,
    stop: threading.Event,
    *,
    once: bool,
    tensorboard: bool,
) -> None:
    if tensorboard:
        import_extra("tensorboard", "tensorboard")
    if out and not out.try_lock("files"):
        raise UsageError(f"another process is writing into {out.path}: choose another --out, or leave it out to watch")

    def watch(run: Run) -> None:
        files = None
        if out:
            out.adopt(Label(run.manifest.id, run.manifest.created, run.name, run.store.address))
            files = FolderRecorder(run, out, plot_every=5, tensorboard=tensorboard)

        with open_view() as show:
            monitor = Monitor(run, show, files)
            while not (once or stop.is_set() or monitor.step()):
                stop.wait(0.5)
            monitor.step(is_last=True)
        if files:
            files.outputs.check()

    if not address.has_ended():
        try:
            return join_run(address, stop, watch, finished_too=True)
        except UnreachableError:
            if stop.is_set() or not address.has_ended():
                raise
    once = True  # Its `apex train` has stopped. All that is left to record is in the snapshot.
    with readable(address) as snapshot:
        return join_run(snapshot, stop, watch, finished_too=True)
