"""Which observations are images, and which encoders can take them. No torch is needed to tell."""

from apex.agents.settings import NetworkSettings

_SMALLEST_SIDE = {"minatar": 3, "small": 20, "nature": 36, "impala": 8}


def channels_are_last(shape: tuple[int, ...], settings: NetworkSettings) -> bool:
    if len(shape) != 3 or settings.channels != "auto":
        return len(shape) == 3 and settings.channels == "last"
    first, middle, last = shape
    return first == middle if (first == middle or middle == last) else last < first


def image_shape(shape: tuple[int, ...], settings: NetworkSettings) -> tuple[int, int, int] | None:
    """Channels, height and width, or None if the shape is not an image's."""
    if len(shape) == 2:
        return 1, shape[0], shape[1]
    if len(shape) == 3:
        return (shape[2], shape[0], shape[1]) if channels_are_last(shape, settings) else (shape[0], shape[1], shape[2])
    return None


def encoder_fits(shape: tuple[int, ...], settings: NetworkSettings) -> bool:
    image = image_shape(shape, settings)
    return settings.encoder == "mlp" or (image is not None and min(image[1:]) >= _SMALLEST_SIDE[settings.encoder])
