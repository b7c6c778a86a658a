"""Shows progress: redrawn in place on a terminal, and as plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from apex.report.status_text import progress_line, status_facts
from apex.run.status import Status

View = Callable[[Status], None]

_SECONDS_PER_LINE = 5


@contextmanager
def open_view() -> Iterator[View]:
    if sys.stdout.isatty():
        with Live(auto_refresh=False) as live:
            yield lambda status: live.update(_panel(status), refresh=True)
    else:
        lines = _Lines()
        yield lines.show
        lines.flush()


class _Lines:
    def __init__(self) -> None:
        self._printed_at = -math.inf
        self._printed = self._latest = ""

    def show(self, status: Status) -> None:
        self._latest = progress_line(status)
        if time.monotonic() - self._printed_at >= _SECONDS_PER_LINE:
            self.flush()

    def flush(self) -> None:
        if self._latest != self._printed:
            print(self._latest, flush=True)
            self._printed_at, self._printed = time.monotonic(), self._latest


def _panel(status: Status) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column()
    for name, value in status_facts(status).items():
        table.add_row(name, Text(value, style="bold" if name == "return" else ""))
    return Group(ProgressBar(total=status["step_budget"], completed=status["env_steps"], width=70), "\n", table)
