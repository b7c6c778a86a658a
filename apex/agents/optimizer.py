"""A gradient step, with its clipping and its learning-rate schedule."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from apex.agents.network import to_array
from apex.agents.settings import OptimizerSettings
from apex.run.tensors import Tensors


class Optimizer:
    def __init__(self, parameters: Iterable[nn.Parameter], settings: OptimizerSettings) -> None:
        self._parameters = list(parameters)
        self._settings = settings
        common: dict[str, Any] = {"params": self._parameters, "lr": settings.learning_rate, "eps": settings.epsilon}
        self._inner = (
            torch.optim.Adam(**common, fused=True)
            if settings.name == "adam"
            else torch.optim.RMSprop(**common, alpha=settings.rmsprop_decay, centered=True, foreach=True)
        )

    def learning_rate(self, step: int) -> float:
        first, last = self._settings.learning_rate, self._settings.final_learning_rate
        return first if last is None else first + (last - first) * min(1, step / self._settings.decay_updates)

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def descend(self, step: int) -> None:
        if self._settings.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._settings.clip_norm, foreach=True)
        self._inner.param_groups[0]["lr"] = self.learning_rate(step)
        self._inner.step()

    def state(self) -> Tensors:
        moments = self._inner.state_dict()["state"]
        return {f"{index}.{name}": to_array(tensor) for index in moments for name, tensor in moments[index].items()}

    def restore(self, state: Tensors) -> None:
        moments: dict[int, dict[str, Tensor]] = {}
        for path, array in state.items():
            index, name = path.split(".")
            moments.setdefault(int(index), {})[name] = torch.tensor(array)
        self._inner.load_state_dict({**self._inner.state_dict(), "state": moments})
