"""An actor's environments, as one group, or as two that take turns (Sample Factory's double buffering)."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, Protocol

from apex.actor.candidate import ActorPolicy, with_actions
from apex.adders.adder import Adder, Items
from apex.agents.policy import Policy
from apex.core.arrays import Tensors
from apex.core.steps import PolicyOutput, Step
from apex.envs.vector import VectorEnv


class Group(Protocol):
    """Slots that are decided for together, with their policy and adder."""

    @property
    def policy(self) -> ActorPolicy: ...

    @property
    def adder(self) -> Adder: ...

    @property
    def first_env(self) -> int: ...

    def decide(self) -> PolicyOutput: ...

    def step(self, decision: PolicyOutput) -> Step: ...

    def load(self, weights: Tensors) -> None: ...

    def make_way(self) -> None:
        """End the exploring episodes that a trial is waiting for, if that can be done."""

    def note(self) -> dict[str, Any]:
        """For `apex status`."""


@dataclass(frozen=True)
class EnvGroup:
    """A `Group` of environments that step together."""

    envs: VectorEnv
    policy: ActorPolicy
    adder: Adder
    first_env: int

    def decide(self) -> PolicyOutput:
        return self.policy.act(self.envs.observations)

    def step(self, decision: PolicyOutput) -> Step:
        return Step(self.envs.observations, decision, self.envs.step(decision.actions))

    def load(self, weights: Tensors) -> None:
        self.policy.exploring.load(weights)

    def make_way(self) -> None:
        for env in self.policy.envs_in_the_way():
            self.envs.cut(env)

    def note(self) -> dict[str, Any]:
        return {}


def as_executed(step: Step, policy: Policy) -> Step:
    """Where something has intervened, with the action that was executed, and its value."""
    if not step.outcome.interventions:
        return step
    actions = step.decision.actions.copy()
    actions[list(step.outcome.interventions)] = list(step.outcome.interventions.values())
    return step._replace(decision=with_actions(step.decision, actions, step.observations, policy))


class EnvGroups:
    """While one group steps, `executor` computes the actions of the next."""

    def __init__(self, groups: Sequence[Group], executor: Executor) -> None:
        self.each = tuple(groups)
        self._groups = deque(groups)
        self._executor = executor
        self._ahead: Future[PolicyOutput] | None = None

    def next_decision(self) -> tuple[Group, PolicyOutput]:
        group = self._groups[0]
        decision = self._ahead.result() if self._ahead else group.decide()
        self._groups.rotate()
        if self._groups[0] is not group:
            self._ahead = self._executor.submit(self._groups[0].decide)
        return group, decision

    def load(self, weights: Tensors) -> None:
        for group in self.idle():
            group.load(weights)

    def note(self) -> dict[str, Any]:
        return self._groups[0].note()

    def close_blocks(self) -> list[Items]:
        return [items for group in self._groups for items in group.adder.close_blocks()]

    def finish(self) -> list[Items]:
        return [items for group in self.idle() for items in group.adder.finish()]

    def idle(self) -> Sequence[Group]:
        """The groups, once no other thread is using a policy."""
        if self._ahead:
            self._ahead.result()
        return self.each
