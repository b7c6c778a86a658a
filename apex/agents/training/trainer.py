"""Gradient descent on any agent's loss, with a target network."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from apex.agents.contract import ContractError, Losses, OptimizerSpec, Tree, check_losses, check_names
from apex.agents.networks.encoders import Encoder
from apex.agents.networks.noisy import noisy_layers
from apex.agents.networks.weights import export_weights, load_weights
from apex.agents.settings import AgentSettings, OptimizerSettings
from apex.agents.training.distributed import average, has_ranks
from apex.agents.training.normalizer import Normalizer
from apex.agents.training.optimizer import Gradients, Optimizer
from apex.agents.training.transfer import PendingResult, to_device
from apex.core.arrays import STATISTICS, WEIGHTS_PREFIX, Array, Tensors, with_prefix
from apex.jit import Compiler, TensorFunction, foreach, is_compiled, is_replayed
from apex.replay.blocks import nest
from apex.run.events import metric_name

Due = tuple[str, ...]
"""The names of the optimizers that step at an update."""


class Trainer:
    """`name` is that of `loss`, for errors. Of the `optimizers`, the main one is named "".

    The arrays that it returns are copies, which other threads may read while training goes on.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: Callable[[Any, Any, Tree, Tensor], Losses],
        optimizers: dict[str, OptimizerSpec],
        agent: AgentSettings,
        optimizer: OptimizerSettings,
        *,
        name: str,
        unpublished: tuple[str, ...],
    ) -> None:
        self._device = next(network.parameters()).device
        self.online = network
        self._normalizer = Normalizer(network, agent)
        shared = {id(buffer): buffer for buffer in self._normalizer.buffers}  # A batch has one set of statistics.
        self.target = copy.deepcopy(network, shared).eval().requires_grad_(False)
        self.target.to(self._device)  # This packs an RNN's copied weights into one buffer, as cuDNN wants them.
        self._saved_names = set(network.state_dict())
        self._noisy_layers = noisy_layers(self.online) + noisy_layers(self.target)
        self._loss = loss
        self._name = name
        self._unpublished = unpublished
        self._settings = agent
        self._optimizers = {name: Optimizer(spec, optimizer, self._device) for name, spec in optimizers.items()}
        self._step = torch.zeros((), dtype=torch.int64, device=self._device)  # A tensor, so one graph serves all steps.
        self._compiler: Compiler | None = None
        self._functions: dict[tuple[Due, int], TensorFunction] = {}
        self._metric_names: dict[Due, list[str]] = {}
        self._reached: dict[str, list[int]] = {}

    def compile(self, compiler: Compiler) -> None:
        """Let it replace the update with one graph for each set of optimizers that step together."""
        self._compiler, self._functions = compiler, {}

    @property
    def is_compiled(self) -> bool:
        functions = self._functions.values()
        return bool(functions) and all(map(is_compiled, functions))

    @property
    def is_replayed(self) -> bool:
        """Whether the updates are now replays of CUDA graphs."""
        functions = self._functions.values()
        return bool(functions) and all(map(is_replayed, functions))

    def update(self, data: dict[str, Any], weights: Array, step: int, ids: Array | None = None) -> PendingResult:
        """Learn from flat columns with these importance weights. `step` is the number of updates before this one.

        `ids` are the items' in the replay, by which the statistics know an item that they have seen before.
        """
        columns = [to_device(column, self._device) for column in data.values()]
        if step == 0:
            self._calibrate(nest(dict(zip(data, columns, strict=True))))
        if self._normalizer.is_due(step):
            ids = np.arange(len(weights)) if ids is None else ids
            self._normalizer.update(nest(dict(zip(data, columns, strict=True))), to_device(ids, self._device))
        self._step.fill_(step)
        for optimizer in self._optimizers.values():
            optimizer.schedule(step)
        due = tuple(name for name, optimizer in self._optimizers.items() if step % optimizer.every == 0)
        results, *gradients = self._function(due, list(data))(to_device(weights, self._device), *columns)
        update = PendingResult(results, self._metric_names[due], {"learning_rate": self._optimizers[""].learning_rate})
        if gradients:
            self._descend_together(due, gradients)
        if (step + 1) % self._settings.target_every == 0 and not self._graph_refreshes_target:
            self._refresh_target()
        return update

    def weights(self) -> Tensors:
        return export_weights(self.online, without=self._unpublished)

    def state(self) -> Tensors:
        parts = {WEIGHTS_PREFIX: export_weights(self.online), "target.": export_weights(self.target)}
        parts |= {_prefix(name): optimizer.state() for name, optimizer in self._optimizers.items()}
        return {prefix + name: tensor for prefix, tensors in parts.items() for name, tensor in tensors.items()}

    def restore(self, state: Tensors) -> None:
        load_weights(self.online, with_prefix(state, WEIGHTS_PREFIX))
        load_weights(self.target, with_prefix(state, "target."))
        for name, optimizer in self._optimizers.items():
            optimizer.restore(with_prefix(state, _prefix(name)))

    def start_from(self, weights: Tensors) -> None:
        """Go on from weights alone, without the rest of the state."""
        for network in (self.online, self.target):
            load_weights(network, weights, optional=self._unpublished)

    @property
    def _graph_refreshes_target(self) -> bool:
        """A rarer refresh costs next to nothing outside the graph, and would need a second one."""
        return self._settings.target_every == 1 and not has_ranks()

    def _function(self, due: Due, columns: list[str]) -> TensorFunction:
        if (key := (due, len(columns))) not in self._functions:
            function: TensorFunction = partial(self._learn, due, columns)
            if self._compiler:
                agent = getattr(self._loss, "__self__", None)
                function = self._compiler.jit(function, owners=[agent, self.online, self.target])
            self._functions[key] = function
        return self._functions[key]

    def _learn(self, due: Due, names: list[str], weights: Tensor, *columns: Tensor) -> list[Tensor]:
        """A whole update. With several ranks it ends early, and returns the gradients after the results."""
        losses, results, metric_names = self._forward(nest(dict(zip(names, columns, strict=True))), weights)
        if metric_names != self._metric_names.get(due):
            check_names(self._name, metric_names)
            self._metric_names[due] = metric_names
        gradients = {name: self._differentiate(name, losses) for name in due}
        if has_ranks():
            self._reached |= {name: list(each) for name, each in gradients.items()}
            return [results, *(gradient for each in gradients.values() for gradient in each.values())]
        for name, each in gradients.items():
            self._optimizers[name].descend(each)
        if self._graph_refreshes_target:
            self._refresh_target()
        return [results]

    def _differentiate(self, name: str, losses: dict[str, Tensor]) -> Gradients:
        if name not in losses:
            wanted = f"that loss at every update at which the optimizer {name!r} steps"
            raise ContractError(self._name, f"no others[{name!r}] at step {int(self._step)}", wanted)
        if not (gradients := self._optimizers[name].differentiate(losses[name], is_alone=len(self._optimizers) == 1)):
            what = f"others[{name!r}]" if name else "per_item"
            wanted = "a loss that depends on the online parameters of its optimizer"
            raise ContractError(self._name, f"no {what} with a gradient", wanted)
        return gradients

    def _descend_together(self, due: Due, gradients: Sequence[Tensor]) -> None:
        """Never compiled, so that the ranks' weights stay equal to the bit, whenever each one's graph is ready."""
        average(gradients := [gradient.clone() for gradient in gradients])
        remaining = iter(gradients)
        for name in due:
            self._optimizers[name].descend({number: next(remaining) for number in self._reached[name]})

    def _forward(self, batch: Tree, weights: Tensor) -> tuple[dict[str, Tensor], Tensor, list[str]]:
        """The loss of each optimizer, and what `PendingResult` takes."""
        for layer in self._noisy_layers:
            layer.redraw()
        found = self._loss(self.online, self.target, self._normalizer.normalized(batch), self._step)
        check_losses(self._name, found, len(weights))
        main = (found.per_item * weights).mean()
        reported = {"loss": main} | {f"loss_{name}": loss for name, loss in found.others.items()}
        reported |= {
            metric_name(name): value for name, value in self._normalizer.in_own_units(dict(found.metrics)).items()
        }
        results = torch.cat(
            [found.priorities.detach().abs(), torch.stack([each.detach() for each in reported.values()])]
        )
        own = {name: loss for name, loss in found.others.items() if name in self._optimizers}
        added = [loss for name, loss in found.others.items() if name not in own]
        return own | {"": sum(added, main)}, results.float(), list(reported)

    def _calibrate(self, batch: Tree) -> None:
        for module in self.online.modules():
            if isinstance(module, Encoder):
                module.calibrate(batch["obs"])
        self._copy_buffers()

    @torch.no_grad()
    def _refresh_target(self) -> None:
        ours: list[Tensor] = list(self.target.parameters())
        theirs: list[Tensor] = list(self.online.parameters())
        foreach("lerp_", ours, theirs, self._settings.target_rate)
        self._copy_buffers()

    def _copy_buffers(self) -> None:
        """Buffers that follow the data, such as a background, differ between ranks until they are averaged."""
        buffers = {name: buffer for name, buffer in self.online.named_buffers() if STATISTICS not in name}
        average([each for name, each in buffers.items() if name in self._saved_names and each.is_floating_point()])
        for name, buffer in buffers.items():
            self.target.get_buffer(name).copy_(buffer)


def _prefix(optimizer: str) -> str:
    return f"optimizers.{optimizer}." if optimizer else "optimizer."
