"""Named arrays as safetensors bytes, for weights and checkpoints. Loading them runs no code."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from apex.errors import ApexError, FormatError

Array = NDArray[Any]
Tensors = dict[str, Array]
WEIGHTS_PREFIX = "online."
"""Begins the names, in a checkpoint, of what a policy can load."""
AVERAGE_PREFIX = "average."
"""Begins the names of those weights' moving averages."""
STATISTICS = "apex_statistics"
"""Is part of the name of each tensor that normalises observations or rewards."""
IMITATED = "is_imitated"
"""A column that a batch has while some of its items are to be imitated."""


class DivergedError(ApexError):
    """Training produced a NaN or an infinity."""

    def __init__(self, where: str) -> None:
        super().__init__(
            f"training diverged: {where} is not finite. The published weights and the checkpoints are the last "
            "good ones. Try a lower optimizer.learning_rate or agent.reward_scale"
        )


def encode(tensors: Tensors, metadata: Mapping[str, str] | None = None) -> bytes:
    """Serialise as safetensors. Raises `DivergedError` rather than store a value that is not finite."""
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise DivergedError(f"tensor {name!r}")
    return safetensors.numpy.save(tensors, dict(metadata or {}) or None)


def with_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """The tensors whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def halved(tensors: Tensors) -> Tensors:
    """Convert to float16, except statistics, which need their digits, and tensors whose values are beyond it."""
    limit = float(np.finfo(np.float16).max)
    return {
        name: tensor.astype(np.float16)
        if tensor.dtype == np.float32 and STATISTICS not in name and (np.abs(tensor) <= limit).all()
        else tensor
        for name, tensor in tensors.items()
    }


def decode(data: bytes, what: str) -> Tensors:
    try:
        return safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise FormatError(f"{what} is damaged: {error}") from None


def checksum(tensors: Tensors, description: str) -> str:
    crc = zlib.crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(tensor.tobytes(), zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), crc))
    return f"{crc:08x}"
