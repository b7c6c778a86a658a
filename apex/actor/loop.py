"""The actor's loop: Algorithm 1 of Horgan et al. (2018)."""

from dataclasses import dataclass

from apex.actor.env_groups import EnvGroups, as_executed
from apex.actor.gate import ThrottleGate
from apex.actor.outbox import Outbox
from apex.actor.statistics import ActorStatistics
from apex.actor.trials import TrialClient
from apex.core.scheduler import Stopwatch
from apex.run.weights import WeightClient

STAGES = ("throttle", "weights", "inference", "environment", "experience", "queue")


@dataclass
class Actor:
    """It talks to Redis once per flush, not once per step."""

    gate: ThrottleGate
    weights: WeightClient
    trials: TrialClient
    groups: EnvGroups
    outbox: Outbox
    behaviour: ActorStatistics
    stopwatch: Stopwatch

    def step(self) -> None:
        """Step a group of environments, or wait for a moment."""
        self.stopwatch.enter("throttle")
        is_open = self.gate.is_open()
        self.trials.refresh()
        if self.trials.is_final:
            self.outbox.add_items(self.groups.finish())
        if is_open:
            self._act()
        if self.outbox.is_due() or self.gate.wants_flush() or self.trials.has_news:
            self._flush()

    def finish(self) -> None:
        """Cut every episode where it stands, and hand over all that is left."""
        self.outbox.add_items(self.groups.finish())
        self.outbox.close_evaluation()
        self._flush()

    def _act(self) -> None:
        self.stopwatch.enter("weights")
        self.weights.refresh()
        self.stopwatch.enter("inference")
        group, decision = self.groups.next_decision()
        self.stopwatch.enter("environment")
        if self.trials.is_final:
            group.make_way()
        observations, decision, outcome = as_executed(group.step(decision), group.policy.exploring)
        self.stopwatch.enter("inference")
        of_training = group.policy.observe(outcome)
        self.stopwatch.enter("experience")
        self.outbox.add_outcome(of_training, group.first_env, is_counted=not self.trials.is_final)
        if not self.trials.is_final:
            self.outbox.add_items(group.adder.add(observations, decision, outcome))
            self.behaviour.add(decision.actions, outcome, group.first_env)
        self.weights.count(outcome.steps + outcome.greedy_steps)
        self.gate.observe(outcome)

    def _flush(self) -> None:
        self.stopwatch.enter("queue")
        weights = {"weights_version": self.weights.version, "weights_steps": self.weights.learner_steps}
        note = {"waiting_for": self.gate.waiting_for, **weights, "time": self.stopwatch.shares()}
        behaviour = {"policy_lag": self.weights.lag, **self.behaviour.summary}
        self.outbox.flush(note | self.groups.note() | self.trials.note() | {"behaviour": behaviour})
        self.gate.close()
