"""`apex monitor`: shows a run's progress, and keeps its CSV files, plot and page. It only reads from Redis."""

import logging
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from apex.core.lazy import import_extra
from apex.errors import UnreachableError, UsageError
from apex.report.page import render_page
from apex.report.recorder import FolderRecorder
from apex.report.serving import PageServer
from apex.report.view import View, open_view
from apex.run.connecting import RunAddress, join_run, readable
from apex.run.folder import Label, RunFolder
from apex.run.state import Run
from apex.run.status import read_status

log = logging.getLogger(__name__)


@dataclass
class Monitor:
    run: Run
    show: View
    files: FolderRecorder | None
    server: PageServer | None

    def step(self, *, is_last: bool = False) -> bool:
        """Show and record what is new. Return whether the run has finished, and its learner has left."""
        status = read_status(self.run)
        self.show(status)
        if self.files:
            self.files.step(is_last=is_last)
            if self.server:
                with self.files.outputs.attempt("draw the live page"):
                    self.server.page = render_page(status, self.files.history)
        return status["state"] == "finished" and not status["learner"]


def serve_monitor(
    address: RunAddress, out: RunFolder | None, stop: threading.Event, *, port: int, tensorboard: bool
) -> None:
    """Monitor a run, and serve its page. The page stays up after the run has ended, until `stop` is set."""
    with PageServer(port) as server, tempfile.TemporaryDirectory(prefix="apex-") as scratch:
        log.info("serving %s", server.url)
        try:
            run_monitor(
                address, out or RunFolder(Path(scratch)), stop, once=False, tensorboard=tensorboard, server=server
            )
            if not stop.is_set():
                log.info("the run is over; serving its last page until Ctrl-C")
                stop.wait()
        finally:
            server.shutdown()


def run_monitor(
    address: RunAddress,
    out: RunFolder | None,
    stop: threading.Event,
    *,
    once: bool,
    tensorboard: bool,
    server: PageServer | None = None,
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
            monitor = Monitor(run, show, files, server)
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
