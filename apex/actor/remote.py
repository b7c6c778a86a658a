"""An actor's slots for clients: it answers whatever has arrived with one forward pass."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from apex.actor.candidate import ActorPolicy
from apex.actor.gate import ServingGate
from apex.adders.adder import Adder
from apex.agents.policy import Policy
from apex.core.arrays import Array, Tensors
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import PolicyOutput, Step, TimeStep
from apex.remote.open_episodes import Arrival, OpenEpisode, OpenEpisodes

_SECONDS_IDLE, _SECONDS_HOLDING, _SECONDS_ALONE = 0.05, 0.005, 5.0
_NO_DECISION = PolicyOutput(np.empty(0), np.empty(0), np.empty(0))


class RemoteGroup:
    """A `Group`. A step sends the actions, and returns the steps that have come since, which are of earlier decisions.

    Greedy episodes have a policy of their own, which is made when the first one asks. They are never held back.
    """

    first_env = 0
    gate: ServingGate

    def __init__(
        self,
        episodes: OpenEpisodes,
        spaces: EnvironmentSpec,
        policy: ActorPolicy,
        adder: Adder,
        make_greedy: Callable[[], Policy],
    ) -> None:
        self.policy = policy
        self.adder = adder
        self._episodes = episodes
        self._spaces = spaces
        self._make_greedy = make_greedy
        self._greedy: Policy | None = None
        self._weights: Tensors = {}
        self._greedy_weights = self._weights
        self._deciding: list[OpenEpisode] = []
        self._open: set[OpenEpisode] = set()
        """The episodes that are not greedy. Without any, the actor cannot play a trial."""
        self._had_episode_at = time.monotonic()
        self._decided: dict[str, Array] = {}
        """The last decision of each slot, by the fields of `PolicyOutput`."""

    def load(self, weights: Tensors) -> None:
        self.policy.exploring.load(weights)
        self._weights = weights

    def make_way(self) -> None:
        """Only a client can end its episode."""

    def note(self) -> dict[str, Any]:
        clients = self._episodes.clients()
        is_alone = all(client["seconds_silent"] > _SECONDS_ALONE for client in clients.values())
        is_idle = not self._open and time.monotonic() - self._had_episode_at > _SECONDS_ALONE
        note = {"clients": clients, "error": self._episodes.error, "is_idle": is_idle}
        return note | ({"waiting_for": "a client"} if is_alone else {})

    def decide(self) -> PolicyOutput:
        asking, holds = self._episodes.asking, self.gate.holds
        self._deciding = [each for each in asking if not (each.is_greedy or holds(is_start=not each.tally.length))]
        return self._act(self.policy, self._deciding) if self._deciding else _NO_DECISION

    def step(self, decision: PolicyOutput) -> Step:
        self._give(self._deciding, decision)
        self._remember(_slots(self._deciding), decision)
        if greedy := [each for each in self._episodes.asking if each.is_greedy]:
            self._give(greedy, self._act(self._greedy_policy(), greedy))
        self._episodes.waiting_for = self.gate.reason
        arrivals, cut = self._episodes.exchange(_SECONDS_HOLDING if self._episodes.asking else _SECONDS_IDLE)
        played, scored = ([each for each in arrivals if each.episode.is_greedy == kind] for kind in (False, True))
        outcome = self._outcome(played, [each for each in cut if not each.is_greedy])
        self._open.update(each for each in self._episodes.asking if not each.is_greedy)
        if self._open:
            self._had_episode_at = time.monotonic()
        self._open.difference_update(cut, (each.episode for each in played if each.ending))
        if self._greedy:
            self._greedy.observe(apart := self._outcome(scored, [each for each in cut if each.is_greedy]))
            outcome = replace(outcome, greedy_episodes=apart.episodes, greedy_steps=apart.steps)
        fields = {name: array[outcome.row_slots] for name, array in self._decided.items()}
        before = self._batch([each.before for each in played])
        return Step(before, _NO_DECISION._replace(**fields), outcome)

    def _act(self, policy: Policy | ActorPolicy, episodes: list[OpenEpisode]) -> PolicyOutput:
        return policy.act(self._batch([each.observation for each in episodes]), _slots(episodes))

    def _give(self, episodes: list[OpenEpisode], decision: PolicyOutput) -> None:
        for episode, action in zip(episodes, decision.actions.tolist(), strict=True):
            self._episodes.give(episode, action)

    def _remember(self, slots: Array, decision: PolicyOutput) -> None:
        for name, rows in decision._asdict().items() if len(slots) else ():
            if rows is None:
                continue
            if len(kept := self._decided.get(name, rows[:0])) <= slots.max():
                kept = self._decided[name] = np.resize(kept, (2 * slots.max() + 1, *rows.shape[1:]))
            kept[slots] = rows

    def _greedy_policy(self) -> Policy:
        self._greedy = self._greedy or self._make_greedy()
        if self._greedy_weights is not self._weights:
            self._greedy.load(self._weights)
            self._greedy_weights = self._weights
        return self._greedy

    def _outcome(self, arrivals: list[Arrival], cut: list[OpenEpisode]) -> TimeStep:
        unscored = [each.episode for each in arrivals if each.ending and not each.score]
        return TimeStep(
            self._batch([each.episode.observation for each in arrivals]),
            np.array([each.reward for each in arrivals]),
            {row: each.ending for row, each in enumerate(arrivals) if each.ending},
            [replace(each.score, env=row) for row, each in enumerate(arrivals) if each.score],
            interventions={row: each.executed for row, each in enumerate(arrivals) if each.executed is not None},
            slots=[each.episode.slot for each in arrivals],
            cut_slots=[each.slot for each in (*cut, *unscored)],
        )

    def _batch(self, observations: Sequence[Array]) -> Array:
        return np.array(observations) if observations else self._spaces.empty(0)


def _slots(episodes: list[OpenEpisode]) -> Array:
    return np.array([each.slot for each in episodes], int)
