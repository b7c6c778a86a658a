"""Groups of runs as interquartile means with bootstrap bands (Agarwal et al., 2021), drawn or as a table."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from apex.replay.fields import Array
from apex.store.errors import UsageError
from apex.store.files import replace_file, replacing

FORMATS = (".png", ".pdf", ".svg", ".csv")
_POINTS, _RESAMPLES = 200, 2000


class Band(NamedTuple):
    label: str
    runs: int
    x: Array
    middle: Array
    low: Array
    high: Array


def smoothed(values: Array, rows: int) -> Array:
    """The mean of the last `rows` values, or at the start, of all so far."""
    sums, ends = np.concatenate([[0], values.cumsum()]), np.arange(1, len(values) + 1)
    starts = np.maximum(0, ends - rows)
    means: Array = (sums[ends] - sums[starts]) / (ends - starts)
    return means


def interquartile_mean(values: Array) -> Array:
    """Over the first axis. A quarter of the values, rounded down, is dropped at each end."""
    dropped = len(values) // 4
    mean: Array = np.sort(values, axis=0)[dropped : len(values) - dropped].mean(axis=0)
    return mean


def band(label: str, curves: Sequence[tuple[Array, Array]]) -> Band:
    """Over the stretch that every run covers, with a 95% interval from resampling the runs."""
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    if first > last:
        raise UsageError(f"the runs of {label!r} have no stretch in common: plot them apart, or choose another --x")
    grid = np.linspace(first, last, _POINTS if first < last else 1)
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    picks = np.random.default_rng(0).integers(len(curves), size=(len(curves), _RESAMPLES))
    low, high = np.percentile(interquartile_mean(values[picks]), [2.5, 97.5], axis=0)
    return Band(label, len(curves), grid, interquartile_mean(values), low, high)


def write_bands(path: Path, bands: Sequence[Band], x: str, y: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".csv":
        return _write_table(path, bands, x, y)
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(8, 4.5), dpi=110, layout="constrained")
    axes, lines = figure.add_subplot(), []
    for each in bands:
        lines += axes.plot(each.x, each.middle, marker="o" if len(each.x) == 1 else "")
        axes.fill_between(each.x, each.low, each.high, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    labels = [f"{each.label} ({each.runs} runs)" if each.runs > 1 else each.label for each in bands]
    for text in figure.legend(lines, labels, loc="outside lower center", frameon=False).get_texts():
        text.set_parse_math(False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
    return None


def _write_table(path: Path, bands: Sequence[Band], x: str, y: str) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["label", "runs", _as_text(x), _as_text(y), "low", "high"])
    for each in bands:
        writer.writerows([_as_text(each.label), each.runs, *point] for point in np.array(each[2:]).T.tolist())
    replace_file(path, text.getvalue().encode())


def _as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
