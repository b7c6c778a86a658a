"""Between a network's tensors and the arrays that are stored."""

import torch
from torch import Tensor, nn

from apex.agents.networks.encoders import Observations
from apex.core.arrays import Array, Tensors
from apex.errors import FormatError
from apex.replay.blocks import nest


def export_weights(network: nn.Module, *, without: tuple[str, ...] = ()) -> Tensors:
    """Copy a network's tensors into arrays, but for those whose names begin with one of `without`."""
    return {name: to_array(tensor) for name, tensor in network.state_dict().items() if not name.startswith(without)}


def load_weights(network: nn.Module, weights: Tensors, *, optional: tuple[str, ...] = ()) -> None:
    """Copy stored arrays into a network. The names that begin with one of `optional` may be missing."""
    try:
        missing, extra = network.load_state_dict({name: torch.from_numpy(weights[name]) for name in weights}, False)
    except RuntimeError as error:
        raise FormatError(f"the weights do not fit the network: {' '.join(str(error).split())}") from None
    misfits = [name for name in missing if not name.startswith(optional)] + extra
    if misfits:
        raise FormatError(f"the weights do not fit the network: only one of the two has {', '.join(misfits)}")


def to_array(tensor: Tensor) -> Array:
    """A contiguous copy."""
    if tensor.is_cpu:  # torch's own copy would give the interpreter lock away for each tensor.
        return tensor.numpy(force=True).copy()
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).numpy()


def to_tensors(observations: Array, device: torch.device) -> Observations:
    """A tensor, or nested dicts of them for a structured array."""
    if names := observations.dtype.names:
        return nest({name: torch.from_numpy(observations[name].copy()).to(device) for name in names})
    return torch.from_numpy(observations).to(device)
