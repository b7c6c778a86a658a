"""The table in which `apex eval` compares groups of runs, as text or as CSV."""

import csv
import io
from typing import Any

from apex.report.comparison import as_text
from apex.report.text import aligned, number_text, printable

Row = dict[str, Any]

_ADVICE = {
    "lower": "lower: it is below the highest by more than the 95% interval of their difference.",
    "within the noise": "within the noise: other seeds or episodes may well reverse its order with the highest.",
    "too few seeds to tell": "too few seeds to tell: train at least two of each, as with `apex train --seeds 5`.",
    "alone on its task": "alone on its task: no other group has its environment. --env and --set give all the same.",
}


def scoreboard_text(rows: list[Row]) -> str:
    header = ["group", "seeds", "score", "95% interval", "worst seed", "against the highest"]
    lines = [aligned([header, *map(_cells, rows)]), ""]
    metrics = " or ".join(dict.fromkeys(printable(row["metric"]) for row in rows))
    lines.append(f"A score is the mean {metrics} over the seeds, each on the same {rows[0]['episodes']:,} episodes.")
    if any(row["seeds"] == 1 for row in rows):
        lines.append("The interval of a single seed says nothing of other seeds.")
    if len(rows) > 1:
        lines += [advice for verdict, advice in _ADVICE.items() if any(row["verdict"] == verdict for row in rows)]
    return "\n".join(lines)


def _cells(row: Row) -> list[str]:
    seeds = f"{row['seeds']} of {row['seeds'] + row['unscored']}" if row["unscored"] else str(row["seeds"])
    interval = "" if row["ci_low"] is None else f"{number_text(row['ci_low'])} to {number_text(row['ci_high'])}"
    worst = f"{number_text(row['worst'])} (seed {row['worst_seed']})"
    return [printable(row["group"]), seeds, number_text(row["score"]), interval, worst, row["verdict"]]


def scoreboard_csv(rows: list[Row]) -> str:
    """Each setting that differs has a column."""
    flat = [{name: cell for name, cell in row.items() if not isinstance(cell, dict)} | row["settings"] for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in flat for name in row)), lineterminator="\n")
    writer.writeheader()
    for row in flat:
        writer.writerow({name: as_text(cell) if isinstance(cell, str) else cell for name, cell in row.items()})
    return text.getvalue().rstrip("\n")
