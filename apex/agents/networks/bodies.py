"""The built-in networks that turn one input into features."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from apex.agents.settings import NetworkSettings


def dense_layers(*sizes: int) -> nn.Sequential:
    """The first size is that of the input."""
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
    return nn.Sequential(*layers, nn.ReLU(), _AdaptiveMaxPool(6), nn.Flatten())


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = spectral_norm(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = spectral_norm(nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, inputs: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(inputs.relu()).relu())
        return inputs + change


class _AdaptiveMaxPool(nn.Module):
    """`nn.AdaptiveMaxPool2d`, with its gradient by way of `gather`, since on CUDA only that can be deterministic."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = (size, size)

    def forward(self, images: Tensor) -> Tensor:
        pooled, places = nn.functional.adaptive_max_pool2d_with_indices(images.detach(), self._size)
        if not images.requires_grad:
            return pooled
        return images.flatten(2).gather(2, places.flatten(2)).view(pooled.shape)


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


BODIES: dict[str, Callable[[tuple[int, ...], NetworkSettings], nn.Module]] = {
    "mlp": _mlp,
    "minatar": _minatar,
    "small": _small,
    "nature": _nature,
    "impala": _impala,
}
