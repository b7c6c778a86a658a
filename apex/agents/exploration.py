"""How much each of an actor's environments explores."""

import numpy as np

from apex.agents.networks.statistics import LARGEST_RETURN
from apex.agents.settings import AgentSettings
from apex.core.arrays import Array, Tensors

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def ladder_positions(*, actor: int, envs: int) -> Array:
    """Each environment's position in [0, 1). Ape-X needs the number of actors for this, and the golden ratio none."""
    return (actor * envs + np.arange(envs)) * _GOLDEN_RATIO % 1


def epsilons(settings: AgentSettings, positions: Array) -> Array:
    return 0.4 ** (1 + 7 * positions) if settings.epsilon_ladder else np.full(len(positions), settings.epsilon)


def of_slots(values: Array, slots: Array | None) -> Array:
    """From a value for each slot, or one for all."""
    return values if slots is None or values.size == 1 else values[slots]


class Exploration:
    """Decides when a policy acts at random. `epsilons` has a chance per environment, or is a scalar for evaluation.

    Without weights it always does. While the learner has seen no reward, there is nothing to be greedy for, and its
    noise withers. The chances are then spread from 1 downwards, if the run normalises rewards and so can tell.
    """

    def __init__(self, epsilons: Array) -> None:
        self._epsilons = epsilons
        self._chances: Array = np.ones(())

    def load(self, weights: Tensors) -> None:
        self._chances = self._epsilons
        if self._epsilons.ndim and not weights.get(LARGEST_RETURN, 1):
            self._chances = np.maximum(self._epsilons, 1 - ladder_positions(actor=0, envs=len(self._epsilons)))

    def at_random(self, shape: tuple[int, ...], rng: np.random.Generator, slots: Array | None = None) -> Array:
        """The first axis is that of the environments, or of these `slots` among them."""
        return (of_slots(self._chances, slots) > rng.random(shape).T).T
