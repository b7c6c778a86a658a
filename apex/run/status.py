"""One snapshot of a run that answers "why is nothing happening?". It is `apex status --json`."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from statistics import mean
from typing import Any

from apex.run.bottleneck import find_bottleneck, mean_shares
from apex.run.demo_buffers import KINDS, kept_sizes
from apex.run.events import RETURN_WINDOW, Event
from apex.run.findings import ROWS, find_faults
from apex.run.manifest import RunManifest
from apex.run.progress import Progress
from apex.run.state import ACTOR, LEARNER, LEASE_SECONDS, Member, Run, probe_key, read_manifest, server_time
from apex.store.connection import Store

Status = dict[str, Any]

_SCORES = ("return", "human_share", "record_share")
_LONG_STEP = 5.0  # Seconds after which an actor's silence is the likely reason why the learner waits.


def read_status(run: Run) -> Status:
    progress, members, episodes = run.progress(), run.members(), run.latest_events("episodes", RETURN_WINDOW)
    if progress.revision != run.manifest.revision:
        run.manifest = read_manifest(run.store, run.name) or run.manifest
    settings = run.manifest.settings
    learner = members.get(LEARNER)
    actors = [_actor(name, member, progress) for name, member in members.items() if name.startswith(ACTOR)]
    state, reason = _explain(progress, learner, actors, run.manifest)
    bottleneck = None
    if state == "running" and learner and progress.anchor:
        bottleneck = find_bottleneck(learner.note.get("time"), mean_shares(actor["time"] for actor in actors))
    score, best = run.scores()
    frames_per_step = run.manifest.spaces["frames_per_step"]
    return {
        **_idle_status(run.store, run.name),
        "state": state,
        "reason": reason,
        "score": asdict(score) if score else None,
        "best": asdict(best) if best else None,
        "bottleneck": bottleneck,
        "findings": find_faults(run.latest_events("metrics", ROWS)[::-1], settings["agent"]),
        "env": settings["env"]["id"],
        "env_steps": progress.env_steps,
        "frames": progress.env_steps * frames_per_step if frames_per_step > 1 else None,
        "step_budget": settings["run"].get("steps"),
        "seconds_left": _seconds_left(progress, learner, settings["run"]) if state == "running" and learner else None,
        "learner_steps": progress.learner_steps,
        "episodes": progress.episodes,
        **{f"mean_{column}": _mean(episodes, column) for column in _SCORES},
        "replay": {
            "size": progress.replay.size,
            "capacity": run.storage.manifest.capacity,
            "inserted": progress.replay.inserted,
            "imported": progress.replay.imported,
            "sampled": progress.sampled,
            "dropped_updates": progress.replay.dropped,
            **kept_sizes(run),
        },
        "learner": {"process": learner.holder, **learner.note} if learner else None,
        "actors": sorted(actors, key=lambda actor: actor["id"]),
        "clients": _clients(members.values()),
    }


def status_without_run(store: Store, name: str) -> Status:
    wanted, said_at = store.call("HMGET", probe_key(name), "waiting_for", "time")
    if said_at and server_time(store, name) - float(said_at) < LEASE_SECONDS:
        return {**_idle_status(store, name), "reason": f"the learner waits for {wanted.decode()}"}
    return {**_idle_status(store, name), "reason": f"there is no run named {name!r} yet: start `apex learner`"}


def _clients(members: Iterable[Member]) -> list[dict[str, Any]]:
    """One client may have episodes with several actors."""
    seen = defaultdict(list)
    for member in members:
        for name, client in member.note.get("clients", {}).items():
            seen[name].append(client)
    return [
        {"name": name, "seconds_silent": min(part["seconds_silent"] for part in parts)}
        | {count: sum(part[count] for part in parts) for count in ("episodes", "steps")}
        for name, parts in sorted(seen.items())
    ]


def _idle_status(store: Store, name: str) -> Status:
    memory = store.memory()
    return {
        "run": name,
        "state": "waiting",
        **dict.fromkeys(("score", "best")),
        **dict.fromkeys(("reason", "bottleneck", "env", "frames", "step_budget", "seconds_left", "learner")),
        **{f"mean_{column}": None for column in _SCORES},
        **dict.fromkeys(("env_steps", "learner_steps", "episodes"), 0),
        "replay": dict.fromkeys(("size", "capacity", "inserted", "imported", "sampled", "dropped_updates", *KINDS), 0),
        "findings": {},
        "actors": [],
        "clients": [],
        "server": {
            "address": store.address,
            "used_memory": memory["used_memory"],
            "max_memory": memory["maxmemory"] or None,
        },
    }


def _mean(episodes: list[Event], column: str) -> float | None:
    """Unlike `fmean`, `mean` cannot overflow."""
    values = [float(episode.data[column]) for episode in episodes if column in episode.data]
    finite = list(filter(math.isfinite, values))
    return mean(finite) if finite else None


def _seconds_left(progress: Progress, learner: Member, limits: dict[str, Any]) -> float | None:
    """Until the nearest limit, at the present rates."""
    budgets = (
        (limits.get("steps"), progress.env_steps, learner.note.get("produced_per_second")),
        (limits.get("updates"), progress.learner_steps, learner.note.get("updates_per_second")),
    )
    times = [(budget - spent) / rate for budget, spent, rate in budgets if budget and rate]
    times += [0.0 for budget, spent, _ in budgets if budget and spent >= budget]
    if (until_time_limit := learner.note.get("seconds_left")) is not None:
        times.append(until_time_limit)
    return max(0.0, min(times)) if times else None


def _actor(name: str, member: Member, progress: Progress) -> dict[str, Any]:
    note = member.note
    has_weights = bool(note.get("weights_version"))
    return {
        "id": int(name.removeprefix(ACTOR)),
        "process": member.holder,
        "steps_per_second": note.get("steps_per_second", 0.0),
        "seconds_without_step": note.get("seconds_without_step"),
        "weight_age_updates": max(0, progress.learner_steps - note["weights_steps"]) if has_weights else None,
        "weight_age_seconds": max(0, progress.now - note["weights_version"] / 1000) if has_weights else None,
        "waiting_for": note.get("waiting_for"),
        "error": note.get("error"),
        "time": note.get("time"),
    }


def _explain(
    progress: Progress, learner: Member | None, actors: list[dict[str, Any]], manifest: RunManifest
) -> tuple[str, str]:
    if progress.finished:
        return "finished", progress.finished
    if learner is None:
        return "paused", "the learner has stopped: start it again to resume"
    if progress.trial and progress.trial.is_final:
        return "running", "training is over, and actors play the final evaluation"
    learner_waits = learner.note.get("waiting_for") or progress.anchor is None
    if not actors and learner_waits:
        command = manifest.command("actor", "--id", "0")
        return "waiting", f"the learner waits for actors, and there are none: start `{command}`"
    if actors and all(actor["waiting_for"] == "a client" for actor in actors):
        return (
            "waiting",
            "the actors wait for a client, and have heard none lately: connect one, as with `apex rollout`",
        )
    if learner_waits and (silence := min(actor["seconds_without_step"] or 0 for actor in actors)) >= _LONG_STEP:
        awaited = actors[0]["waiting_for"] or "the environment"
        return "running", f"no actor has stepped for {silence:,.0f} s: {awaited} is slow, or hangs"
    if progress.anchor is None:
        min_size = manifest.settings["replay"]["min_size"]
        return ("running", f"the learner waits for actors to fill the replay: {progress.replay.size:,} of {min_size:,}")
    if learner_waits and manifest.settings["env"]["id"] == "remote":
        return "running", "the learner waits for steps: more clients or episodes would speed the run up"
    if learner_waits:
        return "running", "the learner waits for actors: more actors would speed the run up"
    if any(actor["waiting_for"] and not actor["seconds_without_step"] for actor in actors):
        return "running", "actors wait for the learner, which sets the pace"
    return "running", "nobody waits"
