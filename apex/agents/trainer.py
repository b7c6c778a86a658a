"""Gradient descent on any agent's loss, with a target network. Shapes name K batches of B items."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from apex.agents.contract import ContractError, Losses, OptimizerSpec, Tree, check_losses, check_names
from apex.agents.distributed import average, copy_from_first, has_ranks
from apex.agents.exploration import noisy_layers
from apex.agents.networks.encoders import Encoder
from apex.agents.networks.statistics import RewardStatistics
from apex.agents.networks.weights import export_weights, load_weights
from apex.agents.optimizer import Gradients, Optimizer
from apex.agents.transfers import PendingResult, in_one_upload, to_device
from apex.agents.weight_control import WeightControl
from apex.config.agents import AgentSettings, OptimizerSettings
from apex.core.arrays import AVERAGE_PREFIX, STATISTICS, WEIGHTS_PREFIX, Array, Tensors, with_prefix
from apex.jit import Compiler, TensorFunction, foreach, is_compiled, is_replayed, scan
from apex.replay.blocks import nest
from apex.run.events import metric_name

Due = tuple[str, ...]
"""The names of the optimizers that step at an update."""

_STATISTICS_EVERY = 16
"""Updates between refreshes of the normalising statistics. They move slowly."""


class Trainer:
    """Holds the online network, its target and its optimizers, of which the main one is named "".

    `name` is that of `loss`, for errors. `input_weights` are views of the network's, with a column for each input. The
    arrays that it returns are copies, which other threads may read while training goes on.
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
        input_weights: Sequence[Tensor],
    ) -> None:
        self.device = next(network.parameters()).device
        self.online = network
        self._statistics = [buffer for name, buffer in network.named_buffers() if STATISTICS in name]
        self._rewards = RewardStatistics(network, agent) if agent.normalize_rewards else None
        shared = {id(buffer): buffer for buffer in self._statistics}  # Both networks normalise a batch alike.
        self.target = copy.deepcopy(network, shared).eval().requires_grad_(False)
        self.target.to(self.device)  # This packs an RNN's copied weights into one buffer, as cuDNN wants them.
        self._saved_names = set(network.state_dict())
        self._encoders = [module for module in network.modules() if isinstance(module, Encoder)]
        self._noisy_layers = noisy_layers(self.online) + noisy_layers(self.target)
        self._loss = loss
        self._name = name
        self._unpublished = unpublished
        self._settings = agent
        self._optimizers = {name: Optimizer(spec, optimizer, self.device) for name, spec in optimizers.items()}
        self._control = WeightControl(network, input_weights, optimizer)
        self._compiler: Compiler | None = None
        self._functions: dict[tuple[Due, int], TensorFunction] = {}
        self._compiled_refresh: dict[int, TensorFunction] = {}
        self._metric_names: dict[Due, list[str]] = {}
        self._reached: dict[str, list[int]] = {}

    def update(
        self, data: Mapping[str, Array | Tensor], weights: Array, first_step: int, ids: Array | None = None
    ) -> PendingResult:
        """Take one update on each of K batches, exactly as K calls with one batch would.

        `data` has a column of [K, B, ...] for each field's path, and `weights` the importance weights, [K, B].
        `first_step` is the number of updates before these. By `ids`, [K, B], the statistics know an item again.
        """
        steps = range(first_step, first_step + len(weights))
        rates = np.array([[each.learning_rate(step) for each in self._optimizers.values()] for step in steps])
        paths = list(data)
        columns = in_one_upload([np.array(steps, np.int64), rates.astype(np.float32), weights], self.device)
        columns += [to_device(values, self.device) for values in data.values()]
        result = PendingResult(rates[:, 0].tolist())
        for start, stop, due in self._stretches(steps):
            rows = slice(start - first_step, stop - first_step)
            inputs = columns if stop - start == len(steps) else [column[rows] for column in columns]
            if self._refreshes_statistics(start):
                item_ids = np.arange(weights.shape[1]) if ids is None else ids[rows.start]
                first = [column[:1] for column in inputs[-len(paths) :]]
                self._refresh_statistics(paths, item_ids, first, is_first=start == 0)
            for values, *gradients in scan(self._function(due, paths), inputs):
                result.add(values, self._metric_names[due])
                if gradients:
                    self._step_with_other_ranks(due, gradients, rates=inputs[1])
            if self._refreshes_target(stop):
                self._update_target()
            if self._control.is_due(stop):
                self._control.apply(stop, self._optimizers[""].learning_rate(stop))
        return result

    def _stretches(self, steps: range) -> Iterator[tuple[int, int, Due]]:
        """Split the steps into stretches that are one function, with no work between. Yields each start and stop."""
        start = steps.start
        due = self._due(start)
        for step in range(steps.start + 1, steps.stop + 1):
            next_due = self._due(step)
            has_work = self._refreshes_target(step) or self._refreshes_statistics(step) or self._control.is_due(step)
            if has_work or has_ranks() or next_due != due or step == steps.stop:
                yield start, step, due
                start, due = step, next_due

    def _due(self, step: int) -> Due:
        return tuple(name for name, optimizer in self._optimizers.items() if step % optimizer.every == 0)

    def _refreshes_statistics(self, step: int) -> bool:
        """Whether that happens once `step` updates have been taken."""
        return step == 0 or (step % _STATISTICS_EVERY == 0 and bool(self._statistics))

    def _refreshes_target(self, step: int) -> bool:
        """Whether that happens outside `_learn`, once `step` updates have been taken."""
        return step % self._settings.target_every == 0 and not self._graph_updates_target

    def _learn(
        self, due: Due, paths: list[str], steps: Tensor, rates: Tensor, weights: Tensor, *columns: Tensor
    ) -> list[Tensor]:
        """One update, as a function that can be compiled. Returns the priorities and the metrics in one vector.

        Its tensors are [1, ...], since compiled code drops that axis for free. With several ranks it stops before
        the optimizers' steps, and returns the gradients too.
        """
        batch = _first_batch(paths, columns)
        step = steps[0]
        losses, priorities, metrics = self._forward(batch, weights[0], step)
        values = torch.cat([priorities, torch.stack([metric.detach() for metric in metrics.values()])]).float()
        if list(metrics) != self._metric_names.get(due):
            check_names(self._name, metrics)
            self._metric_names[due] = list(metrics)
        gradients = {name: self._backward(name, losses, step) for name in due}
        if has_ranks():
            self._reached |= {name: list(each) for name, each in gradients.items()}
            return [values, *(gradient for each in gradients.values() for gradient in each.values())]
        self._step(gradients, rates)
        if self._graph_updates_target:
            self._update_target()
        return [values]

    def _forward(
        self, batch: Tree, weights: Tensor, step: Tensor
    ) -> tuple[dict[str, Tensor], Tensor, dict[str, Tensor]]:
        """Call the agent's loss. Returns the loss of each optimizer, the priorities, and the metrics."""
        for layer in self._noisy_layers:
            layer.redraw()
        if self._rewards:
            batch = batch | {"n_step_return": self._rewards.normalize(batch["n_step_return"])}
        found = self._loss(self.online, self.target, batch, step)
        check_losses(self._name, found, len(weights))
        main = (found.per_item * weights).mean()

        metrics = {"loss": main} | {f"loss_{name}": loss for name, loss in found.others.items()}
        metrics |= {metric_name(name): value for name, value in found.metrics.items()}
        if self._rewards and "value" in found.metrics:  # A predicted return, which people compare with real ones.
            metrics["value"] = found.metrics["value"] * self._rewards.unit

        losses = {name: loss for name, loss in found.others.items() if name in self._optimizers}
        auxiliary = [loss for name, loss in found.others.items() if name not in losses]
        losses[""] = sum(auxiliary, main)
        return losses, found.priorities.detach().abs(), metrics

    def _backward(self, name: str, losses: dict[str, Tensor], step: Tensor) -> Gradients:
        if name not in losses:
            wanted = f"that loss at every update at which the optimizer {name!r} steps"
            raise ContractError(self._name, f"no others[{name!r}] at step {int(step)}", wanted)
        gradients = self._optimizers[name].backward(losses[name], is_alone=len(self._optimizers) == 1)
        if not gradients:
            what = f"others[{name!r}]" if name else "per_item"
            wanted = "a loss that depends on the online parameters of its optimizer"
            raise ContractError(self._name, f"no {what} with a gradient", wanted)
        return gradients

    def _step(self, gradients: dict[str, Gradients], rates: Tensor) -> None:
        """Step the optimizers that have gradients. `rates` is [1, optimizers]."""
        for index, (name, optimizer) in enumerate(self._optimizers.items()):
            if name in gradients:
                optimizer.step(gradients[name], rates[0, index])

    def _step_with_other_ranks(self, due: Due, gradients: Sequence[Tensor], rates: Tensor) -> None:
        """Average the gradients, and step. It is never compiled, so the ranks' weights stay equal to the bit."""
        averaged = [gradient.clone() for gradient in gradients]
        average(averaged)
        remaining = iter(averaged)
        self._step({name: {index: next(remaining) for index in self._reached[name]} for name in due}, rates)

    @property
    def _graph_updates_target(self) -> bool:
        """Whether `_learn` does that. A rarer update costs little outside the graph, and would need a second one."""
        return self._settings.target_every == 1 and not has_ranks()

    @torch.no_grad()
    def _update_target(self) -> None:
        tau = self._settings.target_rate
        foreach("lerp_", list(self.target.parameters()), list(self.online.parameters()), tau)
        self._copy_buffers()

    def _copy_buffers(self) -> None:
        """Copy the online network's buffers to the target, after averaging them over the ranks."""
        buffers = {name: buffer for name, buffer in self.online.named_buffers() if STATISTICS not in name}
        average([each for name, each in buffers.items() if name in self._saved_names and each.is_floating_point()])
        for name, buffer in buffers.items():
            self.target.get_buffer(name).copy_(buffer)

    def _refresh_statistics(self, paths: list[str], ids: Array, columns: list[Tensor], *, is_first: bool) -> None:
        """Show a batch of [1, B, ...] to the statistics, if there are any. All ranks take those of rank 0."""
        if is_first:
            for encoder in self._encoders:
                encoder.calibrate(_first_batch(paths, columns)["obs"])
            self._copy_buffers()
        refresh: TensorFunction = partial(self._update_statistics, paths)
        if self._compiler and (self.is_compiled or self.is_replayed):  # The update gains more, and so goes first.
            if len(paths) not in self._compiled_refresh:
                jitted = self._compiler.jit(refresh, owners=[self.online], follow_up="the refresh of the statistics")
                self._compiled_refresh[len(paths)] = jitted
            refresh = self._compiled_refresh[len(paths)]
        refresh(to_device(ids, self.device), *columns)
        copy_from_first(self._statistics)

    def _update_statistics(self, paths: list[str], ids: Tensor, *columns: Tensor) -> list[Tensor]:
        """Update those of observations and of rewards, as a function that can be compiled."""
        batch = _first_batch(paths, columns)
        for encoder in self._encoders:
            encoder.update_statistics(batch["obs"])
        if self._rewards:
            returns = batch["n_step_return"].reshape(len(ids), -1)
            discounts = batch["discount"].reshape(len(ids), -1)
            self._rewards.update(returns, discounts, ids, batch.get("mask", torch.ones_like(returns)))
        return []

    def compile(self, compiler: Compiler) -> None:
        """Let it replace the update with one graph for each set of optimizers that step together."""
        self._compiler = compiler
        self._functions = {}
        self._compiled_refresh = {}

    @property
    def is_compiled(self) -> bool:
        return bool(self._functions) and all(map(is_compiled, self._functions.values()))

    @property
    def is_replayed(self) -> bool:
        """Whether the updates are now replays of CUDA graphs."""
        return bool(self._functions) and all(map(is_replayed, self._functions.values()))

    def _function(self, due: Due, paths: list[str]) -> TensorFunction:
        key = due, len(paths)
        if key not in self._functions:
            function: TensorFunction = partial(self._learn, due, paths)
            if self._compiler:
                agent = getattr(self._loss, "__self__", None)
                function = self._compiler.jit(function, owners=[agent, self.online, self.target])
            self._functions[key] = function
        return self._functions[key]

    def weights(self) -> Tensors:
        """The weights that actors get."""
        return export_weights(self.online, without=self._unpublished)

    @property
    def unpublished_names(self) -> set[str]:
        """The names of the weights that actors do not get, such as a critic's."""
        return {name for name in self._saved_names if name.startswith(self._unpublished)}

    def state(self) -> Tensors:
        """All that a checkpoint holds: both networks, the weights' average, and the optimizers."""
        parts = {WEIGHTS_PREFIX: export_weights(self.online), "target.": export_weights(self.target)}
        parts[AVERAGE_PREFIX] = self._control.average()
        parts |= {_prefix(name): optimizer.state() for name, optimizer in self._optimizers.items()}
        return {prefix + name: tensor for prefix, tensors in parts.items() for name, tensor in tensors.items()}

    def restore(self, state: Tensors) -> None:
        load_weights(self.online, with_prefix(state, WEIGHTS_PREFIX))
        load_weights(self.target, with_prefix(state, "target."))
        self._control.restore(with_prefix(state, AVERAGE_PREFIX))
        for name, optimizer in self._optimizers.items():
            optimizer.restore(with_prefix(state, _prefix(name)))

    def start_from(self, weights: Tensors) -> None:
        """Go on from weights alone, without the rest of the state."""
        for network in (self.online, self.target):
            load_weights(network, weights, optional=self._unpublished)


def _first_batch(paths: list[str], columns: Sequence[Tensor]) -> Tree:
    return nest({path: column[0] for path, column in zip(paths, columns, strict=True)})


def _prefix(optimizer: str) -> str:
    return f"optimizers.{optimizer}." if optimizer else "optimizer."
