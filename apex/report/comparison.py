"""Groups of runs as interquartile means with bootstrap bands (Agarwal et al., 2021), drawn or as a table."""

import csv
import io
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.core.files import Output
from apex.errors import UsageError
from apex.report.history import drawable

FORMATS = (".png", ".pdf", ".svg", ".csv", ".html")
CREATOR = "Made by apex plot"
MARK = CREATOR.encode() + rb"|\Alabel,runs,[^\n]*,low,high\n"
"""What tells a figure or a table of this module from any other file."""
_POINTS, _RESAMPLES = 200, 2000
_FEWEST_TO_RESAMPLE = 10
"""With fewer runs, a 95% bootstrap interval holds the true value too seldom: with 3 runs, about 75% of the time."""
_HEADROOM = 2.0**-64
"""Any floats can be summed once they are multiplied by this, which changes none of their digits."""


class Band(NamedTuple):
    label: str
    runs: int
    x: Array
    middle: Array
    low: Array
    high: Array
    seeds: Array
    """Each run's own curve, [runs, points]."""
    marks: Sequence[float] = ()
    """Where a run's settings were changed."""

    @property
    def legend(self) -> str:
        if self.runs == 1:
            return self.label
        shaded = "lowest to highest" if self.runs < _FEWEST_TO_RESAMPLE else "95% interval"
        return f"{self.label} ({self.runs} runs, {shaded})"


def smoothed(values: Array, rows: int) -> Array:
    """The mean of the last `rows` values, or at the start, of all so far.

    A window is the start of one block of `rows` values, and the end of the block before. The difference of two
    running totals would be simpler, but after one huge value it would lose the digits of all that follow.
    """
    rows = min(rows, len(values))
    blocks = np.pad(values, (0, -len(values) % rows)).reshape(-1, rows)
    blocks *= _HEADROOM
    sums = blocks.cumsum(axis=1)
    np.cumsum(blocks[:, ::-1], axis=1, out=blocks[:, ::-1])
    sums[1:, :-1] += blocks[:-1, 1:]
    sums[0] /= np.arange(1, rows + 1)
    sums[1:] /= rows
    return _restored(sums.ravel()[: len(values)])


def _restored(values: Array) -> Array:
    """Takes the headroom away, in place. Rounding must not carry a mean past the largest float."""
    largest = np.finfo(float).max * _HEADROOM
    np.clip(values, -largest, largest, out=values)
    values /= _HEADROOM
    return values


def interquartile_mean(values: Array) -> Array:
    """Average over the first axis. A quarter of the values, rounded down, is dropped at each end."""
    dropped = len(values) // 4
    mean: Array = np.sort(values, axis=0)[dropped : len(values) - dropped].mean(axis=0)
    return mean


def band(label: str, curves: Sequence[tuple[Array, Array]]) -> Band:
    """The runs' interquartile mean, over the stretch that all of them cover.

    Around it is a 95% interval from resampling the runs, or if they are too few for that, their range.
    """
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    if first > last:
        raise UsageError(f"the runs of {label!r} have no stretch in common: plot them apart, or choose another --x")
    grid = np.linspace(first, last, _POINTS if first < last else 1)
    values = np.array([np.interp(grid, x, y * _HEADROOM) for x, y in curves])
    if len(curves) < _FEWEST_TO_RESAMPLE:
        low, high = values.min(axis=0), values.max(axis=0)
    else:
        picks = np.random.default_rng(0).integers(len(curves), size=(len(curves), _RESAMPLES))
        low, high = np.percentile(interquartile_mean(values[picks]), [2.5, 97.5], axis=0)
    middle = _restored(interquartile_mean(values))
    return Band(label, len(curves), grid, middle, _restored(low), _restored(high), _restored(values))


def write_bands(output: Output, bands: Sequence[Band], x: str, y: str) -> None:
    suffix = output.path.suffix.lower()
    if suffix == ".csv":
        return _write_table(output, bands, x, y)
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(8, 4.5), dpi=110, layout="constrained")
    axes, lines = figure.add_subplot(), []
    for each in bands:
        places, middle, low, high = drawable([each.x, each.middle, each.low, each.high])
        lines += axes.plot(places, middle, marker="o" if len(places) == 1 else "")
        axes.fill_between(places, low, high, color=lines[-1].get_color(), alpha=0.15, linewidth=0)
        if each.runs > 1:
            axes.plot(places, drawable(each.seeds).T, color=lines[-1].get_color(), alpha=0.4, linewidth=0.6, zorder=1)
        for mark in each.marks:
            axes.axvline(mark, color=lines[-1].get_color(), linestyle=":")
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    labels = [each.legend for each in bands]
    legend = figure.legend(lines, [""] * len(lines), loc="outside lower center", frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):  # The legend would hide one that starts with "_".
        text.set(text=textwrap.fill(label, 100), parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    with output.open() as file:
        figure.savefig(file, format=suffix[1:], metadata={"Creator": CREATOR})
    return None


def _write_table(output: Output, bands: Sequence[Band], x: str, y: str) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["label", "runs", as_text(x), as_text(y), "low", "high"])
    for each in bands:
        writer.writerows(
            [as_text(each.label), each.runs, *point]
            for point in np.array([each.x, each.middle, each.low, each.high]).T.tolist()
        )
    with output.open() as file:
        file.write(text.getvalue().encode())


def as_text(cell: str) -> str:
    """Quote a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
