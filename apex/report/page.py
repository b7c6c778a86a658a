"""A run as one self-contained HTML page: report.html, and what `apex monitor --serve` shows."""

import base64
import hashlib
import re
from collections import defaultdict
from html import escape
from importlib import resources
from typing import Any

from apex.report.charts import chart
from apex.report.curve import Curve
from apex.report.history import RATES, SINGLE, VALUES, History
from apex.report.number_text import number_text
from apex.report.status_text import silence_text, status_facts
from apex.run.status import Status

_STYLE = (resources.files("apex.report") / "page.css").read_text(encoding="utf-8")
_REFRESH = """
if (location.protocol === "http:") setInterval(async () => {
  try {
    const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
    document.querySelector("main").replaceWith(page.querySelector("main"));
    document.body.className = "";
  } catch { document.body.className = "stale"; }
}, 2000);
"""
_REFRESH_HASH = base64.b64encode(hashlib.sha256(_REFRESH.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'unsafe-inline'; connect-src 'self'; script-src 'sha256-{_REFRESH_HASH}'"
_ACTION_TITLES = {None: "shares of actions", "mean_": "mean action", "std_": "deviation of actions"}
_COLOURS = 8
_ACTOR_COLUMNS = ("id", "process", "steps/s", "weight age, updates", "waits for", "last error")


def render_page(status: Status, history: History) -> str:
    facts = {name: text for name, text in status_facts(status).items() if not name.startswith("actor ")}
    title, metrics = escape(facts.pop("run")), history.metrics
    episodes = {"return": history.episodes["return"]} | history.episodes
    charts = [
        chart("score", "environment steps", {"score": history.scores()}, spread=True),
        *(chart(name, "environment steps", {name: curve}, spread=True) for name, curve in episodes.items()),
        chart(
            "value", "seconds", dict(zip(("predicted", "obtained"), (metrics[name] for name in VALUES), strict=True))
        ),
        *_action_charts(metrics),
        *(chart(name, "seconds", {name: metrics[name]}) for name in SINGLE),
        chart("rates", "seconds", {name.partition("_")[0]: metrics[name] for name in RATES}),
        chart("replay fill", "seconds", {"items": metrics["replay_size"]}),
    ]
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{title}</title><style>{_STYLE}</style></head>
<body><main><h1>{title}</h1>
<dl>{"".join(f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in facts.items())}</dl>
<section>{"".join(charts)}</section>
<h2>Actors</h2>{_actors(status["actors"])}</main><script>{_REFRESH}</script></body></html>
"""


def _action_charts(metrics: dict[str, Curve]) -> list[str]:
    """Of more curves than there are colours, those are shown that end highest."""
    groups: dict[str, dict[str, Curve]] = defaultdict(dict)
    for name, curve in list(metrics.items()):
        if (match := re.fullmatch(r"action_(mean_|std_)?([-\d_]+)", name)) and curve.bins():
            groups[_ACTION_TITLES[match[1]]][match[2]] = curve
    charts = []
    for title, curves in (groups or {"top action's share": {"top": metrics["action_top_share"]}}).items():
        shown = sorted(curves, key=lambda name: [-last.mean for last in curves[name].bins()[-1:]])[:_COLOURS]
        charts.append(chart(title, "seconds", {name: curve for name, curve in curves.items() if name in shown}))
    return charts


def _actors(actors: list[dict[str, Any]]) -> str:
    if not actors:
        return '<p class="empty">none is running</p>'
    rows = ["".join(f"<th>{name}</th>" for name in _ACTOR_COLUMNS)]
    for actor in actors:
        age = "acts at random" if actor["weight_age_updates"] is None else f"{actor['weight_age_updates']:,}"
        cells = (
            actor["id"],
            actor["process"],
            ", ".join(filter(None, (number_text(actor["steps_per_second"]), silence_text(actor)))),
            age,
            actor["waiting_for"],
            actor["error"],
        )
        rows.append("".join(f"<td>{escape('' if cell is None else str(cell))}</td>" for cell in cells))
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
