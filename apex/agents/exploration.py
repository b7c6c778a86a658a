"""The chance of a random action in each of an actor's environments."""

import numpy as np

from apex.agents.settings import AgentSettings
from apex.replay.fields import Array

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def epsilons(settings: AgentSettings, *, actor: int, envs: int) -> Array:
    """Ape-X's ladder spaces its rungs by the number of actors. Steps of the golden ratio need no total."""
    if not settings.epsilon_ladder:
        return np.full(envs, settings.epsilon)
    rungs = (actor * envs + np.arange(envs)) * _GOLDEN_RATIO % 1
    ladder: Array = 0.4 ** (1 + 7 * rungs)
    return ladder
