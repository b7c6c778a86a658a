"""Runs as one self-contained HTML page: report.html, and what `apex monitor --serve` shows."""

import base64
import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any

from apex.report.charts import charts_of
from apex.report.run_view import RunView

Groups = Mapping[str, Sequence[RunView]]

_CREATOR = "Made by apex"
_SHOWN = ("name", "state", "reason", "since", "facts", "live_facts", "settings")


def describe(groups: Groups) -> list[dict[str, Any]]:
    """All that the page says of the runs in words."""
    return [
        {"group": label, "colour": colour} | {name: getattr(view, name) for name in _SHOWN}
        for colour, (label, views) in enumerate(groups.items())
        for view in views
    ]


def render_report(groups: Groups, *, creator: str = _CREATOR) -> bytes:
    """A page that holds its data, and says when it was written."""
    past = {label: [view.for_a_file() for view in views] for label, views in groups.items()}
    return render_page({"written": time.time(), "runs": describe(past), "charts": charts_of(past)}, creator)


def render_page(data: dict[str, Any] | None = None, creator: str = _CREATOR) -> bytes:
    """Without `data`, the page keeps asking its server for that."""
    embedded = json.dumps(data, allow_nan=False).replace("<", "\\u003c")
    style, scripts, policy = _assets()
    return (
        f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="generator" content="{creator}"><meta http-equiv="Content-Security-Policy" content="{policy}">
<title>apex</title><style>{style}</style></head>
<body><p id="notice" role="status"></p><main><div id="runs"></div>
<label>Draw against <select id="axis">
<option value="steps">environment steps</option><option value="time">seconds of training</option>
</select></label>
<div id="charts"></div><details><summary>Settings</summary><dl id="settings"></dl></details></main>
<script type="application/json" id="data">{embedded}</script>
""".encode()
        + scripts
        + b"</body></html>\n"
    )


@cache
def _assets() -> tuple[str, bytes, str]:
    """The style, the scripts, and a policy that lets only those scripts run, and load nothing from elsewhere."""
    ours = resources.files("apex.report")
    scripts = [
        (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes(),
        (ours / "page.js").read_bytes(),
    ]
    hashes = " ".join(f"'sha256-{base64.b64encode(hashlib.sha256(each).digest()).decode()}'" for each in scripts)
    policy = (
        f"default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; connect-src 'self'; script-src {hashes}"
    )
    style = (ours / "page.css").read_text(encoding="utf-8")
    return style, b"".join(b"<script>" + each + b"</script>" for each in scripts), policy
