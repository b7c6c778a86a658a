"""The actor's loop: Algorithm 1 of Horgan et al. (2018)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from apex.actor.limiter import Limiter
from apex.actor.outbox import ActorStatistics, Outbox
from apex.actor.trials import ActorPolicy, TrialClient
from apex.adders.adder import Adder, Items
from apex.core.arrays import Array
from apex.core.scheduler import Stopwatch
from apex.core.steps import PolicyOutput
from apex.envs.vector import VectorEnv
from apex.remote.envs import ClientService
from apex.run.weights import WeightClient

STAGES = ("throttle", "weights", "inference", "environment", "experience", "queue")


@dataclass(kw_only=True)
class Actor:
    """Acts in whichever environments are ready, and stores their steps. It talks to Redis once per flush."""

    envs: VectorEnv
    limiter: Limiter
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
