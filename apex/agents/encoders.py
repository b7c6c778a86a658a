"""From a batch of observations, as the environment gives them, to a batch of feature vectors."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from apex.agents.images import channels_are_last, image_shape
from apex.agents.settings import NetworkSettings
from apex.experience.steps import Spaces


class Encoder(nn.Module):
    """With a `precision` below float32, it computes in that. Its parameters and its features stay float32."""

    background: Tensor

    def __init__(self, spaces: Spaces, settings: NetworkSettings) -> None:
        super().__init__()
        image = None if settings.encoder == "mlp" else image_shape(spaces.shape, settings)
        self._shape = image or (math.prod(spaces.shape),)
        self._move_channels = image is not None and channels_are_last(spaces.shape, settings)
        self._scale = 1 / 255 if spaces.dtype == "uint8" and len(spaces.shape) > 1 else 1.0
        self.precision = torch.float32
        self._subtracts = settings.subtract_background
        if self._subtracts:
            self.register_buffer("background", torch.zeros(self._shape))
        self.body = _BODIES[settings.encoder](self._shape, settings)
        self.features = _output_size(self.body, self._shape)

    def forward(self, observations: Tensor) -> Tensor:
        inputs = self._arrange(observations).to(self.precision, copy=True, memory_format=torch.contiguous_format)
        if self._subtracts:
            inputs.sub_(self.background.to(self.precision))
        if self._scale != 1:
            inputs.mul_(self._scale)
        reduced = self.precision != torch.float32
        with torch.autocast(inputs.device.type, self.precision) if reduced else nullcontext():
            features: Tensor = self.body(inputs)
        return features.float()

    def calibrate(self, observations: Tensor) -> None:
        """Take the background from the first batch. As a buffer, it then travels with the weights."""
        if self._subtracts:
            self.background.copy_(self._arrange(observations).float().cpu().median(0).values)

    def _arrange(self, observations: Tensor) -> Tensor:
        """Flat, or with the channels first."""
        return observations.movedim(-1, 1) if self._move_channels else observations.reshape(-1, *self._shape)


def _mlp(shape: tuple[int, ...], settings: NetworkSettings) -> nn.Module:
    sizes = [shape[0]] + [settings.width] * (settings.layers - 1)
    return nn.Sequential(*(_dense(inputs, settings.width) for inputs in sizes))


def _minatar(shape: tuple[int, ...], settings: NetworkSettings) -> nn.Module:
    """The network of Young and Tian (2019), with LayerNorm."""
    convolutions = _convolutions(shape[0], (16, 3, 1))
    return nn.Sequential(convolutions, _dense(_output_size(convolutions, shape), settings.width))


def _small(shape: tuple[int, ...], settings: NetworkSettings) -> nn.Module:
    """The network of Mnih et al. (2013), with LayerNorm: small enough to train on a CPU."""
    convolutions = _convolutions(shape[0], (16, 8, 4), (32, 4, 2))
    return nn.Sequential(convolutions, _dense(_output_size(convolutions, shape), settings.width))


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
    return nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveMaxPool2d(6), nn.Flatten())


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = spectral_norm(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = spectral_norm(nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, inputs: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(inputs.relu()).relu())
        return inputs + change


def _dense(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU(inplace=True))


def _convolutions(inputs: int, *stages: tuple[int, int, int]) -> nn.Module:
    """Each stage is channels, kernel size and stride."""
    layers: list[nn.Module] = []
    for channels, kernel, stride in stages:
        layers += [nn.Conv2d(inputs, channels, kernel, stride), nn.ReLU(inplace=True)]
        inputs = channels
    return nn.Sequential(*layers, nn.Flatten())


def _output_size(module: nn.Module, shape: tuple[int, ...]) -> int:
    with torch.no_grad():
        return int(module(torch.zeros(1, *shape)).shape[1])


_BODIES: dict[str, Callable[[tuple[int, ...], NetworkSettings], nn.Module]] = {
    "mlp": _mlp,
    "minatar": _minatar,
    "small": _small,
    "nature": _nature,
    "impala": _impala,
}
