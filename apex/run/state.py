"""A run as it lies in Redis. Anyone may read it through `Run`; writing takes a `Lease`."""

import json
import math
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from apex.core.arrays import Tensors, decode
from apex.errors import ApexError, NotFoundError
from apex.replay.storage import Stats, Storage
from apex.run.ending import Ending
from apex.run.evaluation import Score, Trial, score_from_json
from apex.run.events import RETURN_WINDOW, Event, Stream
from apex.run.manifest import RunManifest
from apex.run.steering import Command, parse_commands
from apex.store.address import key
from apex.store.connection import Script, Store, as_dict

LEARNER, EVALUATOR, ACTOR = "learner", "evaluator", "actor "
"""The names of a run's roles. An actor's has its id after it."""

LEASE_SECONDS = 8

_CREATE = Script("apex.run", "create")
_COUNTS = ("env_steps", "learner_steps", "sampled", "episodes", "weights_version")
_TEXTS = ("anchor", "revision", "finished")
_PROGRESS = _COUNTS + _TEXTS


class Baseline(NamedTuple):
    """The counters at the moment from which the rate limiter keeps the ratio."""

    inserted: int
    learner_steps: int
    spare_updates: int = 0
    """Updates since then that were above the band's floor. Actors cannot draw on them later."""
    forfeited_items: int = 0
    """Items since then that were reused less than its ceiling allows. The learner cannot make up for them later."""


@dataclass(frozen=True)
class Counters:
    """The counts that a run carries over when it is restored into an empty server."""

    env_steps: int = 0
    learner_steps: int = 0
    sampled: int = 0
    episodes: int = 0


@dataclass(frozen=True)
class RunProgress:
    """How far a run has come, at one instant."""

    env_steps: int
    learner_steps: int
    sampled: int
    """The items that the learner has trained on."""
    episodes: int
    baseline: Baseline | None
    """None while the replay fills."""
    weights_version: int
    """0 until there are trained weights."""
    revision: str
    """Changes when a learner resumes the run with other settings. Empty until the first learner is ready."""
    finished: str
    """Why the run ended, or empty."""
    learner_is_alive: bool
    replay: Stats
    now: float
    """Unix time, by the server's clock."""
    trial: Trial | None = None
    """The evaluation that actors are asked to play."""
    stop_request: str = ""
    """Why someone has asked the learner to end the run."""
    steered: int = 0
    """How many commands the environments have been given."""

    def counts_behind(self, **known: int) -> dict[str, int]:
        """Those of the `known` counts that the server has not reached, because it lost data."""
        return {name: count for name, count in known.items() if count > getattr(self, name)}


@dataclass(frozen=True)
class Weights:
    version: int
    """Never below the server's time, in milliseconds, when the weights were published."""
    learner_steps: int
    data: bytes
    """As safetensors."""

    @property
    def tensors(self) -> Tensors:
        """Decoded anew at each use."""
        return decode(self.data, "the published weights")


@dataclass(frozen=True)
class LiveRole:
    """A role whose lease is current: the process that holds it, and what that last reported for `apex status`."""

    holder: str
    heartbeat: dict[str, Any]


@dataclass(frozen=True)
class GoneRole(LiveRole):
    last_seen: float | None
    """Unix time."""
    has_left: bool
    """Whether it gave its lease up, as against falling silent."""


class Run:
    def __init__(self, storage: Storage, manifest: RunManifest) -> None:
        self.storage = storage
        self.store = storage.store
        self.name = storage.name
        self.manifest = manifest
        self.uid = storage.manifest.uid
        """Unlike the run's id, this changes when the run is restored into an empty server."""
        self.keys = [key(self.name, part) for part in ("state", "leases", "notes", "weights")]
        self.candidate_key = key(self.name, "candidate")
        self._state_key, self._leases_key, self._heartbeats_key, self._weights_key = self.keys

    @classmethod
    def create(cls, storage: Storage, manifest: RunManifest) -> "Run":
        """Create the run that owns this replay. If another process was first, the result has its manifest.

        Nobody joins it before its learner has published a revision, together with any restored weights.
        """
        state: dict[str, int | str] = dict.fromkeys(_COUNTS, 0)
        state |= dict.fromkeys(_TEXTS, "")
        state |= {"uid": storage.manifest.uid, "manifest": manifest.to_json()}
        stored = storage.store.run(_CREATE, [key(storage.name, "state")], *chain(*state.items()))
        return cls(storage, RunManifest.from_json(stored))

    @classmethod
    def open(cls, store: Store, name: str) -> "Run":
        manifest = read_manifest(store, name)
        if manifest is None:
            raise NotFoundError(f"there is no run named {name!r} at {store.address}: start `apex learner`")
        return cls(Storage.open(store, name), manifest)

    def stream_key(self, stream: Stream) -> str:
        return key(self.name, stream)

    def progress(self) -> RunProgress:
        """Read how far the run has come, in one round trip."""
        commands = [
            ("HMGET", self._state_key, "trial", "stop_request", "steered", *_PROGRESS),
            ("HGET", self._leases_key, LEARNER),
            ("TIME",),
            *self.storage.stats_commands(),
        ]
        (trial, stop_request, steered, *fields), lease, time, *shards = self.store.pipeline(commands)
        replay = self.storage.parse_stats(shards)
        if None in fields:
            raise NotFoundError(f"run {self.name!r} is gone: it was deleted")
        state = dict(zip(_PROGRESS, fields, strict=True))
        now = _seconds(time)
        return RunProgress(
            env_steps=int(state["env_steps"]),
            learner_steps=int(state["learner_steps"]),
            sampled=int(state["sampled"]),
            episodes=int(state["episodes"]),
            baseline=Baseline(*map(int, state["anchor"].split())) if state["anchor"] else None,
            weights_version=int(state["weights_version"]),
            revision=state["revision"].decode(),
            finished=state["finished"].decode(),
            learner_is_alive=lease is not None and _is_current(json.loads(lease), now),
            replay=replay,
            now=now,
            trial=Trial.from_json(trial),
            stop_request=(stop_request or b"").decode(),
            steered=int(steered or 0),
        )

    def commands(self) -> list[Command]:
        """All that the environments have been told, oldest first."""
        return parse_commands(self.store.call("HGET", self._state_key, "steering") or b"", "the run's steering")

    def request_stop(self, reason: str) -> None:
        """Have the learner end the run as a limit would, with an evaluation of its final weights."""
        self.store.call("HSET", self._state_key, "stop_request", reason)

    def note_ending(self, ending: Ending) -> None:
        self.store.call("HSET", self._state_key, "ending", ending.to_json())

    def ending(self) -> Ending | None:
        return Ending.from_json(self.store.call("HGET", self._state_key, "ending"))

    def trial(self) -> Trial | None:
        return Trial.from_json(self.store.call("HGET", self._state_key, "trial"))

    def candidate(self, trial_id: str) -> Tensors | None:
        """Download the weights that this trial is of, unless it is over."""
        found_id, tensors = self.store.call("HMGET", self.candidate_key, "trial", "tensors")
        return decode(tensors, "the candidate's weights") if found_id == trial_id.encode() else None

    def scores(self) -> tuple[Score | None, Score | None]:
        """The score of the newest evaluation, and that of the best checkpoint."""
        newest, best = self.store.call("HMGET", self._state_key, "score", "best")
        return score_from_json(newest), score_from_json(best)

    def heartbeat(self, role: str) -> dict[str, Any]:
        """A role's last heartbeat, even if its lease has lapsed."""
        heartbeat: dict[str, Any] = json.loads(self.store.call("HGET", self._heartbeats_key, role) or "{}")
        return heartbeat

    def live_roles(self) -> dict[str, LiveRole]:
        """The roles whose leases are current, by name."""
        return self.roles()[0]

    def roles(self) -> tuple[dict[str, LiveRole], dict[str, GoneRole]]:
        """The roles whose leases are current, and all others that the run has had."""
        commands = [("HGETALL", self._leases_key), ("HGETALL", self._heartbeats_key), ("TIME",)]
        stored_leases, stored_heartbeats, time = self.store.pipeline(commands)
        leases = {name: json.loads(stored) for name, stored in as_dict(stored_leases).items()}
        heartbeats = as_dict(stored_heartbeats)
        live, gone = {}, {}
        for name, lease in leases.items():
            known = lease.get("holder", "an unknown process"), json.loads(heartbeats.get(name, "{}"))
            if _is_current(lease, _seconds(time)):
                live[name] = LiveRole(*known)
            elif lease["expires"]:
                gone[name] = GoneRole(*known, lease["expires"] / 1000 - LEASE_SECONDS, has_left=False)
            else:
                gone[name] = GoneRole(*known, lease["left"] / 1000 if "left" in lease else None, has_left=True)
        return live, gone

    def weights(self) -> Weights | None:
        """Download the published weights, if there are any."""
        version, steps, data = self.store.call("HMGET", self._weights_key, "version", "learner_steps", "tensors")
        return Weights(int(version), int(steps), data) if version else None

    def events(self, stream: Stream, *, after: str, limit: int) -> list[Event]:
        entries = self.store.call("XRANGE", self.stream_key(stream), f"({after}", "+", "COUNT", limit)
        return [Event.from_entry(entry_id, entry, self.manifest.created) for entry_id, entry in entries]

    def latest_events(self, stream: Stream, limit: int) -> list[Event]:
        """The last events of a stream, newest first."""
        entries = self.store.call("XREVRANGE", self.stream_key(stream), "+", "-", "COUNT", limit)
        return [Event.from_entry(entry_id, entry, self.manifest.created) for entry_id, entry in entries]

    def recent_returns(self) -> list[float]:
        return [event.data["return"] for event in self.latest_events("episodes", RETURN_WINDOW)]


class SettingsChangedError(ApexError):
    """A learner has resumed the run with other settings. Whoever built parts from the old ones joins again."""


class ProgressClient:
    """Polls a run for an actor or an evaluator. `learner_timeout` is how many seconds it may be without a learner."""

    def __init__(self, run: Run, *, learner_timeout: float = math.inf) -> None:
        self.latest: RunProgress = run.progress()
        self._run = run
        self._revision = run.manifest.revision
        self._timeout = learner_timeout
        self._learner_seen = self.latest.now

    def poll(self) -> RunProgress:
        self.latest = progress = self._run.progress()
        if progress.revision != self._revision:
            raise SettingsChangedError("the learner has changed the run's settings")
        if progress.learner_is_alive or progress.finished:
            self._learner_seen = progress.now
        elif progress.now - self._learner_seen > self._timeout:
            raise ApexError(f"run {self._run.name!r} has had no learner for {self._timeout:g} s: start one")
        return progress


def server_time(store: Store, name: str) -> float:
    """Unix time, by the clock of the server that holds this run's state."""
    return _seconds(store.pipeline([("HGET", key(name, "state"), "uid"), ("TIME",)])[1])


def probe_key(name: str) -> str:
    """The key of a hash that is there while a learner waits to be told its run's spaces."""
    return key(name, "probe")


def read_manifest(store: Store, name: str) -> RunManifest | None:
    stored = store.call("HGET", key(name, "state"), "manifest")
    return RunManifest.from_json(stored) if stored else None


def _is_current(lease: dict[str, Any], now: float) -> bool:
    """Whether a lease holds. One that ends too far ahead was renewed by another clock, before a failover."""
    return bool(0 < lease["expires"] / 1000 - now <= LEASE_SECONDS + 1)


def _seconds(time_reply: list[bytes]) -> float:
    return int(time_reply[0]) + int(time_reply[1]) / 1e6
