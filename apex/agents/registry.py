"""The encoders that users have registered. Settings may come from Redis, so a name is looked up and never imported."""

from collections.abc import Callable
from typing import Any

from apex.agents.images import SMALLEST_SIDES
from apex.store.errors import UsageError, suggest

BUILT_IN_ENCODERS = ("mlp", *SMALLEST_SIDES)
_ENCODERS: dict[str, Callable[..., Any]] = {}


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
        raise UsageError(
            f"unknown network.encoder {name!r}: {suggest(name, known)}. "
            "If your own code registers it, load that with --import MODULE"
        )
    return _ENCODERS.get(name)
