"""From a batch of observations, as the environment gives them, to a batch of feature vectors."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from apex.agents.networks.statistics import ObservationStatistics
from apex.config.agents import NetworkSettings
from apex.config.encoders import built_in_encoder, channels_are_last, convolved, find_encoder
from apex.core.spaces import ArraySpec, EnvironmentSpec
from apex.errors import UsageError

Observations = Any
"""A tensor, or nested dicts of them."""
Shapes = dict[str, tuple[int, ...]]


class Encoder(nn.Module):
    """Turns observations of any space into [batch, `features`].

    With a `precision` below float32, it computes in that. Its parameters and its features stay float32. With a
    `random_shift`, it moves each image at random. Only the learner sets either.
    """

    def __init__(self, spaces: EnvironmentSpec, settings: NetworkSettings) -> None:
        super().__init__()
        images = convolved(spaces, settings)
        self.precision = torch.float32
        self.random_shift = 0
        self._is_mlp = built_in_encoder(settings) == "mlp"
        self._by_path = {path: _Input(part, images.get(path), settings) for path, part in spaces.inputs.items()}
        self.inputs = nn.ModuleList(self._by_path.values())  # A checkpoint knows them by their numbers.
        shapes: Shapes = {path: each.shape for path, each in self._by_path.items()}
        subtracting = [path for path in shapes if settings.subtract_background and (path in images or not path)]
        self._backgrounds = {
            path: f"background_{index}" if path else "background" for index, path in enumerate(subtracting)
        }
        for path, name in self._backgrounds.items():
            self.register_buffer(name, torch.zeros(shapes[path]))
        if custom := find_encoder(settings.encoder):
            self.body, self.features = _custom_body(custom, shapes, settings)
        else:
            self.body = BODIES[settings.encoder](shapes[""], settings) if "" in shapes else _Branches(shapes, settings)
            self.features = _features(self.body, shapes)

    def forward(self, observations: Observations) -> Tensor:
        inputs = {}
        for path, each in self._by_path.items():
            dtype = self.precision if len(each.shape) > 1 else torch.float32  # A vector may pass through no layer.
            if each.apex_statistics:
                values = each.apex_statistics(self._foreground(path, each(observations), each.exact_dtype)).to(dtype)
            else:
                values = self._foreground(path, each(observations), dtype)
            if self.random_shift and len(each.shape) > 1:
                values = shifted(values, self.random_shift)
            inputs[path] = values if each.scale == 1 else values.mul_(each.scale)
        with torch.autocast(values.device.type, self.precision) if self.precision != torch.float32 else nullcontext():
            features: Tensor = self.body(inputs.get("", inputs))
        return features.float()

    def input_weights(self) -> list[Tensor]:
        """The weights that read the vectors, if a layer of a built-in body does."""
        layers = self.body if self._is_mlp else None
        if isinstance(self.body, _Branches):
            layers = self.body.vectors
        return [next(layers.parameters())] if layers else []

    def calibrate(self, observations: Observations) -> None:
        """Take the backgrounds from the first batch. As buffers they travel with the weights, also into another run."""
        for path, each in self._by_path.items():
            if path in self._backgrounds:
                background = self.get_buffer(self._backgrounds[path])
                if not background.any():
                    background.copy_(each(observations).float().cpu().median(0).values)

    def update_statistics(self, observations: Observations) -> None:
        """Show a batch to the statistics that standardise the inputs."""
        for path, each in self._by_path.items():
            if each.apex_statistics:
                each.apex_statistics.update(self._foreground(path, each(observations), each.exact_dtype))

    def _foreground(self, path: str, values: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy of one input in this dtype, less its background if it has one."""
        values = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return values.sub_(getattr(self, self._backgrounds[path]).to(dtype)) if path in self._backgrounds else values


def shifted(images: Tensor, most: int) -> Tensor:
    """Move each image of [batch, channels, height, width] by up to `most` pixels, as DrQ does (Kostrikov et al., 2021).

    The edge's pixels fill the gap. All channels move together, so a stack of frames shows no false motion.
    """
    for axis, across in ((2, 3), (3, 2)):
        size = images.shape[axis]
        offsets = torch.randint(-most, most + 1, (len(images), 1, 1), device=images.device)
        sources = (torch.arange(size, device=images.device) + offsets).clamp(0, size - 1)
        images = images.gather(axis, sources.unsqueeze(across).expand_as(images))
    return images


class _Input(nn.Module):
    """Picks one part, and arranges it: an image with its channels first, classes one-hot, and anything else flat."""

    elements: Tensor
    values: Tensor

    def __init__(self, part: ArraySpec, image: tuple[int, int, int] | None, settings: NetworkSettings) -> None:
        super().__init__()
        self._keys = part.name.split("/") if part.name else []
        self._moves_channels = image is not None and channels_are_last(part, settings)
        self._elements = len(part.classes)
        self.shape: tuple[int, ...] = image or (sum(count for _, count in part.classes) or math.prod(part.shape),)
        has_units = settings.normalize_observations and not part.classes and part.dtype != "bool"
        self.exact_dtype = torch.float64 if part.dtype == "float64" else torch.float32
        self.apex_statistics = ObservationStatistics(self.shape, self.exact_dtype) if has_units else None
        self.scale = 1 / 255 if part.dtype == "uint8" and len(part.frame_shape) > 1 and not has_units else 1.0
        if part.classes:
            columns = [(at, first + value) for at, (first, count) in enumerate(part.classes) for value in range(count)]
            for name, column in zip(("elements", "values"), zip(*columns, strict=True), strict=True):
                self.register_buffer(name, torch.tensor(column), persistent=False)

    def forward(self, observations: Observations) -> Tensor:
        for key in self._keys:
            observations = observations[key]
        part: Tensor = observations
        if self._elements:
            return part.reshape(-1, self._elements).index_select(1, self.elements) == self.values
        return (part.movedim(-1, -3) if self._moves_channels else part).reshape(-1, *self.shape)


class _Branches(nn.Module):
    """A network for each image, and one for all else together. A layer may then mix their features."""

    def __init__(self, shapes: Shapes, settings: NetworkSettings) -> None:
        super().__init__()
        self._images = [path for path, shape in shapes.items() if len(shape) > 1]
        self._vectors = [path for path in shapes if path not in self._images]
        self.images = nn.ModuleList(BODIES[settings.encoder](shapes[path], settings) for path in self._images)
        width = sum(shapes[path][0] for path in self._vectors)
        self.vectors = BODIES["mlp"]((width,), settings) if width else None
        self.merge: nn.Module = nn.Identity()
        if settings.merge_width and len(self._images) + bool(width) > 1:
            self.merge = dense_layers(_features(self, shapes), settings.merge_width)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        features = [body(inputs[path]) for path, body in zip(self._images, self.images, strict=True)]
        if self.vectors is not None:
            features.append(self.vectors(torch.cat([inputs[path] for path in self._vectors], 1)))
        merged: Tensor = self.merge(torch.cat(features, 1))
        return merged


def _custom_body(make: Callable[..., nn.Module], shapes: Shapes, settings: NetworkSettings) -> tuple[nn.Module, int]:
    """Build an encoder that the user has registered. Returns it with its number of features."""
    try:
        body = make(shapes.get("", shapes), **settings.options)
        return body, _features(body, shapes)
    except Exception as error:
        given = shapes.get("", shapes)
        raise UsageError(f"encoder {settings.encoder!r} fails on {given}: {type(error).__name__}: {error}") from error


def _features(body: nn.Module, shapes: Shapes) -> int:
    """Count a body's features, by trying it on zeros."""
    inputs = {path: torch.zeros(2, *shape) for path, shape in shapes.items()}
    with torch.no_grad():
        features = body.eval()(inputs.get("", inputs))
    body.train()
    if features.ndim != 2 or len(features) != 2:
        raise ValueError(f"for a batch of 2 it returns the shape {tuple(features.shape)}, and not (2, features)")
    return int(features.shape[1])


# The built-in networks, each of which turns one input into features.


def dense_layers(*sizes: int) -> nn.Sequential:
    """Linear layers, each with LayerNorm and ReLU. The first size is that of the input."""
    return nn.Sequential(*(_dense(inputs, outputs) for inputs, outputs in pairwise(sizes)))


def perceptron(*sizes: int, last_scale: float = 1.0) -> nn.Sequential:
    """Dense layers, and a linear one whose first weights are multiplied by `last_scale`."""
    layers = dense_layers(*sizes[:-1]).append(nn.Linear(sizes[-2], sizes[-1]))
    for parameter in layers[-1].parameters():
        parameter.data.mul_(last_scale)
    return layers


def _mlp(shape: tuple[int, ...], settings: NetworkSettings) -> nn.Module:
    return dense_layers(shape[0], *[settings.width] * settings.layers)


def _minatar(shape: tuple[int, ...], settings: NetworkSettings) -> nn.Module:
    """The network of Young and Tian (2019), with LayerNorm."""
    convolutions = _convolutions(shape[0], (16, 3, 1))
    return nn.Sequential(convolutions, _dense(_features(convolutions, {"": shape}), settings.width))


def _small(shape: tuple[int, ...], settings: NetworkSettings) -> nn.Module:
    """The network of Mnih et al. (2013), with LayerNorm: small enough to train on a CPU."""
    convolutions = _convolutions(shape[0], (16, 8, 4), (32, 4, 2))
    return nn.Sequential(convolutions, _dense(_features(convolutions, {"": shape}), settings.width))


def _nature(shape: tuple[int, ...], settings: NetworkSettings) -> nn.Module:
    """The convolutions of Mnih et al. (2015)."""
    return _convolutions(shape[0], (32, 8, 4), (64, 4, 2), (64, 3, 1))


def _impala(shape: tuple[int, ...], settings: NetworkSettings) -> nn.Module:
    """The residual network of Espeholt et al. (2018), normalised and pooled as by Clark et al. (2024)."""
    layers: list[nn.Module] = []
    inputs = shape[0]
    for channels in (16 * settings.impala_scale, 32 * settings.impala_scale, 32 * settings.impala_scale):
        layers += [nn.Conv2d(inputs, channels, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)]
        layers += [_Residual(channels), _Residual(channels)]
        inputs = channels
    return nn.Sequential(*layers, nn.ReLU(), _AdaptiveMaxPool(6), nn.Flatten())


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = spectral_norm(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = spectral_norm(nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, inputs: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(inputs.relu()).relu())
        return inputs + change


class _AdaptiveMaxPool(nn.AdaptiveMaxPool2d):
    """Its gradient goes by way of `gather`, since on CUDA only that can be deterministic."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._size = (size, size)

    def forward(self, images: Tensor) -> Tensor:
        pooled, indices = nn.functional.adaptive_max_pool2d_with_indices(images.detach(), self._size)
        if not images.requires_grad:
            return pooled
        return images.flatten(2).gather(2, indices.flatten(2)).view(pooled.shape)


def _dense(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU(inplace=True))


def _convolutions(inputs: int, *stages: tuple[int, int, int]) -> nn.Module:
    """Convolutions with ReLU, flattened at the end. Each stage is channels, kernel size and stride."""
    layers: list[nn.Module] = []
    for channels, kernel, stride in stages:
        layers += [nn.Conv2d(inputs, channels, kernel, stride), nn.ReLU(inplace=True)]
        inputs = channels
    return nn.Sequential(*layers, nn.Flatten())


BODIES: dict[str, Callable[[tuple[int, ...], NetworkSettings], nn.Module]] = {
    "mlp": _mlp,
    "minatar": _minatar,
    "small": _small,
    "nature": _nature,
    "impala": _impala,
}
