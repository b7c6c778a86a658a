"""What an agent's methods return, and the checks that say how one has failed to."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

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
    """The return expected from each observation. First priorities come from these, or else are the highest seen."""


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
    """They become columns of a CSV file, and names in a checkpoint."""
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w/-]*", name)):
            raise ContractError(method, f"the name {name!r}", "names of letters, digits, _, - and /")


def checked_optimizers(method: str, specs: Any, network: nn.Module) -> dict[str, OptimizerSpec]:
    """With lists of the parameters that can be trained. The name "" has those that no other has taken."""
    if not isinstance(specs, Mapping):
        raise ContractError(method, _described(specs), "a dict of apex.agents.OptimizerSpec")
    check_names(method, specs)
    free, checked = {id(parameter): parameter for parameter in network.parameters()}, {}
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


def check_choice(method: str, choice: Any, count: int, spaces: EnvironmentSpec) -> None:
    if not isinstance(choice, Choice):
        raise ContractError(method, _described(choice), "apex.agents.Choice(actions)")
    _check_shape(method, "actions", choice.actions, (count, *spaces.action_shape))
    if choice.values is not None:
        _check_shape(method, "values", choice.values, (count,))


def choice_as_arrays(
    method: str, choice: Choice, observations: Array, spaces: EnvironmentSpec
) -> tuple[Array, Array | None]:
    """It checks what `check_choice` cannot: the numbers. A Box's actions are clipped to its bounds."""
    values = None if choice.values is None else _finite(method, "values", choice.values)
    if spaces.bounds:
        return _finite(method, "actions", choice.actions).clip(*spaces.bounds.stored_limits), values
    if choice.actions.is_floating_point():
        raise ContractError(method, f"actions of {choice.actions.dtype}", "integers for a Discrete space")
    actions = choice.actions.cpu().numpy().astype(np.int64)
    rows, last = actions.reshape(len(actions), -1), np.subtract(spaces.choices or spaces.actions, 1)
    if (outside := actions[((rows < 0) | (rows > last)).any(axis=1)]).size:
        raise ContractError(method, f"the action {outside[0]}", f"one from 0 to {last}")
    if spaces.mask:
        is_legal = np.take_along_axis(observations[MASK], rows + spaces.branches.offsets, 1).all(axis=1)
        if not is_legal.all():
            raise ContractError(
                method, f"the action {actions[~is_legal][0]}", "one that the mask allows: use self.legal"
            )
    return actions, values


def _finite(method: str, what: str, tensor: Tensor) -> Array:
    if not np.isfinite(array := tensor.detach().to("cpu", torch.float32).numpy()).all():
        raise ContractError(method, f"NaN or infinity in {what}", "finite numbers")
    return array


def _check_shape(method: str, what: str, value: Any, shape: tuple[int, ...]) -> None:
    if not (isinstance(value, Tensor) and value.shape == shape):
        raise ContractError(method, f"{_described(value)} as {what}", f"a tensor of shape {shape}")


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
