"""Follows a run's commands to its environments, as far as this process's own arguments allow them."""

from collections.abc import Sequence

from apex.envs.steering import Steering
from apex.run.state import ProgressClient, Run
from apex.run.steering import refuse_unless_allowed


class SteeringClient:
    """Keeps `steering` up to date. It goes by the last poll of `progress`."""

    def __init__(self, run: Run, progress: ProgressClient, allowed: Sequence[str]) -> None:
        self.steering = Steering(allowed)
        self._run = run
        self._progress = progress
        self.refresh()

    def refresh(self) -> bool:
        """Take up any new commands, and return whether there were some."""
        known = self.steering.commands
        if self._progress.latest.steered <= len(known):
            return False
        new = self._run.commands()[len(known) :]
        for command in new:
            refuse_unless_allowed(command.name, self.steering.names)
        known.extend(new)
        return bool(new)
