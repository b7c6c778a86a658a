"""Watches a run: shows its progress, and keeps a folder's CSV files and plot."""

import logging
import tempfile
import threading
from contextlib import closing
from pathlib import Path

from apex.envs.registry import import_extra
from apex.launch.joining import Place, follow, readable
from apex.report.history import History
from apex.report.outputs import Outputs
from apex.report.page import render_page
from apex.report.serving import PageServer
from apex.report.view import open_view
from apex.roles.recorder import Recorder
from apex.run.folder import Label, RunFolder
from apex.run.state import Run, read_manifest
from apex.run.status import Status, read_status, status_without_run
from apex.store.errors import UnreachableError, UsageError

log = logging.getLogger(__name__)


class FolderKeeper:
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


def serve_monitor(place: Place, out: RunFolder | None, stop: threading.Event, *, port: int, tensorboard: bool) -> None:
    """The page stays up after the run has ended, until this is stopped."""
    with PageServer(port) as server, tempfile.TemporaryDirectory(prefix="apex-") as scratch:
        log.info("serving %s", server.url)
        try:
            run_monitor(
                place, out or RunFolder(Path(scratch)), stop, once=False, tensorboard=tensorboard, server=server
            )
            if not stop.is_set():
                log.info("the run is over; serving its last page until Ctrl-C")
                stop.wait()
        finally:
            server.shutdown()


def run_monitor(
    place: Place,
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
            files = FolderKeeper(run, out, plot_every=5, tensorboard=tensorboard)

        def record(status: Status, *, is_last: bool = False) -> None:
            if files:
                files.step(is_last=is_last)
                if server:
                    with files.outputs.attempt("draw the live page"):
                        server.page = render_page(status, files.history)

        with open_view() as show:
            while not (once or stop.is_set()):
                show(status := read_status(run))
                record(status)
                if status["state"] == "finished" and not status["learner"]:
                    break
                stop.wait(0.5)
            show(status := read_status(run))
        record(status, is_last=True)
        if files:
            files.outputs.check()

    if not place.has_ended():
        try:
            return follow(place, stop, watch, finished_too=True)
        except UnreachableError:
            if stop.is_set() or not place.has_ended():
                raise
    once = True  # Its `apex train` has stopped. All that is left to record is in the snapshot.
    with readable(place) as snapshot:
        return follow(snapshot, stop, watch, finished_too=True)


def look_up_status(place: Place) -> Status:
    with readable(place) as reachable, closing(reachable.connect()) as store:
        if place.folder is None and read_manifest(store, place.name) is None:
            return status_without_run(store, place.name)
        return read_status(reachable.open(store))
