"""Draws reward.png: a run's returns and evaluations against its steps."""

import gc
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from apex.core.files import replacing
from apex.report.history import Curve, EvaluationPoint, drawable

_BLUE, _ORANGE = "#1f5fa8", "#d9730d"


def draw_rewards(
    path: Path, title: str, curve: Curve, evaluations: Sequence[EvaluationPoint], frames_per_step: int
) -> None:
    _draw(path, title, curve, evaluations, frames_per_step)
    gc.collect(1)  # A figure is a cycle that holds megabytes, and apex's commands seldom collect by themselves.


def _draw(path: Path, title: str, curve: Curve, evaluations: Sequence[EvaluationPoint], frames_per_step: int) -> None:
    # Importing matplotlib takes half a second, which commands that draw nothing should not pay.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(8, 4.5), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="environment steps", ylabel="episode return")
    axes.set_title(title, parse_math=False)
    if bins := curve.drawable_bins():
        steps, mean, deviation, low, high = np.array([(b.steps, b.mean, b.deviation, b.low, b.high) for b in bins]).T
        axes.plot(steps, mean, color=_BLUE, marker="o" if len(bins) < 10 else "", label="mean")
        spread = np.maximum(low, mean - deviation), np.minimum(high, mean + deviation)
        axes.fill_between(steps, *spread, color=_BLUE, alpha=0.25, linewidth=0, label="± standard deviation")
        axes.fill_between(steps, low, high, color=_BLUE, alpha=0.1, linewidth=0, label="minimum to maximum")
    if evaluations:
        steps, mean, low, high = drawable(evaluations).T[:4]
        errors = np.maximum(0, (mean - low, high - mean))
        axes.errorbar(steps, mean, errors, fmt="o", color=_ORANGE, label="evaluation, 95% interval")
    if bins or evaluations:
        figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    else:
        axes.text(0.5, 0.5, "no episode has ended yet", transform=axes.transAxes, ha="center")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if frames_per_step > 1:
        top = axes.secondary_xaxis(
            "top", functions=(lambda x: np.multiply(x, frames_per_step), lambda x: np.divide(x, frames_per_step))
        )
        top.set_xlabel("frames")
        top.xaxis.set_major_formatter(EngFormatter(sep=""))
    with replacing(path) as file:
        figure.savefig(file, format="png")
