"""The actors of one `apex train`, whose number follows what the simulator turns out to need and to allow."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from apex.envs.isolation import CodeBundle
from apex.errors import ApexError, UsageError
from apex.launch.cluster import ClusterLauncher
from apex.launch.launchers import Launcher
from apex.launch.roles import RoleSpec
from apex.launch.supervisor import SupervisedRole, supervised
from apex.run.state import LiveRole

log = logging.getLogger(__name__)


@dataclass
class Fleet:
    """Starts the `first` actors. More follow as a cluster's launcher says, or up to `most` if one wants neighbours."""

    launcher: Launcher
    spec: RoleSpec
    """Of any actor, without its id."""
    code: CodeBundle
    first: int
    is_chosen: bool
    """Whether the number is apex's choice. The run then goes on without an actor that cannot build its simulators."""
    most: int = 0

    def __post_init__(self) -> None:
        self._actors: list[SupervisedRole] = []
        self._have_stepped: set[str] = set()
        self._given_up: set[str] = set()

    @contextmanager
    def started(self) -> Iterator[list[SupervisedRole]]:
        spec = replace(self.spec, actors_on_host=self.first) if self.most else self.spec
        specs = [replace(spec, actor_id=index) for index in range(self.first)]
        with supervised(self.launcher, specs, self.code) as self._actors:
            yield self._actors

    def keep_running(self, live_roles: Mapping[str, LiveRole] | None) -> None:
        """Start the actors that are due, and restart those that have failed. `live_roles` is None if unknown."""
        known = dict(live_roles or {})
        self._have_stepped.update(name for name, role in known.items() if role.heartbeat.get("envs"))
        for actor_id in range(len(self._actors), self._due(known)):
            self._actors.append(SupervisedRole(self.launcher, replace(self.spec, actor_id=actor_id), self.code))
        for actor in self._actors:
            name = actor.spec.name
            if name in self._given_up:
                continue
            try:
                is_starting = name in known and "envs" not in known[name].heartbeat
                actor.keep_running(has_lease=None if live_roles is None else name in known, is_starting=is_starting)
            except ApexError as error:
                is_spare = self.is_chosen and self._have_stepped and name not in self._have_stepped
                if isinstance(error, UsageError) or not is_spare:
                    raise
                log.warning("going on without %s: %s", name, error)
                self._given_up.add(name)

    def _due(self, live_roles: dict[str, LiveRole]) -> int:
        if isinstance(self.launcher, ClusterLauncher):
            self.launcher.update(live_roles)
            return self.launcher.actors_due
        return self.most if any(role.heartbeat.get("wants_neighbours") for role in live_roles.values()) else 0
