"""A run's status in words."""

from datetime import timedelta
from typing import Any

from apex.report.evaluation_text import score_text
from apex.report.number_text import number_text
from apex.run.status import Status

_MOST_CLIENTS = 20
_YEAR = 365 * 24 * 3600


def progress_line(status: Status) -> str:
    facts = [f"{name} {value}" for name, value in (_score_facts(status) | _training_facts(status)).items()]
    if status["state"] != "running":
        facts.append(f"{status['state']}: {status['reason']}")
    facts += [f"warning: {text.partition(':')[0]}" for text in status["findings"].values()]
    return printable(" | ".join(facts))


def status_facts(status: Status) -> dict[str, str]:
    replay, server = status["replay"], status["server"]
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
        age = actor["weight_age_updates"]
        weights = (
            "acts at random" if age is None else f"weights {age:,} updates ({actor['weight_age_seconds']:.1f} s) old"
        )
        facts[f"actor {actor['id']}"] = _member([f"{number_text(actor['steps_per_second'])} steps/s", weights], actor)
    for number, client in enumerate(status["clients"][:_MOST_CLIENTS], 1):
        silence = f", silent for {client['seconds_silent']:,.0f} s" * (client["seconds_silent"] >= 2)
        facts[f"client {number}"] = (
            f"{client['episodes']:,} open episodes, {client['steps']:,} steps{silence}, {client['name']}"
        )
    if (others := len(status["clients"]) - _MOST_CLIENTS) > 0:
        facts["clients"] = f"{others:,} more, which --json lists"
    return {name: printable(value) for name, value in facts.items()}


def status_text(status: Status) -> str:
    return facts_text(status_facts(status))


def facts_text(facts: dict[str, str]) -> str:
    width = max(10, *map(len, facts))
    return "\n".join(printable(f"{name:<{width}} {value}") for name, value in facts.items())


def printable(text: str) -> str:
    """Names and errors come from users and other hosts. A control character in one must not steer the terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def runs_text(lines: list[dict[str, Any]], address: str) -> str:
    if not lines:
        return f"there are no runs at {address}"
    cells = [
        [f"{value:,}" if isinstance(value, int) else printable(value or "-") for value in line.values()]
        for line in lines
    ]
    rows = [list(lines[0]), *cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def silence_text(actor: dict[str, Any]) -> str | None:
    return f"has not stepped for {seconds:,.0f} s" if (seconds := actor.get("seconds_without_step")) else None


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _score_facts(status: Status) -> dict[str, str]:
    score, best = status["score"], status["best"]
    facts = {"score": score_text(score) if score else "none yet"}
    if best and best != score:
        facts["best"] = score_text(best)
    return facts


def _training_facts(status: Status) -> dict[str, str]:
    learner, steps, budget = status["learner"] or {}, status["env_steps"], status["step_budget"]
    facts = {"steps": f"{steps:,}" + (f" of {budget:,}" if budget else "")}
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
