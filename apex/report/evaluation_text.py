"""An evaluation in words."""

from typing import Any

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
        f"mean return: {result['mean']:,.1f}{_interval(result)}",
        f"episodes: {len(returns):,}, from {min(returns):,.1f} to {max(returns):,.1f}",
    ]
    lines += [text.format(result["extras"][name]) for name, text in _EXTRAS.items() if name in result["extras"]]
    return "\n".join(lines)


def evaluation_line(row: dict[str, Any]) -> str:
    interval = _interval(row) if row["episodes"] > 1 else ""
    return f"evaluation at {row['env_steps']:,} steps: mean return {row['mean_return']:,.1f}{interval}"


def _interval(result: dict[str, Any]) -> str:
    return "" if result["ci_low"] is None else f" (95% interval {result['ci_low']:,.1f} to {result['ci_high']:,.1f})"
