"""A policy's work on tensors, as a function of arrays that can be compiled."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from apex.agents.networks.weights import to_tensors
from apex.core.arrays import Array
from apex.jit import Compiler, TensorFunction
from apex.replay.blocks import nest


class Inference:
    """`function` takes observations and further tensors. `owners` are as for `Compiler.jit`."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], device: torch.device, *owners: object) -> None:
        self._function = function
        self._device = device
        self._owners = owners
        self._parts: tuple[str, ...] = ()
        self._run: TensorFunction = self._on_flat_tensors

    def compile(self, compiler: Compiler) -> None:
        self._run = compiler.jit(self._on_flat_tensors, self._owners)

    def __call__(self, observations: Array, *others: Array) -> Sequence[Tensor]:
        self._parts = observations.dtype.names or ()
        parts = [observations[name].copy() for name in self._parts] or [observations]
        return self._run(*(to_tensors(array, self._device) for array in (*parts, *others)))

    def _on_flat_tensors(self, *tensors: Tensor) -> Sequence[Tensor]:
        if not self._parts:
            return self._function(*tensors)
        return self._function(nest(dict(zip(self._parts, tensors, strict=False))), *tensors[len(self._parts) :])
