"""An actor's environments, as one group, or as two that take turns (Sample Factory's double buffering)."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from apex.agents.policy import Policy
from apex.envs.vector import Envs
from apex.experience.adder import Adder, Items
from apex.experience.steps import Decision
from apex.run.tensors import Tensors


@dataclass(frozen=True)
class EnvGroup:
    """Environments that step together, with their policy and adder."""

    envs: Envs
    policy: Policy
    adder: Adder
    first_env: int

    def decide(self) -> Decision:
        return self.policy.act(self.envs.observations)


class EnvGroups:
    """While one group steps, `executor` computes the actions of the next."""

    def __init__(self, groups: Sequence[EnvGroup], executor: Executor) -> None:
        self._groups = deque(groups)
        self._executor = executor
        self._ahead: Future[Decision] | None = None

    def next_decision(self) -> tuple[EnvGroup, Decision]:
        group = self._groups[0]
        decision = self._ahead.result() if self._ahead else group.decide()
        self._groups.rotate()
        if self._groups[0] is not group:
            self._ahead = self._executor.submit(self._groups[0].decide)
        return group, decision

    def load(self, weights: Tensors) -> None:
        for group in self._idle():
            group.policy.load(weights)

    def close_blocks(self) -> list[Items]:
        return [items for group in self._groups for items in group.adder.close_blocks()]

    def finish(self) -> list[Items]:
        return [items for group in self._idle() for items in group.adder.finish()]

    def _idle(self) -> deque[EnvGroup]:
        """The groups, once no other thread is using a policy."""
        if self._ahead:
            self._ahead.result()
        return self._groups
