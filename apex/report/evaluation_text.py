"""An evaluation in words."""

from typing import Any

from apex.report.number_text import number_text

_EXTRAS = {
    "return_5min": "after 5 minutes: {:,.1f}",
    "return_30min": "after 30 minutes: {:,.1f}",
    "human_share": "share of the human score: {:.1%}",
    "record_share": "share of the world record: {:.1%}",
    "frames": "frames per game: {:,.0f}",
}


def evaluation_text(result: dict[str, Any]) -> str:
    returns = result["returns"]
    lines = [
        f"{result['env']} at update {result['learner_steps']:,}",
        f"mean return: {number_text(result['mean'])}{_interval(result)}",
        f"episodes: {len(returns):,}, from {number_text(min(returns))} to {number_text(max(returns))}",
    ]
    lines += [text.format(result["extras"][name]) for name, text in _EXTRAS.items() if name in result["extras"]]
    return "\n".join(lines)


def evaluation_line(row: dict[str, Any]) -> str:
    interval = _interval(row) if row["episodes"] > 1 else ""
    return f"evaluation at {row['env_steps']:,} steps: mean return {number_text(row['mean_return'])}{interval}"


def _interval(result: dict[str, Any]) -> str:
    if result["ci_low"] is None:
        return ""
    return f" (95% interval {number_text(result['ci_low'])} to {number_text(result['ci_high'])})"
