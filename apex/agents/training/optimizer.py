"""A gradient step, with its clipping and its learning-rate schedule."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop

from apex.agents.contract import OptimizerSpec
from apex.agents.networks.weights import to_array
from apex.agents.settings import OptimizerSettings
from apex.agents.training.distributed import average
from apex.run.tensors import Tensors

_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "rmsprop": ("square_avg", "grad_avg")}
_ADAM: dict[str, Any] = {"fused": True, "amsgrad": False, "beta1": 0.9, "beta2": 0.999}
_RMSPROP: dict[str, Any] = {"foreach": True, "centered": True, "momentum": 0}


class Optimizer:
    """Calls torch's optimizers as functions. Their classes would import its compiler, which takes seconds."""

    def __init__(self, spec: OptimizerSpec, settings: OptimizerSettings) -> None:
        if spec.learning_rate is not None:
            settings = replace(settings, learning_rate=spec.learning_rate, final_learning_rate=None)
        self.every = spec.every
        self._parameters: list[Tensor] = list(spec.parameters)
        self._settings = settings
        self._states = [
            {name: torch.zeros_like(parameter) for name in _MOMENTS[settings.name]}
            | {"step": torch.zeros((), device=parameter.device if settings.name == "adam" else "cpu")}
            for parameter in self._parameters
        ]

    def learning_rate(self, step: int) -> float:
        first, last = self._settings.learning_rate, self._settings.final_learning_rate
        return first if last is None else first + (last - first) * min(1, step / self._settings.decay_updates)

    def differentiate(self, loss: Tensor, *, is_alone: bool) -> bool:
        """Returns whether the loss reaches any of its parameters. It leaves those of other optimizers alone."""
        for parameter in self._parameters:
            parameter.grad = None
        trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        if trained and loss.requires_grad:
            torch.autograd.backward(loss, retain_graph=not is_alone, inputs=None if is_alone else trained)
        return any(parameter.grad is not None for parameter in trained)

    @torch.no_grad()
    def descend(self, step: int) -> None:
        settings, rate = self._settings, self.learning_rate(step)
        used = [
            (p, p.grad, state) for p, state in zip(self._parameters, self._states, strict=True) if p.grad is not None
        ]
        parameters, gradients, states = map(list, zip(*used, strict=True))
        first, second, steps = ([state[name] for state in states] for name in (*_MOMENTS[settings.name], "step"))
        average(gradients)
        if settings.clip_norm:
            nn.utils.clip_grad_norm_(parameters, settings.clip_norm, foreach=not parameters[0].is_mps)
        shared: dict[str, Any] = {"lr": rate, "eps": settings.epsilon, "weight_decay": 0, "maximize": False}
        if settings.name == "adam":
            adam(parameters, gradients, first, second, [], steps, **shared | _ADAM)
        else:
            rmsprop(parameters, gradients, first, second, [], steps, alpha=settings.rmsprop_decay, **shared | _RMSPROP)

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
