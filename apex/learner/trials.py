"""The learner's side of evaluations: it has the actors play a candidate, and gathers their episodes."""

import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Generator, Mapping, Sized
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from apex.config.sections import REMOTE
from apex.config.settings import Settings
from apex.core.arrays import Tensors, encode
from apex.core.scheduler import Scheduler
from apex.core.steps import Episode
from apex.envs.registry import may_never_end
from apex.run.evaluation import Trial
from apex.run.events import RETURN_WINDOW
from apex.run.lease import Lease
from apex.run.state import ACTOR

log = logging.getLogger(__name__)

Heartbeats = dict[str, dict[str, Any]]

_SHORTEST_HORIZON = 1000
_SECONDS_WITHOUT_STEP = 60.0
"""After this long in one step, an actor loses its share to one that is stepping."""
_SECONDS_WITHOUT_ACTOR = 10.0
"""How long a final trial waits for an actor that is starting."""
_MOST_BROKEN = 10
"""Episodes that may break off, for each one that is wanted."""


class Trials:
    """Divides a candidate's episodes among the actors, and waits for all of them. That is a trial.

    One is open at a time. In a serial run the first actor plays them all, since no clock may decide.
    """

    def __init__(self, lease: Lease, settings: Settings, scheduler: Scheduler) -> None:
        self.agents = 1
        """The agents in one environment, as actors report them. The run counts a step for each."""
        self._lease = lease
        self._run = lease.run
        self._settings = settings.eval
        self._envs_per_actor = settings.usual_envs
        self._is_serial = scheduler.is_inline
        may_go_on = settings.env.id == REMOTE or settings.env.spaces_from_actor or may_never_end(settings.env)
        self._endless_after = _SHORTEST_HORIZON if may_go_on else None

    @property
    def horizon(self) -> int | None:
        return self._settings.horizon or self._endless_after

    def widen_horizon(self, *, at_least: int = 0, ends_are_failures: bool = False) -> None:
        """Keep the horizon at twice the length within which nine in ten training episodes have ended.

        The longest one would not do: where only a failure ends an episode, a rare one is of any length. If each step
        costs there too, the horizon stays, since over a wider one the policy that fails soonest would score best.
        """
        if self._endless_after is None:
            return
        is_held = ends_are_failures and not self._settings.horizon
        episodes = [] if is_held else self._run.latest_events("episodes", RETURN_WINDOW)
        lengths = sorted(episode.data["length"] for episode in episodes)
        usual = lengths[math.ceil(0.9 * len(lengths)) - 1] if lengths else 0
        while self._endless_after < max(at_least, 2 * usual):
            self._endless_after *= 2

    def play(self, weights: Tensors, count: int, *, is_final: bool) -> Generator[None, None, list[Episode] | None]:
        """Have `count` episodes played. Yields while it waits, and returns them, or None if the actors cannot."""
        trial = Trial(secrets.token_hex(8), {}, self.horizon, self._endless_after, is_final)
        data = encode(weights)
        had_actor_at = time.monotonic()
        played: dict[str, list[dict[str, Any]]] = {}
        while True:
            heartbeats = self._heartbeats()
            reports = {
                name: heartbeat["trial"] for name, heartbeat in heartbeats.items() if _is_about(heartbeat, trial)
            }
            for name, report in reports.items():  # What an actor has played is kept, whatever becomes of it.
                played[name] = max(played.get(name, []), report["episodes"], key=len)
                self.agents = report["agents"]
            episodes = [each for name, share in trial.shares.items() for each in played.get(name, [])[:share]]
            if len(episodes) == count:
                return [Episode(**episode) for episode in episodes]
            if sum(report["broken"] for report in reports.values()) > _MOST_BROKEN * count:
                log.warning("an evaluation is given up, since its episodes keep failing or being abandoned")
                return None
            if players := _able_to_play(heartbeats):
                trial = replace(trial, shares=self._divided(count, trial.shares, played, players))
                had_actor_at = time.monotonic()
            elif is_final and time.monotonic() - had_actor_at > _SECONDS_WITHOUT_ACTOR:
                log.warning("the final weights are not scored, since no actor is there to play them")
                return None
            # A server that has restarted from an older snapshot has another trial, and is told again.
            known = self._run.trial()
            if known != trial:
                self._lease.set_trial(trial, b"" if known and known.id == trial.id else data)
            yield

    def close(self) -> None:
        self._lease.set_trial(None)

    def _heartbeats(self) -> Heartbeats:
        if self._is_serial:
            return {f"{ACTOR}0": self._run.heartbeat(f"{ACTOR}0")}
        return {name: role.heartbeat for name, role in self._run.live_roles().items() if name.startswith(ACTOR)}

    def _divided(
        self, count: int, shares: dict[str, int], played: Mapping[str, Sized], players: list[str]
    ) -> dict[str, int]:
        """Each actor's share. Episodes that no player has go to as few players as can play them all at once."""
        kept = Counter(shares)
        for name in shares.keys() - players:
            kept[name] = min(shares[name], len(played.get(name, ())))
        left = count - kept.total()
        takers = sorted(players, key=lambda name: kept[name])[: math.ceil(left / self._envs_per_actor)]
        return dict(kept + Counter(islice(cycle(takers), left)))


def _is_about(heartbeat: dict[str, Any], trial: Trial) -> bool:
    return bool(heartbeat.get("trial", {}).get("id") == trial.id)


def _able_to_play(heartbeats: Heartbeats) -> list[str]:
    """The actors that are not idle, in the order of their ids. Those in a long step count only if all are."""
    names = sorted(
        (name for name, heartbeat in heartbeats.items() if not heartbeat.get("is_idle")),
        key=lambda name: (len(name), name),
    )
    stepping = [name for name in names if heartbeats[name].get("seconds_without_step", 0) < _SECONDS_WITHOUT_STEP]
    return stepping or names
