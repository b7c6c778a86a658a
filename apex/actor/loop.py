"""The actor's loop: Algorithm 1 of Horgan et al. (2018), with its side of the rate limiter."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from apex.actor.outbox import ActorStatistics, Outbox
from apex.actor.steering import SteeringClient
from apex.actor.trials import ActorPolicy, TrialClient
from apex.adders.adder import Adder, Items
from apex.core.arrays import Array
from apex.core.scheduler import Stopwatch, Waiting
from apex.core.steps import PolicyOutput, TimeStep
from apex.envs.vector import DoubleBufferedEnvs, VectorEnv
from apex.remote.envs import ClientService
from apex.run.rate_limiter import RateLimiter
from apex.run.state import ProgressClient, RunProgress
from apex.run.weights import WeightClient

_SECONDS_IDLE = 0.05
_SECONDS_HOLDING = 0.005
_STAGES = ("throttle", "weights", "inference", "environment", "experience", "queue")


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
    """The paper's local buffer."""
    initial_priorities: Callable[[list[Items]], Array]
    outbox: Outbox
    trials: TrialClient
    steering: SteeringClient
    statistics: ActorStatistics
    wants_neighbours: bool = False
    """Whether it steps in its own process, so that only further actors could use its host's other cores."""
    stopwatch: Stopwatch = field(default_factory=lambda: Stopwatch(*_STAGES))

    def step(self) -> None:
        """Take one turn of Algorithm 1. An environment's step may come in a later turn than its action."""
        env_ids, observations = self._ready_envs()
        if len(env_ids):
            self._fetch_weights()
            output = self._act(env_ids, observations)
            self._send_actions(env_ids, observations, output)

        experience = self._step_envs()
        if experience:
            blocks = self.adder.add(*experience)
            if blocks:
                priorities = self.initial_priorities(blocks)
                self.outbox.add_items(blocks, priorities)

        if self._is_flush_due():
            self._flush_to_replay()

    def await_steps(self) -> None:
        """Take the steps that are still under way. It waits in one call, so that a stop can tell a hang, and save."""
        self.limiter.timeout = None
        while self.envs.is_stepping:
            if experience := self._step_envs():
                self._store(self.adder.add(*experience))

    def finish(self) -> None:
        """Cut every episode where it stands, and hand over all that is left. It calls no simulator, which may hang."""
        self._store(self.adder.finish())
        self.outbox.close_evaluation()
        self._flush_to_replay()

    def _ready_envs(self) -> tuple[Array, Array]:
        """Return the environments that wait for an action and that the rate limiter lets go on, and what they see."""
        self.stopwatch.enter("throttle")
        self.limiter.refresh()
        self.trials.refresh()
        if self.steering.refresh():
            self.policy.note_change()
        if self.trials.is_final:  # Training is over. What is played from here on is only scored.
            self._store(self.adder.finish())
        return self.limiter.admit(*self.envs.ready())

    def _fetch_weights(self) -> None:
        self.stopwatch.enter("weights")
        self.weights.refresh()

    def _act(self, env_ids: Array, observations: Array) -> PolicyOutput:
        self.stopwatch.enter("inference")
        return self.policy.act(observations, env_ids)

    def _send_actions(self, env_ids: Array, observations: Array, output: PolicyOutput) -> None:
        self.stopwatch.enter("environment")
        self.in_flight.put(env_ids, observations, output)
        if self.trials.is_final:  # The final evaluation does not wait for exploring episodes to end.
            for env_id in self.policy.envs_in_the_way(env_ids):
                self.envs.cut(env_id)
        self.envs.send(env_ids, output.actions)

    def _step_envs(self) -> tuple[Array, PolicyOutput, TimeStep] | None:
        """Receive and count a step. Returns what the adder takes, or None if there is nothing to learn from."""
        self.stopwatch.enter("environment")
        step = self.envs.recv(self.limiter.timeout)
        if step is None:
            return None
        self.stopwatch.enter("experience")
        observations, output = self.in_flight.take(step.env_ids)
        output = self.policy.as_executed(observations, output, step)
        episodes = self.policy.observe(step)
        self.outbox.add_step(step, episodes, is_training=not self.trials.is_final)
        self.weights.count(step.steps)
        self.limiter.observe(step)
        if self.trials.is_final:
            return None
        step.shape_rewards(self.shape_rewards)
        self.statistics.add(step)
        return observations, output, step

    def _is_flush_due(self) -> bool:
        return self.outbox.is_due() or self.limiter.wants_flush or self.trials.has_news

    def _flush_to_replay(self) -> None:
        self.stopwatch.enter("queue")
        if self.outbox.wants_open_blocks():
            self._store(self.adder.close_blocks())
        self.outbox.flush(self._heartbeat())
        self.limiter.expire()

    def _store(self, blocks: list[Items]) -> None:
        if blocks:
            self.outbox.add_items(blocks, self.initial_priorities(blocks))

    def _heartbeat(self) -> dict[str, Any]:
        """Report for `apex status`, and for the learner."""
        return {
            "waiting_for": self.limiter.waiting_for,
            "weights_version": self.weights.version,
            "weights_steps": self.weights.learner_steps,
            "time": self.stopwatch.shares(),
            "envs": self.policy.envs_seen,
            "wants_neighbours": self.wants_neighbours,
            "behaviour": {"policy_lag": self.weights.lag, **self.statistics.summary},
            **self.trials.heartbeat(),
        }


@dataclass(kw_only=True)
class OverlappingActor(Actor):
    """Computes the actions of one half of its environments on `executor`, while the other half steps.

    The simulators stay on the actor's own thread, which some need, and where one that hangs can be interrupted.
    """

    envs: DoubleBufferedEnvs
    executor: Executor

    def _act(self, env_ids: Array, observations: Array) -> PolicyOutput:
        acting = self.executor.submit(self.policy.act, observations, env_ids)
        try:
            self.stopwatch.enter("environment")
            self.envs.step_other_half()
        finally:  # After an error, too, only one thread at a time may use the policy.
            self.stopwatch.enter("inference")
            output = acting.result()
        return output


@dataclass(kw_only=True)
class ServingActor(Actor):
    """An actor whose environments are clients. It also plays the episodes that they start as greedy."""

    clients: ClientService

    def _step_envs(self) -> tuple[Array, PolicyOutput, TimeStep] | None:
        self._fetch_weights()  # Greedy episodes need new ones even if no other episode is acting.
        experience = super()._step_envs()
        greedy_step = self.clients.serve(self.policy.weights, waiting_for=self.limiter.reason)
        if greedy_step:
            self.outbox.add_greedy_episodes(greedy_step.episodes)
            self.weights.count(greedy_step.steps)
        return experience

    def _heartbeat(self) -> dict[str, Any]:
        return super()._heartbeat() | self.clients.heartbeat()


@dataclass
class Limiter:
    """Holds environments back while the actors are ahead of the learner, or have nothing left to play.

    It asks Redis once per flush, and at every turn while all are held. With `between_episodes`, for simulators that do
    not pause, it holds only those that are about to begin an episode, and resets them once more after the wait.
    """

    rate_limiter: RateLimiter
    progress: ProgressClient
    weights: WeightClient
    trials: TrialClient
    envs: VectorEnv
    waiting: Waiting
    between_episodes: bool
    has_clients: bool = False

    def __post_init__(self) -> None:
        self.reason = ""
        """What the environments that are held wait for. Empty while all may go on."""
        self.timeout: float | None = _SECONDS_IDLE
        """How long the actor may wait for a step before it comes back here."""
        self.wants_flush = False
        """Whether the last open episode has just ended, so that it is time to ask again."""
        self._is_expired = True
        self._has_held = False
        self._in_episode: set[int] = set()
        """With `between_episodes`, the environments that cannot be held. Several agents' rows count as one."""

    @property
    def waiting_for(self) -> str | None:
        """What was waited for in the last second, for `apex status`."""
        return self.waiting.recent

    @property
    def stop_reason(self) -> str:
        """Why the run has ended, or empty."""
        return self.progress.latest.finished

    def refresh(self) -> None:
        """Ask the server whether the actor may go on, if the last answer has expired."""
        if not self._is_expired:
            return
        progress = self.progress.poll()
        if progress.finished:
            return
        self.reason = self._reason_to_wait(progress)
        if self.reason:
            return
        self._is_expired = False
        if self.waiting.over() or not self.weights.version:
            self.weights.wait_for_latest()
        if self.between_episodes and self._has_held:
            self.envs.restart()
        self._has_held = False

    def admit(self, env_ids: Array, observations: Array) -> tuple[Array, Array]:
        """Return those of the ready environments that may act. If some may not, this has waited for a moment."""
        self.timeout = _SECONDS_IDLE
        if self.stop_reason:
            return env_ids[:0], observations[:0]
        if not self.reason:
            return env_ids, observations
        agents = self.envs.spaces.agents
        rows = [row for row, env_id in enumerate(env_ids.tolist()) if env_id // agents in self._in_episode]
        if rows:
            self._is_expired = False
        if len(rows) < len(env_ids):
            self._has_held = True
            self.timeout = _SECONDS_HOLDING
        if len(rows) < len(env_ids) or not rows:
            self.waiting.on(self.reason)
        return env_ids[rows], observations[rows]

    def observe(self, step: TimeStep) -> None:
        """Note which environments are in the middle of an episode."""
        if not self.between_episodes:
            return
        agents = self.envs.spaces.agents
        self._in_episode.update((step.env_ids // agents).tolist())
        self._in_episode.difference_update((step.env_ids[step.abandoned] // agents).tolist())
        self._in_episode.difference_update(episode.env // agents for episode in step.episodes)
        self.wants_flush = not self._in_episode

    def expire(self) -> None:
        """Have the next turn ask again. The actor calls this after each flush."""
        self._is_expired = True
        self.wants_flush = False

    def _reason_to_wait(self, progress: RunProgress) -> str:
        self.trials.refresh()
        if self.trials.is_final:
            # A client may step its episodes together, so holding one here would stall those of the trial elsewhere.
            is_serving = self.has_clients and progress.learner_is_alive and not self.trials.awaits_candidate
            reason = "" if self.trials.is_playing or is_serving else "the learner to end the run"
        else:
            reason = self.rate_limiter.actors_wait_for(progress) or ""
        return "the learner, which has stopped" if reason and not progress.learner_is_alive else reason


class InFlight:
    """Keeps what the policy saw and answered in each environment, until the step comes."""

    def __init__(self, envs: int) -> None:
        self._envs = envs
        self._batches: deque[tuple[Array, Array, PolicyOutput]] = deque()
        """As they were put, oldest first."""
        self._by_id: list[Array | None] = []
        """For batches whose steps come apart: the observations, then each field of the output, with a row per id."""

    def put(self, env_ids: Array, observations: Array, output: PolicyOutput) -> None:
        self._batches.append((env_ids, observations, output))

    def take(self, env_ids: Array) -> tuple[Array, PolicyOutput]:
        # Environments in lockstep answer with the very array of ids that they were sent, so nothing is copied.
        if self._batches and self._batches[0][0] is env_ids:
            _, observations, output = self._batches.popleft()
            return observations, output
        while self._batches:
            self._split_by_id(*self._batches.popleft())
        first, *fields = (None if table is None else table[env_ids] for table in self._by_id)
        assert first is not None
        return first, PolicyOutput._make(fields)

    def _split_by_id(self, env_ids: Array, observations: Array, output: PolicyOutput) -> None:
        arrays = observations, *output
        if not self._by_id:  # The system gives memory only to the rows that are used.
            self._by_id = [
                None if rows is None else np.zeros((self._envs, *rows.shape[1:]), rows.dtype) for rows in arrays
            ]
        for table, rows in zip(self._by_id, arrays, strict=True):
            if table is not None:
                table[env_ids] = rows
