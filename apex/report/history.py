"""What the report shows of a run's rows, in constant memory."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from apex.core.arrays import Array
from apex.report.curve import Curve
from apex.report.plot import Evaluation
from apex.run.events import Stream

Row = Mapping[str, Any]

RATES = ("produced_per_second", "received_per_second", "consumed_per_second")
VALUES = ("value", "obtained_return")
SINGLE = ("loss", "sample_age", "policy_lag", "effective_share", "ratio")
"""Each has a chart to itself."""
_METRICS = ("time", "replay_size", *SINGLE, *VALUES, *RATES)
_EVALUATION = ("env_steps", "mean_return", "ci_low", "ci_high")


def shown_columns(stream: Stream, names: Iterable[str]) -> list[str]:
    """Those of a stream's columns that a history needs."""
    if stream == "episodes":
        return [
            name for name in names if name in ("env_steps", "return", "intervention_share") or name.startswith("info_")
        ]
    if stream == "metrics":
        return [name for name in names if name in _METRICS or name.startswith("action_")]
    return [name for name in names if name in (*_EVALUATION, "score")]


class History:
    def __init__(self) -> None:
        self.episodes: dict[str, Curve] = defaultdict(Curve)
        """The return and the chosen info values, against environment steps."""
        self.metrics: dict[str, Curve] = defaultdict(Curve)
        """Against seconds, since a learner may have no actors."""
        self.evaluations: list[Evaluation] = []

    def add_rows(self, stream: Stream, rows: Sequence[Row]) -> None:
        names = shown_columns(stream, dict.fromkeys(name for row in rows for name in row))
        self.add_columns(stream, {name: np.array([row.get(name) for row in rows], float) for name in names})

    def add_columns(self, stream: Stream, columns: Mapping[str, Array]) -> None:
        """They are the `shown_columns`, with NaN for an empty cell."""
        if stream == "evaluations":
            scores = columns.get("score", np.full(len(columns["env_steps"]), np.nan))
            self.evaluations += map(Evaluation, *(columns[name].tolist() for name in _EVALUATION), scores.tolist())
            return
        curves, x = (self.episodes, "env_steps") if stream == "episodes" else (self.metrics, "time")
        for name, values in columns.items():
            if name != x:
                curves[name].add(np.maximum(0, columns[x]), values)

    def scores(self) -> Curve:
        """The candidates' scores, against environment steps."""
        curve, in_order = Curve(), sorted(self.evaluations)
        curve.add(np.array([each.env_steps for each in in_order]), np.array([each.score for each in in_order]))
        return curve

    def replace(self, stream: Stream, other: "History") -> None:
        setattr(self, stream, getattr(other, stream))
