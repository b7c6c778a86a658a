"""Agents by name: registering the user's, and making the one that a run's settings name."""

import dataclasses
import logging
import pkgutil
import re
from typing import TYPE_CHECKING, Any

from apex.config.agents import AGENTS, BUILT_IN_AGENTS, AgentSpec, find_agent_spec
from apex.config.settings import Settings
from apex.core.spaces import EnvironmentSpec
from apex.errors import UsageError

if TYPE_CHECKING:
    import torch

    from apex.agents.agent import Agent

log = logging.getLogger(__name__)


def register_agent(name: str, agent: type["Agent[Any]"]) -> None:
    """Let `agent.kind` name a subclass of `apex.agents.Agent`. Its own settings go in the section of that name."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,99}", name)):
        raise UsageError(f"an agent's name has up to 100 letters, digits, _ and -, and begins with a letter: {name!r}")
    _check_class(agent)
    if name in BUILT_IN_AGENTS:  # The user's wins, so a version that adds an agent breaks no program.
        log.warning("%s takes the place of the built-in agent %r", agent.__name__, name)
    AGENTS[name] = AgentSpec(agent, agent.Settings, tuple(agent.action_spaces))


def find_agent(name: str) -> type["Agent[Any]"]:
    agent = find_agent_spec(name).agent_class
    return pkgutil.resolve_name(agent) if isinstance(agent, str) else agent


def make_agent(settings: Settings, spaces: EnvironmentSpec, device: "torch.device") -> "Agent[Any]":
    return find_agent(settings.agent.kind)(spaces, settings.own, settings.agent, settings.network, device)


def _check_class(agent: Any) -> None:
    from apex.agents.agent import Agent  # A supervisor imports this module, and does without torch.

    if not (isinstance(agent, type) and issubclass(agent, Agent)):
        raise UsageError(f"register_agent takes a subclass of apex.agents.Agent, not {agent!r}")
    name = agent.__name__
    if missing := sorted(agent.__abstractmethods__):
        raise UsageError(f"{name} lacks the method {missing[0]}: an agent has build_network, loss and act")
    if not (isinstance(agent.Settings, type) and dataclasses.is_dataclass(agent.Settings)):
        raise UsageError(f"{name}.Settings must be a dataclass, not {agent.Settings!r}")
    for field in dataclasses.fields(agent.Settings):
        if field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{name}.Settings.{field.name} needs a default")
    kinds = agent.action_spaces
    if not (isinstance(kinds, tuple | list) and kinds and all(isinstance(kind, type) for kind in kinds)):
        raise UsageError(f"{name}.action_spaces must be a tuple of Gymnasium's classes, as in (Box,), not {kinds!r}")
