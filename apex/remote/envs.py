"""Clients' episodes as an actor's environments."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from apex.agents.policy import Policy
from apex.core.arrays import Array, Tensors
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import TimeStep
from apex.envs.vector import VectorEnv
from apex.remote.open_episodes import Arrival, OpenEpisode, OpenEpisodes

_SECONDS_ALONE = 5.0


class RemoteEnvs(VectorEnv):
    """Each open episode is an environment for as long as it lasts, and its id is then free for another.

    Episodes that a client has started as greedy are kept apart, for a `ClientService`.
    """

    def __init__(self, episodes: OpenEpisodes, spaces: EnvironmentSpec) -> None:
        self.spaces = spaces
        self.episodes = episodes
        self.greedy_step: TimeStep | None = None
        """What the last `recv` has brought of the greedy episodes."""

    def ready(self, *, greedy: bool = False) -> tuple[Array, Array]:
        asking = [episode for episode in self.episodes.asking.values() if episode.is_greedy == greedy]
        return np.array([episode.env_id for episode in asking], int), self._observations(asking)

    def send(self, env_ids: Array, actions: Array) -> None:
        """The actions go out with the next `recv`."""
        for env_id, action in zip(env_ids.tolist(), actions, strict=True):
            self.episodes.give(env_id, action)

    def recv(self, timeout: float | None = None) -> TimeStep | None:
        arrivals, cut = self.episodes.exchange(timeout or 0)
        self.greedy_step = self._time_step(arrivals, cut, greedy=True)
        return self._time_step(arrivals, cut, greedy=False)

    def cut(self, env_id: int) -> None:
        """Only a client can end its episode."""

    def restart(self, seeds: list[int] | None = None) -> None:
        """Only a client can reset its simulator."""

    def close(self, stop_reason: str = "") -> None:
        """Tell the clients why the run has ended, or else that they should find another actor."""
        self.episodes.close(stop_reason)

    def _time_step(self, arrivals: list[Arrival], cut: list[OpenEpisode], *, greedy: bool) -> TimeStep | None:
        """Make a row for each step that has come, and then one for each other episode that was given up."""
        arrivals = [arrival for arrival in arrivals if arrival.episode.is_greedy == greedy]
        stepped = [arrival.episode for arrival in arrivals]
        given_up = {episode for episode in cut if episode.is_greedy == greedy and episode.action is not None}
        episodes = stepped + sorted(given_up.difference(stepped), key=lambda episode: episode.env_id)
        if not episodes:
            return None
        env_ids = np.array([episode.env_id for episode in episodes])
        actions = np.array([episode.action for episode in episodes])
        step = TimeStep.of(env_ids, actions, np.zeros(len(episodes)), self._observations(episodes))
        step.drop(slice(len(stepped), None))
        for row, arrival in enumerate(arrivals):
            step.rewards[row] = arrival.reward
            if arrival.executed is not None:
                step.intervene(row, arrival.executed)
            if arrival.score:
                step.episodes.append(arrival.score)
            if arrival.is_last or arrival.episode in given_up:
                step.end(row, arrival.episode.observation, terminated=arrival.terminated)
                step.abandoned[row] = arrival.score is None
        return step

    def _observations(self, episodes: list[OpenEpisode]) -> Array:
        return np.array([episode.observation for episode in episodes]) if episodes else self.spaces.empty(0)


class ClientService:
    """What an actor does for clients besides training: it plays their greedy episodes, and keeps both sides informed.

    Greedy episodes are neither held back nor stored. Their policy is made when the first one asks.
    """

    def __init__(self, envs: RemoteEnvs, make_policy: Callable[[], Policy]) -> None:
        self._envs = envs
        self._make_policy = make_policy
        self._policy: Policy | None = None
        self._weights: Tensors = {}
        self._explored_at = time.monotonic()

    def serve(self, weights: Tensors, *, waiting_for: str) -> TimeStep | None:
        """Answer the greedy episodes, and return their last step. Call it after each `recv`.

        Clients that are held back are told what they are `waiting_for`.
        """
        self._envs.episodes.waiting_for = waiting_for
        if self._envs.episodes.has_exploring_episode():
            self._explored_at = time.monotonic()
        step = self._envs.greedy_step
        if step and self._policy:
            self._policy.observe(step)
        env_ids, observations = self._envs.ready(greedy=True)
        if len(env_ids):
            self._policy = self._policy or self._make_policy()
            if weights and weights is not self._weights:
                self._policy.load(weights)
                self._weights = weights
            self._envs.send(env_ids, self._policy.act(observations, env_ids).actions)
        return step

    def heartbeat(self) -> dict[str, Any]:
        """Report for `apex status`, and for the learner, which gives no trial to an actor that is idle."""
        clients = self._envs.episodes.clients()
        is_idle = time.monotonic() - self._explored_at > _SECONDS_ALONE
        heartbeat = {"clients": clients, "error": self._envs.episodes.error, "is_idle": is_idle}
        if all(client["seconds_silent"] > _SECONDS_ALONE for client in clients.values()):
            heartbeat["waiting_for"] = "a client"
        return heartbeat
