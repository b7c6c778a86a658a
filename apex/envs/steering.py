"""Carries a run's commands out on an environment."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from apex.envs.isolation import Env
from apex.envs.multi_agent import MultiAgentEnv
from apex.envs.native import NativeEnv
from apex.errors import UsageError, suggest
from apex.run.steering import Command


@dataclass(frozen=True)
class Steering:
    """An actor shares one with its environments. Each catches up with the `commands` before its next step or reset."""

    names: Sequence[str] = ()
    """The attributes and methods that may be steered."""
    commands: list[Command] = field(default_factory=list)

    def check(self, env: Env) -> None:
        """Refuse a name that the environment lacks, before a command has it. Setting it would do nothing."""
        for name in self.names:
            _owners(env, name)


def obey(env: Env, command: Command) -> None:
    for owner in _owners(env, command.name):
        args, kwargs = deepcopy((command.args, command.kwargs))  # An environment may change a list that it is given.
        try:
            if command.kind == "set":
                setattr(owner, command.name, *args)
            else:
                getattr(owner, command.name)(*args, **kwargs)
        except Exception as error:  # It may be a passing crash of the simulator, so it counts as any failure does.
            cause = f"{type(error).__name__}: {error}"
            remedy = "if the command is wrong, delete its line from steering.jsonl"
            raise RuntimeError(f"steering {command.name!r} raised {cause} ({remedy})") from error


def _owners(outermost: Any, name: str) -> list[Any]:
    """Find the object behind the wrappers that has this attribute, or those of a batch of such environments."""
    layer = outermost
    seen: list[str] = []
    while layer is not None:
        if name in dir(layer):  # Unlike `hasattr`, this is not misled by a wrapper that passes unknown names on.
            return [layer]
        seen += [each for each in dir(layer) if not each.startswith("_")]
        if isinstance(layer, NativeEnv):
            layer = layer.simulator
        elif isinstance(layer, MultiAgentEnv):
            layer = layer.parallel
        elif isinstance(batch := getattr(layer, "envs", None), list):
            return [owner for env in batch for owner in _owners(env, name)]
        else:
            layer = getattr(layer, "aec_env", getattr(layer, "env", None))
    raise UsageError(f"the environment has no {name!r} to steer: {suggest(name, seen)}")
