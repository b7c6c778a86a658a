"""Statuses, scores, evaluations and numbers as text."""

import time
from datetime import timedelta
from typing import Any

from apex.run.status import Status

_MOST_CLIENTS = 20
_YEAR = 365 * 24 * 3600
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
    score = result["score"]
    if score["metric"] != "return":
        lines.insert(1, f"score: {score['metric']} {number_text(score['mean'])}{_interval(score)}")
    for name, mean in result["extras"].items():
        if name == "info_is_success":
            lines.append(f"success rate: {mean:.0%}")
        elif name.startswith("info_") or name == "intervention_share":
            lines.append(f"mean {name}: {number_text(mean)}")
    lines += [text.format(result["extras"][name]) for name, text in _EXTRAS.items() if name in result["extras"]]
    return "\n".join(lines)


def score_text(score: dict[str, Any]) -> str:
    """Describe a score, as in "487.2 ± 9.1 at step 12,000"."""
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


def number_text(value: float) -> str:
    """Write a number with at least 3 significant digits, as in 0.0213, 9.57, 475.0, 12,345.6 and 1.8e+308."""
    if abs(value) >= 1e15:
        return f"{value:.3g}"
    return f"{value:,.1f}" if abs(value) >= 10 else str(float(f"{value:.3g}"))


def progress_line(status: Status) -> str:
    facts = [f"{name} {value}" for name, value in (_score_facts(status) | _training_facts(status)).items()]
    if status["state"] != "running":
        facts.append(f"{status['state']}: {status['reason']}")
    facts += [f"warning: {text.partition(':')[0]}" for text in status["findings"].values()]
    return printable(" | ".join(facts))


def status_facts(status: Status) -> dict[str, str]:
    """Return the rows of `apex status`, by their names."""
    replay = status["replay"]
    server = status["server"]
    facts = {"run": f"{status['run']} ({status['env']})" if status["env"] else status["run"]}
    facts |= _score_facts(status) if status["env"] else {}
    facts[status["state"]] = status["reason"]
    if slowest := status["bottleneck"]:
        facts["bottleneck"] = "{role}, {share:.0%} of the time in {stage}: {remedy}".format(**slowest)
    for number, text in enumerate(status["findings"].values(), 1):
        facts["warning" if number == 1 else f"warning {number}"] = text
    if status["env"]:
        facts |= _training_facts(status)
        fill = f"{replay['size']:,} of {replay['capacity']:,} items ({replay['size'] / replay['capacity']:.0%})"
        facts["replay"] = f"{fill}, {replay['inserted']:,} inserted, {replay['sampled']:,} sampled"
        if kept := [f"{replay[kind]:,} items of {kind}" for kind in ("demos", "interventions") if replay[kind]]:
            facts["kept"] = " and ".join(kept)
    limit = f" of {size_text(server['max_memory'])}" if server["max_memory"] else ""
    facts["server"] = f"{size_text(server['used_memory'])}{limit} in use at {server['address']}"
    if learner := status["learner"]:
        facts["learner"] = _member([f"{learner.get('updates_per_second', 0):,.0f} updates/s"], learner)
    for actor in status["actors"]:
        facts[f"actor {actor['id']}"] = actor_text(actor)
    for number, client in enumerate(status["clients"][:_MOST_CLIENTS], 1):
        silence = f", silent for {client['seconds_silent']:,.0f} s" if client["seconds_silent"] >= 2 else ""
        facts[f"client {number}"] = (
            f"{client['episodes']:,} open episodes, {client['steps']:,} steps{silence}, {client['name']}"
        )
    others = len(status["clients"]) - _MOST_CLIENTS
    if others > 0:
        facts["clients"] = f"{others:,} more, which --json lists"
    return {name: printable(value) for name, value in facts.items()}


def actor_text(actor: dict[str, Any]) -> str:
    if "gone_since" in actor:
        since = actor["gone_since"] and time.strftime(
            " since %Y-%m-%d %H:%M:%S %Z", time.localtime(actor["gone_since"])
        )
        return _member([f"gone{since or ''}: {actor['cause']}"], actor)
    age = actor["weight_age_updates"]
    weights = "acts at random" if age is None else f"weights {age:,} updates ({actor['weight_age_seconds']:.1f} s) old"
    return _member([f"{number_text(actor['steps_per_second'])} steps/s", weights], actor)


def status_text(status: Status) -> str:
    return facts_text(status_facts(status))


def facts_text(facts: dict[str, str]) -> str:
    width = max(10, *map(len, facts))
    return "\n".join(printable(f"{name:<{width}} {value}") for name, value in facts.items())


def printable(text: str) -> str:
    """Escape control characters, so that a name or an error from another host cannot steer the terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def runs_text(lines: list[dict[str, Any]], address: str) -> str:
    if not lines:
        return f"there are no runs at {address}"
    cells = [
        [f"{value:,}" if isinstance(value, int) else printable(value or "-") for value in line.values()]
        for line in lines
    ]
    return aligned([list(lines[0]), *cells])


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def silence_text(actor: dict[str, Any]) -> str | None:
    seconds = actor.get("seconds_without_step")
    return f"has not stepped for {seconds:,.0f} s" if seconds else None


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _score_facts(status: Status) -> dict[str, str]:
    score, best = status["score"], status["best"]
    facts = {"score": score_text(score) if score else "none yet"}
    if best and best != score:
        facts["best"] = score_text(best)
    return facts


def _training_facts(status: Status) -> dict[str, str]:
    learner = status["learner"] or {}
    facts = {"steps": f"{status['env_steps']:,}"}
    if status["step_budget"]:
        facts["steps"] += f" of {status['step_budget']:,}"
    if status["frames"]:
        facts["frames"] = f"{status['frames']:,}"
    if status["mean_return"] is not None:
        facts["return"] = number_text(status["mean_return"])
    for reference in ("human", "record"):
        if (share := status[f"mean_{reference}_share"]) is not None:
            facts["return"] += f", {share:.0%} of {reference}"
    facts["episodes"] = f"{status['episodes']:,}"
    facts["updates"] = f"{status['learner_steps']:,}"
    if "produced_per_second" in learner:
        rates = ("produced", "received", "consumed")
        facts["per second"] = ", ".join(f"{learner[f'{rate}_per_second']:,.0f} {rate}" for rate in rates)
    if learner.get("ratio") is not None:
        facts["ratio"] = f"{learner['ratio']:.2f}"
    if (seconds := status["seconds_left"]) is not None:
        facts["time left"] = str(timedelta(seconds=round(seconds))) if seconds < _YEAR else "over a year"
    return facts


def _member(facts: list[str], member: dict[str, Any]) -> str:
    if silence := silence_text(member):
        facts.append(silence)
    if member.get("waiting_for"):
        facts.append(f"waits for {member['waiting_for']}")
    if member.get("error"):
        facts.append(f"last error: {member['error']}")
    return ", ".join([*facts, member["process"]])
