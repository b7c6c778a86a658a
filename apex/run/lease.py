"""The right to write to a run under one name, such as "learner" or "actor 3"."""

import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from itertools import chain, count, islice
from typing import Any

from apex.client import queue_key
from apex.errors import ApexError, StoppedError, StoreError
from apex.replay.shard import Fence
from apex.run.evaluation import Trial
from apex.run.events import STREAM_LENGTHS, Stream
from apex.run.state import ACTOR, LEASE_SECONDS, Run
from apex.store.connection import Script, Store
from apex.store.topology import Argument

log = logging.getLogger(__name__)

RENEW_SECONDS = 1.0

_CLAIM, _RELEASE, _REPORT, _PUBLISH, _TRIAL = (
    Script("apex.run", name, prelude="run") for name in ("claim", "release", "report", "publish", "trial")
)


class Lease:
    """Every write renews the lease. Once a successor has claimed it, every write raises `ReplacedError`."""

    def __init__(self, run: Run, role: str, generation: int, *, starts: int = 0) -> None:
        self.run = run
        self.role = role
        self.generation = generation
        self.starts = starts
        """How many times the name has been claimed, this time included."""
        self._sequence = 0
        self._time_zero: float | None = None
        self._lock = threading.Lock()
        run.storage.fence = Fence(role, generation)

    @classmethod
    def claim(cls, run: Run, role: str, stop: threading.Event) -> "Lease":
        """Take the lease, waiting for a dead holder's to lapse. A holder that keeps renewing it is an error."""
        deadline = None
        while True:
            holder = cls._try_claim(run, role)
            if isinstance(holder, Lease):
                return holder
            if deadline is None:
                log.warning("waiting up to %d s for the lease of %s, held by %s", LEASE_SECONDS, role, holder)
                deadline = time.monotonic() + LEASE_SECONDS + 1
            if stop.wait(0.1):
                raise StoppedError(f"stopped while waiting for the lease of {role}")
            if time.monotonic() > deadline:
                raise ApexError(f"run {run.name!r} already has a live {role}: {holder}. Stop that one first")

    @classmethod
    def claim_any_actor(cls, run: Run) -> "Lease":
        """Take the lowest free id. Actors that start together and collide choose among more ids each time."""
        choices = 1
        while True:
            live = run.live_roles()
            names = (f"{ACTOR}{number}" for number in count())
            free = list(islice((name for name in names if name not in live), choices))
            lease = cls._try_claim(run, secrets.choice(free))
            if isinstance(lease, Lease):
                return lease
            choices *= 2

    @classmethod
    def _try_claim(cls, run: Run, role: str) -> "Lease | str":
        """Try once. Returns the lease, or who holds it."""
        token = secrets.token_hex(8)
        claimant = f"process {os.getpid()} on {socket.gethostname()}"
        held = json.loads(run.store.run(_CLAIM, run.keys, run.uid, role, 1000 * LEASE_SECONDS, token, claimant))
        if held.get("token") != token:
            return str(held.get("holder", "another process"))
        lease = cls(run, role, held["generation"], starts=held["starts"])
        run.storage.raise_fence()
        return lease

    def report(
        self,
        heartbeat: Mapping[str, Any] | None,
        *,
        env_steps: int = 0,
        stream: Stream = "episodes",
        events: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """Count steps and append events, exactly once. `heartbeat` is what `apex status` shows of this role, if new."""
        keys = [*self.run.keys, self.run.stream_key(stream)]
        with self._lock:
            self._sequence += 1
            text = "" if heartbeat is None else json.dumps(heartbeat)
            arguments = (self._sequence, text, env_steps, stream, STREAM_LENGTHS[stream])
            self._call(_REPORT, keys, *arguments, *map(json.dumps, events))

    def count_time_from(self, seconds: float) -> None:
        """Let each `publish` also set the run's training time, which events carry. Only the learner does this."""
        self._time_zero = time.monotonic() - seconds

    def publish(self, state: Mapping[str, int | str], *, weights: bytes = b"", weights_steps: int = 0) -> None:
        """Set fields of the run's state, and perhaps the weights. Only the learner does this."""
        if self._time_zero is not None:
            state = {**state, "time": f"{time.monotonic() - self._time_zero:.3f}"}
        self._call(_PUBLISH, self.run.keys, weights, weights_steps, *chain(*state.items()))
        if "finished" in state:
            announce_ending(self.run.store, self.run.name, str(state["finished"]))

    def set_trial(self, trial: Trial | None, weights: bytes = b"") -> None:
        """Open a trial of these weights, or change its shares, or close it. Only the learner does this."""
        described = (trial.to_json(), trial.id) if trial else ("", "")
        self._call(_TRIAL, [*self.run.keys, self.run.candidate_key], *described, weights)

    def release(self) -> None:
        self._call(_RELEASE, self.run.keys)

    def _call(self, script: Script, keys: Sequence[str], *arguments: Argument) -> None:
        self.run.store.run(script, keys, self.run.uid, self.role, 1000 * LEASE_SECONDS, self.generation, *arguments)


def announce_ending(store: Store, run: str, reason: str) -> None:
    """Leave word for clients that come later of why the run has ended. An empty reason takes it back."""
    key = queue_key(run, "ended")
    if not reason:
        store.call("UNLINK", key)
        return
    try:
        store.call("HSET", key, "reason", reason)
    except StoreError as error:  # A full server must not keep the learner from saving.
        log.warning("clients that come later will not be told that the run has ended: %s", error)
