"""The monitor's loop. It only reads from Redis."""

from dataclasses import dataclass

from apex.monitor.recorder import FolderRecorder
from apex.report.page import render_page
from apex.report.serving import PageServer
from apex.report.view import View
from apex.run.state import Run
from apex.run.status import read_status


@dataclass
class Monitor:
    run: Run
    show: View
    files: FolderRecorder | None
    server: PageServer | None

    def step(self, *, is_last: bool = False) -> bool:
        """Returns whether the run has finished, and its learner has left."""
        self.show(status := read_status(self.run))
        if self.files:
            self.files.step(is_last=is_last)
            if self.server:
                with self.files.outputs.attempt("draw the live page"):
                    self.server.page = render_page(status, self.files.history)
        return status["state"] == "finished" and not status["learner"]
