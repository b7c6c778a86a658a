"""A gradient step, with its clipping and its learning-rate schedule."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim.adam import adam

from apex.agents.contract import OptimizerSpec
from apex.agents.networks.weights import to_array
from apex.config.agents import OptimizerSettings
from apex.core.arrays import Tensors
from apex.jit import foreach

Gradients = dict[int, Tensor]
"""By the index of the parameter, for those that the loss reaches."""

_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "rmsprop": ("square_avg", "grad_avg")}
_adam = partial(adam, fused=True, beta1=0.9, beta2=0.999, weight_decay=0.0, amsgrad=False, maximize=False)


class Optimizer:
    """Adam or RMSprop. All that changes between steps is in tensors, so that one compiled graph serves every step.

    torch's optimizer classes cannot be traced, and would import its compiler, which takes seconds.
    """

    def __init__(self, spec: OptimizerSpec, settings: OptimizerSettings, device: torch.device) -> None:
        if spec.learning_rate is not None:
            settings = replace(settings, learning_rate=spec.learning_rate, final_learning_rate=None)
        self.every = spec.every
        self._parameters: list[Tensor] = list(spec.parameters)
        self._settings = settings
        self._states = [
            {name: torch.zeros_like(parameter) for name in _MOMENTS[settings.name]}
            | {"step": torch.zeros((), device=device)}
            for parameter in self._parameters
        ]

    def learning_rate(self, step: int) -> float:
        """The rate of the update that follows `step` others."""
        first, last = self._settings.learning_rate, self._settings.final_learning_rate
        return first if last is None else first + (last - first) * min(1, step / self._settings.decay_updates)

    def backward(self, loss: Tensor, *, is_alone: bool) -> Gradients:
        """Return the gradients of this optimizer's parameters. Unless it `is_alone`, the graph is kept for others."""
        self._zero_grad()
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        if trained and loss.requires_grad:
            torch.autograd.backward(loss, retain_graph=not is_alone, inputs=None if is_alone else trained)
        gradients = {index: each.grad for index, each in enumerate(self._parameters) if each.grad is not None}
        self._zero_grad()
        return gradients

    @torch.no_grad()
    def step(self, by_index: Gradients, rate: Tensor) -> None:
        """Clip the gradients in place, and update the parameters that they are of."""
        gradients = list(by_index.values())
        parameters = [self._parameters[index] for index in by_index]
        if self._settings.clip_norm:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            clip_grad_norm_(parameters, self._settings.clip_norm)
            self._zero_grad()
        names = (*_MOMENTS[self._settings.name], "step")
        first, second, steps = ([self._states[index][name] for index in by_index] for name in names)
        if self._settings.name == "adam":
            _adam(parameters, gradients, first, second, [], steps, lr=rate, eps=self._settings.epsilon)
        else:
            foreach("add_", steps, 1)
            self._rmsprop(parameters, gradients, first, second, rate)

    def state(self) -> Tensors:
        return {
            f"{index}.{name}": to_array(tensor)
            for index, state in enumerate(self._states)
            for name, tensor in state.items()
        }

    def restore(self, state: Tensors) -> None:
        for path, array in state.items():
            index, name = path.split(".")
            tensor = self._states[int(index)][name]
            tensor.copy_(torch.tensor(array).reshape_as(tensor))

    def _zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _rmsprop(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        squares: list[Tensor],
        means: list[Tensor],
        rate: Tensor,
    ) -> None:
        """Centered RMSprop. torch's function reads the learning rate's value, so it cannot be traced."""
        share = 1 - self._settings.rmsprop_decay
        foreach("lerp_", squares, foreach("mul", gradients, gradients), share)
        foreach("lerp_", means, gradients, share)
        deviations = foreach("sqrt", foreach("addcmul", squares, means, means, value=-1))
        foreach("add_", deviations, self._settings.epsilon)
        foreach("addcdiv_", parameters, foreach("mul", gradients, rate), deviations, value=-1)
