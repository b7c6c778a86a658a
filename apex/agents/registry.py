"""Agents and encoders by name. Settings may come from Redis, so no name leads to an import of the user's code."""

import dataclasses
import importlib
import logging
import pkgutil
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from apex.agents.networks.images import SMALLEST_SIDES
from apex.agents.traits import Traits
from apex.errors import UsageError, unknown

if TYPE_CHECKING:
    from apex.agents.agent import Agent

log = logging.getLogger(__name__)

BUILT_IN_ENCODERS = ("mlp", *SMALLEST_SIDES)
_ENCODERS: dict[str, Callable[..., Any]] = {}
_AGENTS: dict[str, type["Agent[Any]"]] = {}


def register_agent(name: str, agent: type["Agent[Any]"]) -> None:
    """Let `agent.kind` name a subclass of `apex.agents.Agent`. Its own settings go in the section of that name."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,99}", name)):
        raise UsageError(f"an agent's name has up to 100 letters, digits, _ and -, and begins with a letter: {name!r}")
    _check_class(agent)
    if agent.__module__.startswith(f"{__package__}."):
        _AGENTS.setdefault(name, agent)  # The user's wins, so a version that adds an agent breaks no program.
        return
    if name in built_in_traits():
        log.warning("%s takes the place of the built-in agent %r", agent.__name__, name)
    _AGENTS[name] = agent


def find_agent(name: str) -> type["Agent[Any]"]:
    require_traits(name)
    if name not in _AGENTS:
        importlib.import_module(f"{__package__}.{name}.agent")
    return _AGENTS[name]


def find_traits(name: str) -> type[Traits] | None:
    """None for an agent whose code this process has not imported."""
    return _AGENTS.get(name) or built_in_traits().get(name)


def require_traits(name: str) -> type[Traits]:
    if (traits := find_traits(name)) is None:
        raise unknown("agent.kind", name, [*built_in_traits(), *_AGENTS])
    return traits


@cache
def built_in_traits() -> dict[str, type[Traits]]:
    """A built-in agent is a folder here, with `traits.TRAITS`, and an `agent` module that registers it."""
    here = Path(__file__).parent
    names = [module.name for module in pkgutil.iter_modules([str(here)]) if (here / module.name / "traits.py").exists()]
    return {name: importlib.import_module(f"{__package__}.{name}.traits").TRAITS for name in names}


def _check_class(agent: Any) -> None:
    if not (isinstance(agent, type) and issubclass(agent, Traits)):
        raise UsageError(f"register_agent takes a subclass of apex.agents.Agent, not {agent!r}")
    name, settings = agent.__name__, agent.Settings
    if missing := sorted(getattr(agent, "__abstractmethods__", ())):
        raise UsageError(f"{name} lacks the method {missing[0]}: an agent has build_network, loss and act")
    if not (isinstance(settings, type) and dataclasses.is_dataclass(settings)):
        raise UsageError(f"{name}.Settings must be a dataclass, not {settings!r}")
    for field in dataclasses.fields(settings):
        if field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{name}.Settings.{field.name} needs a default")
    kinds = agent.action_spaces
    if not (isinstance(kinds, tuple | list) and kinds and all(isinstance(kind, type) for kind in kinds)):
        raise UsageError(f"{name}.action_spaces must be a tuple of Gymnasium's classes, as in (Box,), not {kinds!r}")


def register_encoder(name: str, encoder: Callable[..., Any]) -> None:
    """Let `network.encoder` name a function or class that makes a torch module from the shape of its input.

    For a Dict or Tuple observation, the shape and the input are dicts by path. `network.options` are passed as
    keyword arguments. The module returns a tensor of [batch, features].
    """
    if name in BUILT_IN_ENCODERS:
        raise UsageError(f"apex has an encoder named {name!r} itself: choose another name")
    _ENCODERS[name] = encoder


def find_encoder(name: str) -> Callable[..., Any] | None:
    """None for one that is built in."""
    if name not in (known := (*BUILT_IN_ENCODERS, *_ENCODERS)):
        raise unknown("network.encoder", name, known)
    return _ENCODERS.get(name)
