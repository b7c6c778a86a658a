"""How much each of an actor's environments explores."""

import numpy as np

from apex.agents.settings import AgentSettings
from apex.replay.fields import Array

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def ladder_positions(*, actor: int, envs: int) -> Array:
    """Each environment's position in [0, 1). Ape-X needs the number of actors for this, and the golden ratio none."""
    return (actor * envs + np.arange(envs)) * _GOLDEN_RATIO % 1


def epsilons(settings: AgentSettings, positions: Array) -> Array:
    return 0.4 ** (1 + 7 * positions) if settings.epsilon_ladder else np.full(len(positions), settings.epsilon)
