"""Ape-X: distributed prioritized experience replay on Redis. The names here load lazily, since some need torch."""

from typing import TYPE_CHECKING

from apex.core.lazy import lazy_names

if TYPE_CHECKING:
    from apex.agents.registry import register_agent
    from apex.api.evaluating import compare, evaluate
    from apex.api.training import train
    from apex.config.encoders import register_encoder
    from apex.demos.recording import Recorder
    from apex.envs.wrappers import register_wrapper
    from apex.progress import Progress
    from apex.tools.load_policy import load_policy

__version__ = "0.2.0"
__all__ = [
    "Progress",
    "Recorder",
    "compare",
    "evaluate",
    "load_policy",
    "register_agent",
    "register_encoder",
    "register_wrapper",
    "train",
]

__getattr__ = lazy_names(
    __name__,
    Progress="progress",
    Recorder="demos.recording",
    compare="api.evaluating",
    evaluate="api.evaluating",
    load_policy="tools.load_policy",
    register_agent="agents.registry",
    register_encoder="config.encoders",
    register_wrapper="envs.wrappers",
    train="api.training",
)


def __dir__() -> list[str]:
    return __all__
