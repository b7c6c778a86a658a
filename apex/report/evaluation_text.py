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
    if result["horizon"]:
        lines.append(f"horizon: episodes are cut at {result['horizon']:,} steps")
    if (score := result["score"])["metric"] != "return":
        lines.insert(1, f"score: {score['metric']} {number_text(score['mean'])}{_interval(score)}")
    for name, mean in result["extras"].items():
        if name == "info_is_success":
            lines.append(f"success rate: {mean:.0%}")
        elif name.startswith("info_") or name == "intervention_share":
            lines.append(f"mean {name}: {number_text(mean)}")
    lines += [text.format(result["extras"][name]) for name, text in _EXTRAS.items() if name in result["extras"]]
    return "\n".join(lines)


def score_text(score: dict[str, Any]) -> str:
    """Such as "487.2 ± 9.1 at step 12,000"."""
    words = [number_text(score["mean"])]
    if score["episodes"] > 1:
        words.append(f"± {number_text(score['ci_high'] - score['mean'])}")
    if score["metric"] != "return":
        words.append(f"of {score['metric']}")
    if score["intervention_share"]:
        words.append(f"with help at {score['intervention_share']:.1%} of its steps")
    if score["horizon"]:
        words.append(f"over {score['horizon']:,} steps")
    return f"{' '.join(words)} at step {score['env_steps']:,}"


def evaluation_line(row: dict[str, Any]) -> str:
    interval = _interval(row) if row["episodes"] > 1 else ""
    return f"evaluation at {row['env_steps']:,} steps: mean return {number_text(row['mean_return'])}{interval}"


def _interval(result: dict[str, Any]) -> str:
    if result["ci_low"] is None:
        return ""
    return f" (95% interval {number_text(result['ci_low'])} to {number_text(result['ci_high'])})"
