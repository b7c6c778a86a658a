"""Shows progress: redrawn in place on a terminal or in a notebook, and as plain lines anywhere else."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from html import escape
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from apex.report.text import progress_line, status_facts
from apex.run.status import Status

_CELL = '<td style="text-align: left; padding: 0 1em 0 0">{}</td>'


log = logging.getLogger(__name__)

View = Callable[[Status], None]
OnProgress = Callable[[Status], str | None]
"""Is called with each status, and may return a reason to end the run."""

_SECONDS_PER_LINE = 5


@contextmanager
def open_view(output: TextIO | None = None) -> Iterator[View]:
    """Yield the view that suits the output. If it fails, as when its reader has gone, it warns and shows no more."""
    output = output or sys.stdout
    has_failed = False

    def show(status: Status) -> None:
        nonlocal has_failed
        try:
            if not has_failed:
                draw(status)
        except (Exception, SystemExit) as error:  # Rich exits on a broken pipe.
            has_failed = True
            log.warning("progress can no longer be shown: %s", error)

    stack = ExitStack()
    try:
        in_cell = _cell_view() if output is sys.stdout else None
        if in_cell:
            draw: View = in_cell
        elif output.isatty():
            live = stack.enter_context(Live(console=Console(file=output), auto_refresh=False))
            draw = lambda status: live.update(_panel(status), refresh=True)  # noqa: E731
        else:
            lines = _Lines(output)
            stack.callback(lines.flush)
            draw = lines.show
        yield show
    finally:
        with suppress(OSError, SystemExit):
            stack.close()


class _Lines:
    def __init__(self, output: TextIO) -> None:
        self._output = output
        self._printed_at = -math.inf
        self._printed = self._latest = ""

    def show(self, status: Status) -> None:
        self._latest = progress_line(status)
        if time.monotonic() - self._printed_at >= _SECONDS_PER_LINE:
            self.flush()

    def flush(self) -> None:
        if self._latest != self._printed:
            print(self._latest, file=self._output, flush=True)
            self._printed_at, self._printed = time.monotonic(), self._latest


def _panel(status: Status) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column()
    for name, value in status_facts(status).items():
        table.add_row(name, Text(value, style="bold" if name == "score" else ""))
    return Group(ProgressBar(total=status["step_budget"], completed=status["env_steps"], width=70), "\n", table)


def _cell_view() -> Callable[[Status], None] | None:
    """Return a view that draws in a notebook's cell, or None outside a notebook. It never imports IPython."""
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return None
    handle = ipython.display.display({"text/plain": "starting"}, raw=True, display_id=True)

    def show(status: Status) -> None:
        facts = status_facts(status)
        rows = "".join(f"<tr>{''.join(_CELL.format(escape(text)) for text in fact)}</tr>" for fact in facts.items())
        bar = f'<progress max="{status["step_budget"]}" value="{status["env_steps"]}" style="width: 30em"></progress>'
        html = f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'
        if status["step_budget"]:
            html = bar + html
        handle.update({"text/html": html, "text/plain": f"steps {facts.get('steps', 0)}"}, raw=True)

    return show
