"""The small interface behind which every kind of environment sits."""

from typing import Protocol

from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import TimeStep


class VectorEnv(Protocol):
    """A batch of environments that reset by themselves, within the step that ends an episode."""

    spaces: EnvironmentSpec
    observations: Array
    """What to act on. Each step makes a new array, so this one may be kept."""

    def step(self, actions: Array) -> TimeStep: ...

    def cut(self, env: int) -> None:
        """Make the next step end this environment's episode, as a time limit would. `restart` takes that back.

        `env` counts environments, not rows: a world of several agents is one.
        """

    def restart(self, seeds: list[int] | None = None) -> None:
        """Reset again: with new `seeds`, or for a simulator that has run on while its actor waited."""

    def render(self) -> Array:
        """The first environment as an RGB image. Only for environments that were made to render."""

    def close(self) -> None: ...
