"""A trained network as a plain function from arrays to an action, which ONNX can hold."""

import math

import torch
from torch import Tensor, nn

from apex.agents.heads import Head
from apex.agents.q_network import QNetwork
from apex.experience.spaces import Spaces
from apex.replay.fields import nest


class Greedy(nn.Module):
    """Takes a batch of each part of the observation. Returns the environment's own actions, and all actions' values."""

    def __init__(self, network: QNetwork, head: Head, spaces: Spaces, *, samples: int) -> None:
        super().__init__()
        network.draws_quantiles = False
        for module in list(network.modules()):
            for name, child in module.named_children():
                if isinstance(child, nn.AdaptiveMaxPool2d) and isinstance(child.output_size, int):
                    setattr(module, name, _PoolBySlices(child.output_size))
        self.network = network.requires_grad_(False)
        self._head = head
        self._samples = samples
        self._names = [part.name for part in spaces.leaves]
        self._first_action = spaces.first_action
        self.eval()

    def forward(self, *parts: Tensor) -> tuple[Tensor, Tensor]:
        observations = nest(dict(zip(self._names, parts, strict=True))) if self._names[0] else parts[0]
        values = self._head.values(self.network(observations, self._samples).outputs)
        return self.network.legal(values, observations).argmax(1) + self._first_action, values


class _PoolBySlices(nn.Module):
    """Adaptive max-pooling, which ONNX lacks."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def forward(self, images: Tensor) -> Tensor:
        for axis in (2, 3):
            share = images.shape[axis] / self._size
            edges = [(math.floor(i * share + 1e-9), math.ceil((i + 1) * share - 1e-9)) for i in range(self._size)]
            images = torch.stack([images.narrow(axis, start, stop - start).amax(axis) for start, stop in edges], axis)
        return images
