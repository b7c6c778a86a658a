"""Gradient descent on any agent's loss, with a target network."""

import copy
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from apex.agents.contract import ContractError, Losses, OptimizerSpec, Tree, check_losses, check_names
from apex.agents.networks.encoders import Encoder
from apex.agents.networks.noisy import noisy_layers
from apex.agents.networks.weights import export_weights, load_weights
from apex.agents.settings import AgentSettings, OptimizerSettings
from apex.agents.training.distributed import average
from apex.agents.training.optimizer import Optimizer
from apex.agents.training.transfer import LateUpdate, to_device
from apex.replay.fields import Array, nest
from apex.run.events import metric_name
from apex.run.tensors import WEIGHTS_PREFIX, Tensors, with_prefix

log = logging.getLogger(__name__)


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
        self.target = copy.deepcopy(network).eval().requires_grad_(False)
        self.target.to(self._device)  # This packs an RNN's copied weights into one buffer, as cuDNN wants them.
        self._saved_names = set(network.state_dict())
        self._noisy_layers = noisy_layers(self.online) + noisy_layers(self.target)
        self._loss = loss
        self._name = name
        self._unpublished = unpublished
        self._settings = agent
        self._optimizers = {name: Optimizer(spec, optimizer) for name, spec in optimizers.items()}
        self._step = torch.zeros((), dtype=torch.int64, device=self._device)  # A tensor, so one graph serves all steps.
        self._compiled: Callable[[Tree, Tensor], tuple[dict[str, Tensor], Tensor, list[str]]] | None = None
        self._checked_names: list[str] = []

    def compile(self, backend: str | Callable[..., Any] = "inductor") -> None:
        """Run the loss and its gradient as one graph each from now on, and on CUDA, replay them as CUDA graphs."""
        log.info("compiling the update at its first call, which can take minutes (learner.compile = false skips it)")
        mode = "reduce-overhead" if self._device.type == "cuda" and backend == "inductor" else None
        self._compiled = torch.compile(self._forward, backend=backend, mode=mode, fullgraph=True, dynamic=False)

    def update(self, data: dict[str, Any], weights: Array, step: int) -> LateUpdate:
        """Learn from flat columns with these importance weights. `step` is the number of updates before this one."""
        batch = nest({name: to_device(column, self._device) for name, column in data.items()})
        if step == 0:
            self._calibrate(batch)
        self._step.fill_(step)
        due = {name: optimizer for name, optimizer in self._optimizers.items() if step % optimizer.every == 0}
        results, names = self._differentiate(batch, to_device(weights, self._device), due)
        update = LateUpdate(results, names, {"learning_rate": self._optimizers[""].learning_rate(step)})
        for optimizer in due.values():
            optimizer.descend(step)
        if (step + 1) % self._settings.target_every == 0:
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

    def _differentiate(self, batch: Tree, weights: Tensor, due: dict[str, Optimizer]) -> tuple[Tensor, list[str]]:
        try:
            if self._compiled and self._device.type == "cuda":
                torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
            losses, results, names = (self._compiled or self._forward)(batch, weights)
            for name, optimizer in due.items():
                if not (name in losses and optimizer.differentiate(losses[name], is_alone=len(self._optimizers) == 1)):
                    what = f"others[{name!r}]" if name else "per_item"
                    wanted = "a loss that depends on the online parameters of its optimizer"
                    raise ContractError(self._name, f"no {what} with a gradient", wanted)
        except Exception as error:
            if not self._compiled:
                raise
            cause = str(error).strip().partition("\n")[0]
            log.warning("the update could not be compiled, so it runs eagerly (%s: %s)", type(error).__name__, cause)
            self._compiled = None
            return self._differentiate(batch, weights, due)
        if names != self._checked_names:
            check_names(self._name, names)
            self._checked_names = names
        return results, names

    def _forward(self, batch: Tree, weights: Tensor) -> tuple[dict[str, Tensor], Tensor, list[str]]:
        """The loss of each optimizer, and what `LateUpdate` takes."""
        for layer in self._noisy_layers:
            layer.redraw()
        check_losses(self._name, found := self._loss(self.online, self.target, batch, self._step), len(weights))
        main = (found.per_item * weights).mean()
        reported = {"loss": main} | {f"loss_{name}": loss for name, loss in found.others.items()}
        reported |= {metric_name(name): value for name, value in found.metrics.items()}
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
        torch._foreach_lerp_(ours, theirs, self._settings.target_rate)
        self._copy_buffers()

    def _copy_buffers(self) -> None:
        """Buffers that follow the data, such as a background, differ between ranks until they are averaged."""
        buffers = self.online.named_buffers()
        average([buffer for name, buffer in buffers if name in self._saved_names and buffer.is_floating_point()])
        for ours, theirs in zip(self.target.buffers(), self.online.buffers(), strict=True):
            ours.copy_(theirs)


def _prefix(optimizer: str) -> str:
    return f"optimizers.{optimizer}." if optimizer else "optimizer."
