"""A gradient step, with its clipping and its learning-rate schedule."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from apex.agents.contract import OptimizerSpec
from apex.agents.networks.weights import to_array
from apex.agents.settings import OptimizerSettings
from apex.core.arrays import Tensors
from apex.jit import foreach

Gradients = dict[int, Tensor]
"""By the number of the parameter, for those that the loss reaches."""

_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "rmsprop": ("square_avg", "grad_avg")}
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "amsgrad": False, "maximize": False}


class Optimizer:
    """All that changes between steps is in tensors, so that one graph serves them all.

    torch's optimizer classes would import its compiler, which takes seconds.
    """

    def __init__(self, spec: OptimizerSpec, settings: OptimizerSettings, device: torch.device) -> None:
        if spec.learning_rate is not None:
            settings = replace(settings, learning_rate=spec.learning_rate, final_learning_rate=None)
        self.every = spec.every
        self.learning_rate = settings.learning_rate
        self._rate = torch.tensor(self.learning_rate, dtype=torch.float32, device=device)
        self._parameters: list[Tensor] = list(spec.parameters)
        self._settings = settings
        self._states = [
            {name: torch.zeros_like(parameter) for name in _MOMENTS[settings.name]}
            | {"step": torch.zeros((), device=device)}
            for parameter in self._parameters
        ]

    def schedule(self, step: int) -> None:
        """Take the learning rate of this update."""
        first, last = self._settings.learning_rate, self._settings.final_learning_rate
        if last is not None:
            self.learning_rate = first + (last - first) * min(1, step / self._settings.decay_updates)
            self._rate.fill_(self.learning_rate)

    def differentiate(self, loss: Tensor, *, is_alone: bool) -> Gradients:
        """It leaves the parameters of other optimizers alone."""
        self._forget_gradients()
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        if trained and loss.requires_grad:
            torch.autograd.backward(loss, retain_graph=not is_alone, inputs=None if is_alone else trained)
        gradients = {index: each.grad for index, each in enumerate(self._parameters) if each.grad is not None}
        self._forget_gradients()
        return gradients

    @torch.no_grad()
    def descend(self, by_number: Gradients) -> None:
        settings, gradients = self._settings, list(by_number.values())
        parameters, states = [self._parameters[i] for i in by_number], [self._states[i] for i in by_number]
        first, second, steps = ([state[name] for state in states] for name in (*_MOMENTS[settings.name], "step"))
        if settings.clip_norm:
            norm = torch.nn.utils.get_total_norm(gradients, foreach=not parameters[0].is_mps)
            foreach("mul_", gradients, (settings.clip_norm / (norm + 1e-6)).clamp(max=1))
        if settings.name == "adam":
            adam(
                parameters,
                gradients,
                first,
                second,
                [],
                steps,
                fused=True,
                lr=self._rate,
                eps=settings.epsilon,
                **_ADAM,
            )
        else:
            foreach("add_", steps, 1)
            self._rmsprop(parameters, gradients, first, second)

    def _forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _rmsprop(
        self, parameters: list[Tensor], gradients: list[Tensor], squares: list[Tensor], means: list[Tensor]
    ) -> None:
        """Centered, as in torch, whose own would read the rate's value."""
        share = 1 - self._settings.rmsprop_decay
        foreach("lerp_", squares, foreach("mul", gradients, gradients), share)
        foreach("lerp_", means, gradients, share)
        deviations = foreach("sqrt", foreach("addcmul", squares, means, means, value=-1))
        foreach("add_", deviations, self._settings.epsilon)
        foreach("addcdiv_", parameters, foreach("mul", gradients, self._rate), deviations, value=-1)

    def state(self) -> Tensors:
        return {
            f"{index}.{name}": to_array(tensor)
            for index, state in enumerate(self._states)
            for name, tensor in state.items()
        }

    def restore(self, state: Tensors) -> None:
        for path, array in state.items():
            index, name = path.split(".")
            self._states[int(index)][name].copy_(torch.tensor(array).reshape_as(self._states[int(index)][name]))
