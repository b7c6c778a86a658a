"""The actor's loop: Algorithm 1 of Horgan et al. (2018), with its side of the rate limiter."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from apex.actor.outbox import ActorStatistics, Outbox
from apex.actor.trials import ActorPolicy, TrialClient
from apex.adders.adder import Adder, Items
from apex.core.arrays import Array
from apex.core.scheduler import Stopwatch, Waiting
from apex.core.steps import PolicyOutput, TimeStep
from apex.envs.vector import VectorEnv
from apex.remote.envs import ClientService
from apex.run.rate_limiter import RateLimiter
from apex.run.state import ProgressClient, RunProgress
from apex.run.weights import WeightClient

_SECONDS_IDLE = 0.05
_SECONDS_HOLDING = 0.005
STAGES = ("throttle", "weights", "inference", "environment", "experience", "queue")


@dataclass(kw_only=True)
class Actor:
    """Acts in whichever environments are ready, and stores their steps. It talks to Redis once per flush."""

    envs: VectorEnv
    limiter: "Limiter"
    weights: WeightClient
    policy: ActorPolicy
    in_flight: "InFlight"
    shape_rewards: Callable[[Array], Array]
    adder: Adder
    initial_priorities: Callable[[list[Items]], Array]
    outbox: Outbox
    trials: TrialClient
    statistics: ActorStatistics
    stopwatch: Stopwatch
    clients: ClientService | None

    def step(self) -> None:
        """Take one turn: send actions, take the steps that have come, and now and then hand items to the writer."""
        self.stopwatch.enter("throttle")
        self.limiter.refresh()
        self.trials.refresh()
        if self.trials.is_final:  # Training is over. What is played from here on is only scored.
            self._store(self.adder.finish())
        env_ids, observations = self.limiter.admit(*self.envs.ready())
        if len(env_ids):
            self._act(env_ids, observations)
        self._receive()
        if self.clients:
            self._serve_greedy_clients(self.clients)
        if self.outbox.is_due() or self.limiter.wants_flush or self.trials.has_news:
            self._flush()

    def _act(self, env_ids: Array, observations: Array) -> None:
        self.stopwatch.enter("weights")
        self.weights.refresh()
        self.stopwatch.enter("inference")
        output = self.policy.act(observations, env_ids)
        self.in_flight.put(env_ids, observations, output)
        self.stopwatch.enter("environment")
        if self.trials.is_final:
            for env_id in self.policy.envs_in_the_way(env_ids):
                self.envs.cut(env_id)
        self.envs.send(env_ids, output.actions)

    def _receive(self) -> None:
        self.stopwatch.enter("environment")
        step = self.envs.recv(self.limiter.timeout)
        if step is None:
            return
        self.stopwatch.enter("experience")
        observations, output = self.in_flight.take(step.env_ids)
        output = self.policy.as_executed(observations, output, step)
        episodes = self.policy.observe(step)
        self.outbox.add_step(step, episodes, is_training=not self.trials.is_final)
        if not self.trials.is_final:
            step.shape_rewards(self.shape_rewards)
            self._store(self.adder.add(observations, output, step))
            self.statistics.add(step)
        self.weights.count(step.steps)
        self.limiter.observe(step)

    def _store(self, blocks: list[Items]) -> None:
        if blocks:
            self.outbox.add_items(blocks, self.initial_priorities(blocks))

    def _flush(self) -> None:
        self.stopwatch.enter("queue")
        if self.outbox.wants_open_blocks():
            self._store(self.adder.close_blocks())
        heartbeat = {
            "waiting_for": self.limiter.waiting_for,
            "weights_version": self.weights.version,
            "weights_steps": self.weights.learner_steps,
            "time": self.stopwatch.shares(),
            "behaviour": {"policy_lag": self.weights.lag, **self.statistics.summary},
            **self.trials.heartbeat(),
        }
        if self.clients:
            heartbeat |= self.clients.heartbeat()
        self.outbox.flush(heartbeat)
        self.limiter.expire()

    def _serve_greedy_clients(self, clients: ClientService) -> None:
        step = clients.serve(self.policy.weights, waiting_for=self.limiter.reason)
        if step:
            self.outbox.add_greedy_episodes(step.episodes)
            self.weights.count(step.steps)

    def await_steps(self) -> None:
        """Take the steps that are still under way."""
        while self.envs.is_stepping:
            self._receive()

    def finish(self) -> None:
        """Cut every episode where it stands, and hand over all that is left. It calls no simulator, which may hang."""
        self._store(self.adder.finish())
        self.outbox.close_evaluation()
        self._flush()


class Limiter:
    """Holds environments back while the actors are ahead of the learner, or have nothing left to play.

    It asks Redis once per flush, and at every turn while all are held. With `between_episodes`, for simulators that do
    not pause, it holds only those that are about to begin an episode, and resets them once more after the wait.
    """

    def __init__(
        self,
        rate_limiter: RateLimiter,
        *,
        progress: ProgressClient,
        weights: WeightClient,
        trials: TrialClient,
        envs: VectorEnv,
        waiting: Waiting,
        between_episodes: bool,
    ) -> None:
        self.reason = ""
        """What the environments that are held wait for. Empty while all may go on."""
        self.timeout = _SECONDS_IDLE
        """How long the actor may wait for a step before it comes back here."""
        self.wants_flush = False
        """Whether the last open episode has just ended, so that it is time to ask again."""
        self._rate_limiter = rate_limiter
        self._progress = progress
        self._weights = weights
        self._trials = trials
        self._envs = envs
        self._waiting = waiting
        self._between_episodes = between_episodes
        self._is_expired = True
        self._has_held = False
        self._in_episode: set[int] = set()
        """With `between_episodes`, the environments that cannot be held. Several agents' rows count as one."""

    @property
    def waiting_for(self) -> str | None:
        """What was waited for in the last second, for `apex status`."""
        return self._waiting.recent

    @property
    def stop_reason(self) -> str:
        """Why the run has ended, or empty."""
        return self._progress.latest.finished

    def refresh(self) -> None:
        """Ask the server whether the actor may go on, if the last answer has expired."""
        if not self._is_expired:
            return
        progress = self._progress.poll()
        if progress.finished:
            return
        self.reason = self._reason_to_wait(progress)
        if self.reason:
            return
        self._is_expired = False
        if self._waiting.over() or not self._weights.version:
            self._weights.wait_for_latest()
        if self._between_episodes and self._has_held:
            self._envs.restart()
        self._has_held = False

    def admit(self, env_ids: Array, observations: Array) -> tuple[Array, Array]:
        """Return those of the ready environments that may act. If some may not, this has waited for a moment."""
        self.timeout = _SECONDS_IDLE
        if self.stop_reason:
            return env_ids[:0], observations[:0]
        if not self.reason:
            return env_ids, observations
        agents = self._envs.spaces.agents
        rows = [row for row, env_id in enumerate(env_ids.tolist()) if env_id // agents in self._in_episode]
        if rows:
            self._is_expired = False
        if len(rows) < len(env_ids):
            self._has_held = True
            self.timeout = _SECONDS_HOLDING
        if len(rows) < len(env_ids) or not rows:
            self._waiting.on(self.reason)
        return env_ids[rows], observations[rows]

    def observe(self, step: TimeStep) -> None:
        """Note which environments are in the middle of an episode."""
        if not self._between_episodes:
            return
        agents = self._envs.spaces.agents
        self._in_episode.update((step.env_ids // agents).tolist())
        self._in_episode.difference_update((step.env_ids[step.abandoned] // agents).tolist())
        self._in_episode.difference_update(episode.env // agents for episode in step.episodes)
        self.wants_flush = not self._in_episode

    def expire(self) -> None:
        """Have the next turn ask again. The actor calls this after each flush."""
        self._is_expired = True
        self.wants_flush = False

    def _reason_to_wait(self, progress: RunProgress) -> str:
        self._trials.refresh()
        if self._trials.is_final:
            reason = "" if self._trials.is_playing else "the learner to end the run"
        else:
            reason = self._rate_limiter.actors_wait_for(progress) or ""
        return "the learner, which has stopped" if reason and not progress.learner_is_alive else reason


class InFlight:
    """Keeps what the policy saw and answered in each environment, until the step comes."""

    def __init__(self, envs: int) -> None:
        self._envs = envs
        self._newest: tuple[Array, Array, PolicyOutput] | None = None
        self._by_id: list[Array | None] = []
        """The observations, and then each field of the output, with a row for each id."""

    def put(self, env_ids: Array, observations: Array, output: PolicyOutput) -> None:
        self._file_newest()
        self._newest = env_ids, observations, output

    def take(self, env_ids: Array) -> tuple[Array, PolicyOutput]:
        if (
            self._newest and self._newest[0] is env_ids
        ):  # Environments in lockstep answer with the array they were sent.
            _, observations, output = self._newest
            self._newest = None
            return observations, output
        self._file_newest()
        first, *fields = (None if table is None else table[env_ids] for table in self._by_id)
        assert first is not None
        return first, PolicyOutput._make(fields)

    def _file_newest(self) -> None:
        if self._newest is None:
            return
        env_ids, observations, output = self._newest
        self._newest = None
        arrays = observations, *output
        if not self._by_id:  # The system gives memory only to the rows that are used.
            self._by_id = [
                None if rows is None else np.zeros((self._envs, *rows.shape[1:]), rows.dtype) for rows in arrays
            ]
        for table, rows in zip(self._by_id, arrays, strict=True):
            if table is not None:
                table[env_ids] = rows
