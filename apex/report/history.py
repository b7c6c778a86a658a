"""What the report shows of a run's rows, in constant memory."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from apex.report.curve import Curve
from apex.report.plot import Evaluation

Row = Mapping[str, Any]

RATES = ("produced_per_second", "received_per_second", "consumed_per_second")
_METRICS = ("loss", "ratio", "replay_size", *RATES)


class History:
    """A row's values are numbers, or their text from a CSV file."""

    def __init__(self) -> None:
        self.episodes: dict[str, Curve] = defaultdict(Curve)
        """The return and the chosen info values, against environment steps."""
        self.metrics: dict[str, Curve] = defaultdict(Curve)
        """Against seconds, since a learner may have no actors."""
        self.evaluations: list[Evaluation] = []

    def add(self, stream: str, row: Row) -> None:
        if stream == "evaluations":
            scores = (float(row[name]) for name in ("mean_return", "ci_low", "ci_high"))
            self.evaluations.append(Evaluation(int(row["env_steps"]), *scores))
        elif stream == "episodes":
            for name, value in row.items():
                if name == "return" or (name.startswith("info_") and value != ""):
                    self.episodes[name].add(int(row["env_steps"]), float(value))
        else:
            for name in _METRICS:
                if row.get(name) not in (None, ""):
                    self.metrics[name].add(max(0, round(float(row["time"]))), float(row[name]))
