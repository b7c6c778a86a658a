"""Which encoders there are, and which of them can take an observation. No torch is needed to tell."""

import logging
import math
from collections.abc import Callable
from typing import Any

from apex.config.agents import NetworkSettings
from apex.core.spaces import ArraySpec, EnvironmentSpec
from apex.errors import unknown

log = logging.getLogger(__name__)

SMALLEST_SIDES = {"minatar": 3, "small": 20, "nature": 36, "impala": 8}
"""The convolutional encoders, each with the least height and width that it takes."""
BUILT_IN_ENCODERS = ("mlp", *SMALLEST_SIDES)

_ENCODERS: dict[str, Callable[..., Any]] = {}


def register_encoder(name: str, encoder: Callable[..., Any]) -> None:
    """Let `network.encoder` name a function or class that makes a torch module from the shape of its input.

    For a Dict or Tuple observation, the shape and the input are dicts by path. `network.options` are passed as
    keyword arguments. The module returns a tensor of [batch, features].
    """
    if name in BUILT_IN_ENCODERS:  # The user's wins, so a version that adds an encoder breaks no program.
        log.warning("your encoder takes the place of the built-in encoder %r", name)
    _ENCODERS[name] = encoder


def find_encoder(name: str) -> Callable[..., Any] | None:
    """The user's encoder of this name, or None for a built-in one."""
    known = (*BUILT_IN_ENCODERS, *_ENCODERS)
    if name not in known:
        raise unknown("network.encoder", name, known)
    return _ENCODERS.get(name)


def built_in_encoder(settings: NetworkSettings) -> str:
    """The name of the run's encoder if that is a built-in one. It is empty for the user's, whatever its name."""
    return "" if settings.encoder in _ENCODERS else settings.encoder


def natural_encoder(spaces: EnvironmentSpec, settings: NetworkSettings) -> str:
    """The built-in encoder that suits the largest image in the observation: small, minatar, or mlp for none."""
    images = [image_shape(part, settings) for part in spaces.inputs.values() if part.is_image]
    side = max((min(image[1:]) for image in images if image), default=0)
    if side > 32:
        return "small"
    return "minatar" if side >= SMALLEST_SIDES["minatar"] else "mlp"


def channels_are_last(part: ArraySpec, settings: NetworkSettings) -> bool:
    if len(part.frame_shape) < 3 or settings.channels != "auto":
        return len(part.frame_shape) >= 3 and settings.channels == "last"
    first, middle, last = part.shape[-3:]
    return first == middle if (first == middle or middle == last) else last < first


def image_shape(part: ArraySpec, settings: NetworkSettings) -> tuple[int, int, int] | None:
    """Channels, height and width, or None if it cannot be an image. The frames of a stack count as channels."""
    if part.classes or len(part.frame_shape) not in (2, 3, 4):
        return None
    height, width = part.shape[-3:-1] if channels_are_last(part, settings) else part.shape[-2:]
    return math.prod(part.shape) // (height * width), height, width


def convolved(spaces: EnvironmentSpec, settings: NetworkSettings) -> dict[str, tuple[int, int, int]]:
    """The inputs that the encoder takes as images, with their shapes. Any others it takes flat."""
    encoder = built_in_encoder(settings)
    if encoder == "mlp":
        return {}
    least = SMALLEST_SIDES.get(encoder)
    # A grid of floats is an image only where it is all that a convolutional encoder was given.
    parts = {path: part for path, part in spaces.inputs.items() if part.is_image or (least and not path)}
    shapes = {path: image_shape(part, settings) for path, part in parts.items()}
    return {path: shape for path, shape in shapes.items() if shape and min(shape[1:]) >= (least or 1)}
