"""Ape-X: distributed prioritized experience replay on Redis. The names here load lazily, since some need torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from apex.agents.registry import register_encoder
    from apex.envs.wrappers import register_wrapper
    from apex.launch.api import train
    from apex.launch.deploying import load_policy

__all__ = ["load_policy", "register_encoder", "register_wrapper", "train"]

_HOMES = {
    "load_policy": "apex.launch.deploying",
    "register_encoder": "apex.agents.registry",
    "register_wrapper": "apex.envs.wrappers",
    "train": "apex.launch.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'apex' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
