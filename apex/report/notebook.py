"""Shows progress in the cell of a notebook."""

import sys
from collections.abc import Callable
from html import escape

from apex.report.status_text import status_facts
from apex.run.status import Status

_CELL = '<td style="text-align: left; padding: 0 1em 0 0">{}</td>'


def cell_view() -> Callable[[Status], None] | None:
    """None outside a kernel. IPython is never imported for this."""
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return None
    handle = ipython.display.display({"text/plain": "starting"}, raw=True, display_id=True)

    def show(status: Status) -> None:
        facts = status_facts(status)
        rows = "".join(f"<tr>{''.join(_CELL.format(escape(text)) for text in fact)}</tr>" for fact in facts.items())
        bar = f'<progress max="{status["step_budget"]}" value="{status["env_steps"]}" style="width: 30em"></progress>'
        html = f'{bar * bool(status["step_budget"])}<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'
        handle.update({"text/html": html, "text/plain": f"steps {facts.get('steps', 0)}"}, raw=True)

    return show
