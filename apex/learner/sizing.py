"""Refuses a network that cannot be trained or published, before it takes any memory."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from apex.agents.registry import make_agent
from apex.config.encoders import find_encoder
from apex.config.schema import Tag
from apex.config.settings import Settings
from apex.core.host import free_memory
from apex.core.spaces import EnvironmentSpec
from apex.errors import UsageError
from apex.report.text import size_text

MAX_PUBLISHED_BYTES = 511 << 20
"""A Redis string ends at 512 MiB, and the tensors' names need some of it."""
_CPU = torch.device("cpu")
_COPIES = 5  # Online, target, gradient, and the optimizer's two moments.
_SMALL_BYTES = 64 << 20


def check_size(settings: Settings, spaces: EnvironmentSpec, device: torch.device) -> None:
    if not settings.agent_spec.is_built_in:
        return
    check_publishable(network := _outline(settings, spaces), make_agent(settings, spaces, _CPU).unpublished, settings)
    weights = sum(parameter.nbytes for parameter in network.parameters())
    needed = _COPIES * weights + _loss_bytes(settings) if device.type == "cpu" else weights
    if needed > (free := free_memory()):
        raise UsageError(
            f"training this network takes at least {size_text(needed)} of memory, and {size_text(free)} are free: "
            f"lower one of {_sizes(settings)}, learner.batch_size"
        )


def check_publishable(network: nn.Module, unpublished: tuple[str, ...], settings: Settings) -> None:
    tensors = [tensor for name, tensor in network.state_dict().items() if not name.startswith(unpublished)]
    whole = sum(tensor.nbytes for tensor in tensors)
    half = whole - sum(tensor.nbytes for tensor in tensors if tensor.dtype == torch.float32) // 2
    is_halved = settings.learner.publish_half and not settings.eval.share  # A candidate is scored as it is saved.
    if (published := half if is_halved else whole) > MAX_PUBLISHED_BYTES:
        halving = "set learner.publish_half = true and eval.share = 0, or " if half <= MAX_PUBLISHED_BYTES else ""
        raise UsageError(
            f"the network's weights take {size_text(published)}, and at most {MAX_PUBLISHED_BYTES >> 20} MiB can be "
            f"published through Redis: {halving}lower one of {_sizes(settings)}"
        )


def _outline(settings: Settings, spaces: EnvironmentSpec) -> nn.Module:
    """A network of the same shapes. A user's encoder may need real values, so the smallest one stands in for it."""
    if find_encoder(settings.network.encoder):
        settings = replace(settings, network=replace(settings.network, encoder="mlp", width=1, layers=1))
    # The meta device takes no memory, but its first use imports torch's compiler, which takes seconds.
    with suppress(MemoryError), _Allowance(_SMALL_BYTES):
        return _build(settings, spaces, _CPU)
    with torch.device("meta") as meta:
        return _build(settings, spaces, meta)


def _build(settings: Settings, spaces: EnvironmentSpec, device: torch.device) -> nn.Module:
    network: nn.Module = make_agent(settings, spaces, device).build_network()
    return network


class _Allowance(TorchFunctionMode):
    """Raises `MemoryError` before the weights, which all begin as `torch.empty`, would pass a total size."""

    def __init__(self, size: int) -> None:
        self._left = size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty:
            self._left -= func(*args, **(kwargs or {}) | {"device": "meta"}).nbytes
            if self._left < 0:
                raise MemoryError
        return func(*args, **kwargs or {})


def _loss_bytes(settings: Settings) -> int:
    """A quantile loss compares every quantile with every other."""
    steps = windows.length if (windows := settings.windows()) else 1
    pairs = settings.agent.quantiles**2 if settings.agent.head in ("qr", "iqn") else 0
    return settings.learner.batch_size * steps * pairs * torch.float32.itemsize


def _sizes(settings: Settings) -> str:
    """The settings that this network's size follows."""
    if not settings.agent_spec.is_built_in:
        return "the sizes of its layers"
    encoder, agent = settings.network.encoder, settings.agent
    by_encoder = {"mlp": ["network.width", "network.layers"], "impala": ["network.impala_scale"], "nature": []}
    by_head = {"scalar": [], "c51": ["agent.atoms"], "qr": ["agent.quantiles"], "iqn": ["agent.quantiles"]}
    first = ["network.options"] if find_encoder(encoder) else by_encoder.get(encoder, ["network.width"])
    return ", ".join([*first, *settings.tagged(Tag.SIZE), *by_head[agent.head]])
