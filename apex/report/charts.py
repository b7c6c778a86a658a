"""Small line charts as inline SVG. They take a millisecond, so a live page can redraw all of them."""

import math
from collections.abc import Mapping
from html import escape

from apex.report.curve import Curve

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 210, 48, 14, 10, 24


def chart(title: str, x_name: str, curves: Mapping[str, Curve], *, spread: bool = False) -> str:
    """With `spread`, a band shows one standard deviation."""
    series = {name: bins for name, curve in curves.items() if (bins := curve.drawable_bins())}
    legend = "".join(f'<span class="s{i}">{escape(name)}</span>' for i, name in enumerate(series)) * (len(curves) > 1)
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
        shapes.append(f'<polygon class="s{index}" points="{" ".join(low + high[::-1])}"/>' * spread)
        shapes.append(f'<polyline class="s{index}" points="{" ".join(line[:1] + line)}"/>')
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}"'
    return f"{head}<svg {frame}>{''.join(shapes)}</svg></figure>"


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose both."""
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
