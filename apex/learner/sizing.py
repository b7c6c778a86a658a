"""Refuses a network that cannot be trained or published, before it takes any memory."""

import math
from dataclasses import replace

import torch
from torch import nn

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
_COPIES = 5  # Online, target, gradient, and the optimizer's two moments.
_MANY_WEIGHTS = 1 << 25


def check_size(settings: Settings, spaces: EnvironmentSpec, device: torch.device) -> None:
    """Refuse a built-in agent's network if it is too large to publish, or to train in the memory that is free."""
    if not settings.agent_spec.is_built_in or find_encoder("mlp"):  # `_outline` needs the built-in mlp.
        return
    network, unpublished = _outline(settings, spaces)
    check_publishable(network, unpublished, settings)
    weights = sum(parameter.nbytes for parameter in network.parameters())
    needed = _COPIES * weights + _loss_bytes(settings) if device.type == "cpu" else weights
    free = free_memory()
    if needed > free:
        raise UsageError(
            f"training this network takes at least {size_text(needed)} of memory, and {size_text(free)} are free: "
            f"lower one of {_sizes(settings)}, learner.batch_size"
        )


def check_publishable(network: nn.Module, unpublished: tuple[str, ...], settings: Settings) -> None:
    """Refuse a network whose published weights do not fit into one Redis string."""
    tensors = [tensor for name, tensor in network.state_dict().items() if not name.startswith(unpublished)]
    whole = sum(tensor.nbytes for tensor in tensors)
    half = whole - sum(tensor.nbytes for tensor in tensors if tensor.dtype == torch.float32) // 2
    is_halved = settings.learner.publish_half and not settings.eval.share  # A candidate is scored as it is saved.
    published = half if is_halved else whole
    if published > MAX_PUBLISHED_BYTES:
        halving = "set learner.publish_half = true and eval.share = 0, or " if half <= MAX_PUBLISHED_BYTES else ""
        raise UsageError(
            f"the network's weights take {size_text(published)}, and at most {MAX_PUBLISHED_BYTES >> 20} MiB can be "
            f"published through Redis: {halving}lower one of {_sizes(settings)}"
        )


def _outline(settings: Settings, spaces: EnvironmentSpec) -> tuple[nn.Module, tuple[str, ...]]:
    """Build a network of the run's shapes, only to measure it. Returns it with its agent's `unpublished`."""
    if find_encoder(settings.network.encoder):  # A user's encoder may need real values, so the smallest stands in.
        settings = replace(settings, network=replace(settings.network, encoder="mlp", width=1, layers=1))
    # The meta device takes no memory, but its first use imports torch's compiler, which takes a second or more.
    with torch.device("meta" if _is_very_wide(settings, spaces) else "cpu") as device:
        agent = make_agent(settings, spaces, device)
        return agent.build_network(), agent.unpublished


def _is_very_wide(settings: Settings, spaces: EnvironmentSpec) -> bool:
    """Whether the network may have many weights, by a rough count that takes every layer to be the widest."""
    network, values = settings.network, settings.values()
    widths = [network.width] * max(1, network.layers) + [network.merge_width]
    for name in settings.tagged(Tag.SIZE):
        widths += values[name] if isinstance(values[name], list | tuple) else [values[name]]
    inputs = sum(sum(count for _, count in part.classes) or math.prod(part.shape) for part in spaces.leaves)
    if network.encoder == "mlp" and not network.layers:
        widths.append(inputs)
    elif network.encoder == "impala":
        widths.append(256 * network.impala_scale)
    outputs = spaces.actions * max(settings.agent.atoms, settings.agent.quantiles)
    widest = max(widths)
    return widest * (inputs + len(widths) * widest + outputs) > _MANY_WEIGHTS


def _loss_bytes(settings: Settings) -> int:
    """The memory of a quantile loss, which compares every quantile with every other."""
    windows = settings.windows()
    steps = windows.length if windows else 1
    pairs = settings.agent.quantiles**2 if settings.agent.head in ("qr", "iqn") else 0
    return settings.learner.batch_size * steps * pairs * torch.float32.itemsize


def _sizes(settings: Settings) -> str:
    """The names of the settings that this network's size follows."""
    if not settings.agent_spec.is_built_in:
        return "the sizes of its layers"
    encoder, agent = settings.network.encoder, settings.agent
    by_encoder = {"mlp": ["network.width", "network.layers"], "impala": ["network.impala_scale"], "nature": []}
    by_head = {"scalar": [], "c51": ["agent.atoms"], "qr": ["agent.quantiles"], "iqn": ["agent.quantiles"]}
    first = ["network.options"] if find_encoder(encoder) else by_encoder.get(encoder, ["network.width"])
    return ", ".join([*first, *settings.tagged(Tag.SIZE), *by_head[agent.head]])
