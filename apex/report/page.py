"""A run as one self-contained HTML page: report.html, and what `apex monitor --serve` shows."""

import base64
import hashlib
from html import escape
from importlib import resources
from typing import Any

from apex.report.charts import chart
from apex.report.history import RATES, History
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
_ACTOR_COLUMNS = ("id", "process", "steps/s", "weight age, updates", "waits for", "last error")


def render_page(status: Status, history: History) -> str:
    facts = {name: text for name, text in status_facts(status).items() if not name.startswith("actor ")}
    title, metrics = escape(facts.pop("run")), history.metrics
    episodes = {"return": history.episodes["return"]} | history.episodes
    charts = [
        *(chart(name, "environment steps", {name: curve}, spread=True) for name, curve in episodes.items()),
        chart("loss", "seconds", {"loss": metrics["loss"]}),
        chart("rates", "seconds", {name.partition("_")[0]: metrics[name] for name in RATES}),
        chart("ratio", "seconds", {"ratio": metrics["ratio"]}),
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
