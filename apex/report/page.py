"""A run as one self-contained HTML page: report.html, and what `apex monitor --serve` shows."""

import base64
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from html import escape
from importlib import resources
from typing import Any

from apex.report.history import RATES, SINGLE, VALUES, Curve, History
from apex.report.text import number_text, silence_text, status_facts
from apex.run.status import Status

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 210, 48, 14, 10, 24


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
    title = escape(facts.pop("run"))
    metrics = history.metrics
    episodes = {"return": history.episodes["return"]} | history.episodes
    charts = [
        _chart("score", "environment steps", {"score": history.scores()}, spread=True),
        *(_chart(name, "environment steps", {name: curve}, spread=True) for name, curve in episodes.items()),
        _chart(
            "value", "seconds", dict(zip(("predicted", "obtained"), (metrics[name] for name in VALUES), strict=True))
        ),
        *_action_charts(metrics),
        *(_chart(name, "seconds", {name: metrics[name]}) for name in SINGLE),
        _chart("rates", "seconds", {name.partition("_")[0]: metrics[name] for name in RATES}),
        _chart("replay fill", "seconds", {"items": metrics["replay_size"]}),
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
    """Draw the actions' statistics. If there are more curves than colours, show those that end highest."""
    groups: dict[str, dict[str, Curve]] = defaultdict(dict)
    for name, curve in list(metrics.items()):
        match = re.fullmatch(r"action_(mean_|std_)?([-\d_]+)", name)
        if match and curve.bins():
            groups[_ACTION_TITLES[match[1]]][match[2]] = curve
    charts = []
    for title, curves in (groups or {"top action's share": {"top": metrics["action_top_share"]}}).items():
        shown = sorted(curves, key=lambda name: [-last.mean for last in curves[name].bins()[-1:]])[:_COLOURS]
        charts.append(_chart(title, "seconds", {name: curve for name, curve in curves.items() if name in shown}))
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


def _chart(title: str, x_name: str, curves: Mapping[str, Curve], *, spread: bool = False) -> str:
    """Draw curves as inline SVG. With `spread`, a band shows one standard deviation."""
    series = {name: bins for name, curve in curves.items() if (bins := curve.drawable_bins())}
    legend = "".join(f'<span class="s{i}">{escape(name)}</span>' for i, name in enumerate(series))
    if len(curves) == 1:
        legend = ""
    head = f"<figure><figcaption><b>{escape(title)}</b> by {escape(x_name)}{legend}</figcaption>"
    if not series:
        return f'{head}<p class="empty">nothing yet</p></figure>'
    edges = {
        name: [(max(b.low, b.mean - spread * b.deviation), min(b.high, b.mean + spread * b.deviation)) for b in bins]
        for name, bins in series.items()
    }
    values = [value for pairs in edges.values() for pair in pairs for value in pair]
    xs = _ticks(0, max(bins[-1].steps for bins in series.values()))
    ys = _ticks(min(values) if spread else min(0, *values), max(values))

    def across(x: float) -> float:
        return round(_LEFT + (x - xs[0]) / (xs[-1] - xs[0]) * (_WIDTH - _LEFT - _RIGHT), 1)

    def down(y: float) -> float:
        return round(_TOP + (ys[-1] - y) / (ys[-1] - ys[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    shapes = [f'<text x="{across(x)}" y="{_HEIGHT - 6}" text-anchor="middle">{_short(x)}</text>' for x in xs]
    for y in ys:
        shapes.append(f'<path class="grid" d="M{_LEFT} {down(y)}H{_WIDTH - _RIGHT}"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{down(y) + 4}" text-anchor="end">{_short(y)}</text>')
    for index, (name, bins) in enumerate(series.items()):
        low, high = (
            [f"{across(b.steps)},{down(pair[side])}" for b, pair in zip(bins, edges[name], strict=True)]
            for side in (0, 1)
        )
        line = [f"{across(b.steps)},{down(b.mean)}" for b in bins]
        if spread:
            shapes.append(f'<polygon class="s{index}" points="{" ".join(low + high[::-1])}"/>')
        shapes.append(f'<polyline class="s{index}" points="{" ".join(line[:1] + line)}"/>')
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}"'
    return f"{head}<svg {frame}>{''.join(shapes)}</svg></figure>"


def _ticks(low: float, high: float) -> list[float]:
    """Return round numbers for an axis that reaches from `low` to `high`."""
    span = max(high - low, 1e-3 * abs(high), 1e-300) if low or high else 1
    power = 10.0 ** math.floor(math.log10(span / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e4 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"
