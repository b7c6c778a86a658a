"""How an agent plugs into the loops: a policy, an adder and a trainer. The loops know nothing else of it."""

from typing import Any, Protocol

from apex.experience.steps import Decision, Outcome
from apex.replay.fields import Array
from apex.run.tensors import Tensors


class Policy(Protocol):
    """Acts in a fixed batch of environments. Whatever it remembers between steps is its own affair."""

    has_values: bool
    """Whether its decisions carry the values that first priorities are made from."""

    def act(self, observations: Array) -> Decision:
        """Until it has been given weights, a policy acts at random."""

    def observe(self, outcome: Outcome) -> None:
        """Hear what came of the last decision."""

    def reset(self) -> None:
        """The next observations are of other environments, which all begin an episode."""

    def load(self, weights: Tensors) -> None:
        """Take what `Trainer.weights` returned."""


class Update(Protocol):
    """What an update found. A GPU may still be at work on it, and until it `is_ready`, reading it waits."""

    @property
    def is_ready(self) -> bool: ...

    @property
    def priorities(self) -> Array: ...

    @property
    def metrics(self) -> dict[str, float]: ...


class Trainer(Protocol):
    """The arrays that it returns are copies, which other threads may read while training goes on."""

    def update(self, data: dict[str, Any], weights: Array, step: int) -> Update:
        """Learn from flat columns with these importance weights. `step` is the number of updates before this one."""

    def weights(self) -> Tensors:
        """What a policy needs, and no more."""

    def state(self) -> Tensors:
        """All that it takes to go on training. A policy can load what is under `WEIGHTS_PREFIX`."""

    def restore(self, state: Tensors) -> None: ...

    def start_from(self, weights: Tensors) -> None:
        """Go on from weights alone, when the rest of the state is lost."""


WEIGHTS_PREFIX = "online."


def with_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """The tensors whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
