"""`apex status --json`: what a run is doing, and why."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict
from statistics import mean
from typing import Any

from apex.errors import ApexError
from apex.run.connecting import RunAddress, readable
from apex.run.demo_buffers import KINDS, demo_buffer_sizes
from apex.run.events import RETURN_WINDOW, Event
from apex.run.findings import METRIC_ROWS, faults_in_episodes, find_bottleneck, find_faults, mean_shares
from apex.run.rate_limiter import RateLimiter
from apex.run.state import (
    ACTOR,
    LEARNER,
    LEASE_SECONDS,
    GoneRole,
    LiveRole,
    Run,
    RunProgress,
    probe_key,
    read_manifest,
    server_time,
)
from apex.store.connection import Store

Status = dict[str, Any]
_SCORES = ("return", "human_share", "record_share")
_LONG_STEP = 5.0  # Seconds after which an actor's silence is the likely reason why the learner waits.

_MOST_GONE = 20


def look_up_status(address: RunAddress) -> Status:
    """Read a run's status from its server, or from its folder's snapshot."""
    with readable(address) as reachable, closing(reachable.connect()) as store:
        if address.folder is None and read_manifest(store, address.name) is None:
            return status_without_run(store, address.name)
        return read_status(reachable.open(store))


def read_status(run: Run) -> Status:
    progress = run.progress()
    live_roles, gone_roles = run.roles()
    metrics = run.latest_events("metrics", METRIC_ROWS)[::-1]
    episodes = run.latest_events("episodes", RETURN_WINDOW)
    if progress.revision != run.manifest.revision:
        run.manifest = read_manifest(run.store, run.name) or run.manifest
    settings = run.manifest.settings
    learner = live_roles.get(LEARNER)
    actors = [_actor(name, role, progress) for name, role in live_roles.items() if name.startswith(ACTOR)]
    ending = run.ending()
    state, reason = _explain(progress, learner, actors, run)
    if state == "paused" and ending and ending.state == "failed":
        reason = f"the run has failed: {ending.reason}"
    bottleneck = None
    if state == "running" and learner and progress.baseline:
        bottleneck = find_bottleneck(learner.heartbeat.get("time"), mean_shares(actor["time"] for actor in actors))
    score, best = run.scores()
    frames_per_step = run.manifest.spaces["frames_per_step"]
    return {
        **_idle_status(run.store, run.name),
        "state": state,
        "reason": reason,
        "score": asdict(score) if score else None,
        "best": asdict(best) if best else None,
        "bottleneck": bottleneck,
        "ending": asdict(ending) if ending else None,
        "findings": find_faults(metrics, settings["agent"]) | faults_in_episodes(run, episodes, progress),
        "metrics": {name: value for row in metrics[-1:] for name, value in row.data.items() if value is not None},
        "seed": settings["run"]["seed"],
        "env": settings["env"]["id"],
        "env_steps": progress.env_steps,
        "frames": progress.env_steps * frames_per_step if frames_per_step > 1 else None,
        "step_budget": settings["run"]["steps"],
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
            **demo_buffer_sizes(run),
        },
        "learner": {"process": learner.holder, **learner.heartbeat} if learner else None,
        "actors": sorted(actors, key=lambda actor: actor["id"]),
        "gone_actors": [] if progress.finished else _gone_actors(gone_roles),
        "clients": _clients(live_roles.values()),
    }


def status_without_run(store: Store, name: str) -> Status:
    wanted, said_at = store.call("HMGET", probe_key(name), "waiting_for", "time")
    if said_at and server_time(store, name) - float(said_at) < LEASE_SECONDS:
        return {**_idle_status(store, name), "reason": f"the learner waits for {wanted.decode()}"}
    return {**_idle_status(store, name), "reason": f"there is no run named {name!r} yet: start `apex learner`"}


def _idle_status(store: Store, name: str) -> Status:
    memory = store.memory()
    return {
        "run": name,
        "state": "waiting",
        **dict.fromkeys(("score", "best", "ending", "seed")),
        **dict.fromkeys(("reason", "bottleneck", "env", "frames", "step_budget", "seconds_left", "learner")),
        **{f"mean_{column}": None for column in _SCORES},
        **dict.fromkeys(("env_steps", "learner_steps", "episodes"), 0),
        "replay": dict.fromkeys(("size", "capacity", "inserted", "imported", "sampled", "dropped_updates", *KINDS), 0),
        "findings": {},
        "metrics": {},
        "actors": [],
        "gone_actors": [],
        "clients": [],
        "server": {
            "address": store.address,
            "used_memory": memory["used_memory"],
            "max_memory": memory["maxmemory"] or None,
        },
    }


def _actor(name: str, role: LiveRole, progress: RunProgress) -> dict[str, Any]:
    heartbeat = role.heartbeat
    has_weights = bool(heartbeat.get("weights_version"))
    return {
        "id": int(name.removeprefix(ACTOR)),
        "process": role.holder,
        "steps_per_second": heartbeat.get("steps_per_second", 0.0),
        "seconds_without_step": heartbeat.get("seconds_without_step"),
        "weight_age_updates": max(0, progress.learner_steps - heartbeat["weights_steps"]) if has_weights else None,
        "weight_age_seconds": max(0, progress.now - heartbeat["weights_version"] / 1000) if has_weights else None,
        "waiting_for": heartbeat.get("waiting_for"),
        "error": heartbeat.get("error"),
        "time": heartbeat.get("time"),
    }


def _gone_actors(roles: Mapping[str, GoneRole]) -> list[dict[str, Any]]:
    """Describe those that went last."""
    gone = [
        {
            "id": int(name.removeprefix(ACTOR)),
            "process": role.holder,
            "gone_since": role.last_seen,
            "cause": "it has exited" if role.has_left else "it fell silent, so it is killed, frozen or cut off",
            "error": role.heartbeat.get("error"),
        }
        for name, role in sorted(roles.items(), key=lambda named: named[1].last_seen or 0)
        if name.startswith(ACTOR)
    ]
    return gone[-_MOST_GONE:]


def _clients(live_roles: Iterable[LiveRole]) -> list[dict[str, Any]]:
    """Sum up each client, which may have episodes with several actors."""
    seen = defaultdict(list)
    for role in live_roles:
        for name, client in role.heartbeat.get("clients", {}).items():
            seen[name].append(client)
    return [
        {"name": name, "seconds_silent": min(part["seconds_silent"] for part in parts)}
        | {count: sum(part[count] for part in parts) for count in ("episodes", "steps")}
        for name, parts in sorted(seen.items())
    ]


def _mean(episodes: list[Event], column: str) -> float | None:
    """The mean of a column's finite values."""
    values = [float(episode.data[column]) for episode in episodes if column in episode.data]
    finite = list(filter(math.isfinite, values))
    return mean(finite) if finite else None  # Unlike `fmean`, it cannot overflow.


def _seconds_left(progress: RunProgress, learner: LiveRole, limits: dict[str, Any]) -> float | None:
    """The time until the nearest limit, at the present rates."""
    budgets = (
        (limits["steps"], progress.env_steps, learner.heartbeat.get("produced_per_second")),
        (limits["updates"], progress.learner_steps, learner.heartbeat.get("updates_per_second")),
    )
    times = [(budget - spent) / rate for budget, spent, rate in budgets if budget and rate]
    times += [0.0 for budget, spent, _ in budgets if budget and spent >= budget]
    until_time_limit = learner.heartbeat.get("seconds_left")
    if until_time_limit is not None:
        times.append(until_time_limit)
    return max(0.0, min(times)) if times else None


def _explain(
    progress: RunProgress, learner: LiveRole | None, actors: list[dict[str, Any]], run: Run
) -> tuple[str, str]:
    """The run's state, and the reason for it."""
    manifest = run.manifest
    if progress.finished:
        return "finished", progress.finished
    if learner is None:
        return "paused", "the learner has stopped: start it again to resume"
    if progress.trial and progress.trial.is_final:
        return "running", "training is over, and actors play the final evaluation"
    learner_waits = learner.heartbeat.get("waiting_for") or progress.baseline is None
    if not actors and learner_waits:
        command = manifest.command("actor", "--id", "0", "--redis", run.store.address, "--run", run.name)
        return "waiting", f"the learner waits for actors, and there are none: start `{command}`"
    if actors and all(actor["waiting_for"] == "a client" for actor in actors):
        return (
            "waiting",
            "the actors wait for a client, and have heard none lately: connect one, as with `apex rollout`",
        )
    silence = min((actor["seconds_without_step"] or 0 for actor in actors), default=0)
    if learner_waits and silence >= _LONG_STEP:
        awaited = actors[0]["waiting_for"] or "the environment"
        return "running", f"no actor has stepped for {silence:,.0f} s: {awaited} is slow, or hangs"
    if progress.baseline is None:
        min_size = manifest.settings["replay"]["min_size"]
        return "running", f"the learner waits for actors to fill the replay: {progress.replay.size:,} of {min_size:,}"
    if learner_waits and manifest.settings["env"]["id"] == "remote":
        return "running", "the learner waits for steps: more clients or episodes would speed the run up"
    if learner_waits:
        return "running", "the learner waits for actors: more actors would speed the run up"
    if any(actor["waiting_for"] and not actor["seconds_without_step"] for actor in actors):
        return "running", "actors wait for the learner, which sets the pace"
    return "running", "nobody waits"


class NoProgressError(ApexError):
    """The run has ended in good order, but has nothing to show for its time."""


def likely_cause(run: Run) -> str:
    """Why the run takes no steps, if it takes none. Ask before the run is marked as finished, and its actors leave."""
    status = read_status(run)
    errors = [actor["error"] for actor in status["actors"] if actor["error"]]
    return str(errors[0] if errors else status["reason"])


def require_progress(before: RunProgress, after: RunProgress, limiter: RateLimiter, cause: str) -> None:
    """Fail a run that reached its time limit without a new step. Updates count too, if they need no new steps."""
    if after.env_steps > before.env_steps:
        return
    needs_no_steps = not limiter.samples_per_insert or limiter.budget_is_spent(after)
    if needs_no_steps and after.learner_steps > before.learner_steps:
        return
    raise NoProgressError(f"the time limit was reached without a single new step: {cause}")
