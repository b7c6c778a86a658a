"""How a part of an observation is read as an image, and which encoders can take it. No torch is needed to tell."""

import math

from apex.agents.settings import NetworkSettings
from apex.core.spaces import ArraySpec, EnvironmentSpec

SMALLEST_SIDES = {"minatar": 3, "small": 20, "nature": 36, "impala": 8}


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
    if settings.encoder == "mlp":
        return {}
    least = SMALLEST_SIDES.get(settings.encoder)
    # A grid of floats is an image only where it is all that a convolutional encoder was given.
    parts = {path: part for path, part in spaces.inputs.items() if part.is_image or (least and not path)}
    shapes = {path: image_shape(part, settings) for path, part in parts.items()}
    return {path: shape for path, shape in shapes.items() if shape and min(shape[1:]) >= (least or 1)}
