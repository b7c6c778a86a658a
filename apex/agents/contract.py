"""What an agent's methods return, and the checks that say how one has failed to."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apex.agents.networks.weights import to_array, to_tensors
from apex.core.arrays import Array
from apex.core.spaces import MASK, EnvironmentSpec
from apex.errors import UsageError

Tree = dict[str, Any]
"""Tensors, nested as the fields of an item are."""


class Choice(NamedTuple):
    """What `Agent.act` returns, with a row per observation."""

    actions: Tensor
    """Integers from 0 for Discrete and MultiDiscrete, and floats in the space's own shape and units for a Box."""
    values: Tensor | None = None
    """The return expected from each observation. Initial priorities come from these, or else are the highest seen."""


class Losses(NamedTuple):
    """What `Agent.loss` returns."""

    per_item: Tensor
    """[batch]. apex applies the importance weights, takes the mean, and reports that as `loss`."""
    priorities: Tensor
    """[batch]. Their absolute values are stored."""
    metrics: Mapping[str, Tensor] = {}
    """Scalars for metrics.csv."""
    others: Mapping[str, Tensor] = {}
    """Scalars, reported as `loss_NAME`. Each goes to the optimizer of its name, or else is added to the main loss."""


class OptimizerSpec(NamedTuple):
    """Parameters that only the loss of the same name trains."""

    parameters: Iterable[nn.Parameter]
    learning_rate: float | None = None
    """Unset, that of the `optimizer` settings, with their schedule."""
    every: int = 1
    """It steps at each update whose number is a multiple of this."""


class ContractError(UsageError):
    """One of an agent's methods has returned something else than it must."""

    def __init__(self, method: str, found: str, wanted: str) -> None:
        super().__init__(f"{method} returned {found}, but must return {wanted}")


def check_network(method: str, network: Any) -> None:
    if not isinstance(network, nn.Module):
        raise ContractError(method, _described(network), "a torch.nn.Module")
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise ContractError(method, f"a {type(network).__name__} with nothing to train", "a module with parameters")


def check_unpublished(name: str, beginnings: Any, network: nn.Module) -> None:
    if not (isinstance(beginnings, tuple) and all(isinstance(each, str) for each in beginnings)):
        raise UsageError(f'{name} must be a tuple of strings, as in ("critic.",), not {beginnings!r}')
    names = list(network.state_dict())
    for beginning in beginnings:
        if not any(each.startswith(beginning) for each in names):
            parts = ", ".join(dict.fromkeys(each.partition(".")[0] for each in names))
            raise UsageError(f"{name} has {beginning!r}, but no name in the network begins so: its parts are {parts}")


def check_losses(method: str, losses: Any, batch_size: int) -> None:
    if not isinstance(losses, Losses):
        raise ContractError(method, _described(losses), "apex.agents.Losses(per_item, priorities)")
    _check_shape(method, "per_item", losses.per_item, (batch_size,))
    _check_shape(method, "priorities", losses.priorities, (batch_size,))
    for field, scalars in (("metrics", losses.metrics), ("others", losses.others)):
        if not isinstance(scalars, Mapping):
            raise ContractError(method, f"{_described(scalars)} as {field}", "a dict of scalar tensors")
        for name, scalar in scalars.items():
            _check_shape(method, f"{field}[{name!r}]", scalar, ())


def check_names(method: str, names: Iterable[object]) -> None:
    """Check the names of metrics, losses or optimizers. They become columns of a CSV file, and keys of a checkpoint."""
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w/-]*", name)):
            raise ContractError(method, f"the name {name!r}", "names of letters, digits, _, - and /")


def checked_optimizers(method: str, specs: Any, network: nn.Module) -> dict[str, OptimizerSpec]:
    """Check what `Agent.optimizers` returned, and add the main optimizer, named "", with all other parameters."""
    if not isinstance(specs, Mapping):
        raise ContractError(method, _described(specs), "a dict of apex.agents.OptimizerSpec")
    check_names(method, specs)
    free = {id(parameter): parameter for parameter in network.parameters()}
    checked = {}
    for name, spec in specs.items():
        if not isinstance(spec, OptimizerSpec):
            raise ContractError(method, f"{_described(spec)} for {name!r}", "apex.agents.OptimizerSpec(parameters)")
        given: list[Any] = [spec.parameters] if isinstance(spec.parameters, Tensor) else list(spec.parameters)
        if not given or any(free.pop(id(parameter), None) is None for parameter in given):
            raise ContractError(method, f"no, foreign or shared parameters for {name!r}", "the network's, each once")
        if not (isinstance(spec.every, int) and spec.every >= 1 and (spec.learning_rate or 0) >= 0):
            found = f"every={spec.every!r} and learning_rate={spec.learning_rate!r} for {name!r}"
            raise ContractError(method, found, "a whole number from 1, and a rate from 0")
        checked[name] = spec._replace(parameters=given)
    if not any(parameter.requires_grad for parameter in free.values()):
        raise ContractError(method, "every parameter", "all but those that per_item trains, which have the main one")
    return {"": OptimizerSpec(list(free.values())), **checked}


@dataclass(frozen=True)
class CheckedAct:
    """An agent's `act`, with checks of all that it returns. `method` is its name in errors."""

    method: str
    act: Callable[[Any, Any, Tensor | None], Any]
    spaces: EnvironmentSpec

    def __call__(self, network: nn.Module, observations: Any, exploration: Tensor | None) -> Choice:
        """Call `act`, and check types and shapes. It reads no tensor's values, so it can be compiled."""
        first_part = observations
        while isinstance(first_part, dict):
            first_part = next(iter(first_part.values()))
        count = first_part.shape[0]

        choice = self.act(network, observations, exploration)
        if not isinstance(choice, Choice):
            raise ContractError(self.method, _described(choice), "apex.agents.Choice(actions)")
        actions, values = choice
        _check_shape(self.method, "actions", actions, (count, *self.spaces.action_shape))
        if self.spaces.bounds:
            actions = actions.detach().float()
        elif actions.is_floating_point():
            raise ContractError(self.method, f"actions of {actions.dtype}", "integers for a Discrete space")
        if values is not None:
            _check_shape(self.method, "values", values, (count,))
            values = values.detach().float()
        return Choice(actions, values)

    def check_numbers(self, actions: Array, values: Array | None, observations: Array) -> Array:
        """Check that values are finite and actions legal. Returns the actions, clipped to the bounds of a Box."""
        spaces = self.spaces
        if values is not None:
            self._check_finite("values", values)
        if spaces.bounds:
            self._check_finite("actions", actions)
            clipped: Array = actions.clip(*spaces.bounds.stored_limits)
            return clipped

        actions = actions.astype(np.int64)
        choices = actions.reshape(len(actions), -1)
        last = np.subtract(spaces.choices or spaces.actions, 1)
        is_outside = ((choices < 0) | (choices > last)).any(axis=1)
        if is_outside.any():
            raise ContractError(self.method, f"the action {actions[is_outside][0]}", f"one from 0 to {last}")
        if spaces.mask:
            is_legal = np.take_along_axis(observations[MASK], choices + spaces.branches.offsets, 1).all(axis=1)
            if not is_legal.all():
                wanted = "one that the mask allows: use self.legal"
                raise ContractError(self.method, f"the action {actions[~is_legal][0]}", wanted)
        return actions

    def probe(self, network: nn.Module, unpublished: tuple[str, ...], *, explores: bool) -> bool:
        """Try `act` on made-up observations, in both modes if it `explores`. Returns whether it gives values."""
        device = next(network.parameters()).device
        observations = np.ones_like(self.spaces.empty(2))

        def gives_values(exploration: Tensor | None) -> bool:
            with torch.no_grad(), _UnpublishedUses(network, unpublished) as uses:
                actions, values = self(network, to_tensors(observations.copy(), device), exploration)
            self.check_numbers(to_array(actions), None if values is None else to_array(values), observations)
            if uses.names:
                raise UsageError(
                    f"{self.method} uses {uses.names[0]}, which actors never get: take it out of `unpublished`"
                )
            return values is not None

        has_values = gives_values(None)
        if explores and gives_values(torch.tensor([0.25, 0.75], device=device)) != has_values:
            wanted = "them with and without exploration, or never"
            raise ContractError(self.method, "values in only one of its modes", wanted)
        return has_values

    def _check_finite(self, what: str, array: Array) -> None:
        if not np.isfinite(array).all():
            raise ContractError(self.method, f"NaN or infinity in {what}", "finite numbers")


class _UnpublishedUses(TorchFunctionMode):
    """Collects the `names` of the unpublished tensors that torch's functions compute with inside the block."""

    _DESCRIPTIONS = (int, torch.Size, torch.dtype, torch.device)
    """A call that returns one of these has only asked about a tensor."""

    def __init__(self, network: nn.Module, unpublished: tuple[str, ...]) -> None:
        self.names: list[str] = []
        tensors = network.state_dict(keep_vars=True)
        published = {id(tensor) for name, tensor in tensors.items() if not name.startswith(unpublished)}
        self._name_by_id = {id(tensor): name for name, tensor in tensors.items() if id(tensor) not in published}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not isinstance(result, self._DESCRIPTIONS):
            self._note([*args, *kwargs.values()])
        return result

    def _note(self, arguments: Iterable[Any]) -> None:
        for argument in arguments:
            if isinstance(argument, list | tuple):
                self._note(argument)
            elif id(argument) in self._name_by_id:
                self.names.append(self._name_by_id[id(argument)])


def _check_shape(method: str, what: str, value: Any, shape: tuple[int, ...]) -> None:
    if not (isinstance(value, Tensor) and value.shape == shape):
        raise ContractError(method, f"{_described(value)} as {what}", f"a tensor of shape {shape}")


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
