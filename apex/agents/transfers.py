"""Takes batches to the device and results back, without making the host wait for a GPU."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from apex.core.arrays import Array


class PendingResult:
    """The priorities and metrics of K updates. Until it `is_ready`, reading it waits for the GPU, once for all K."""

    def __init__(self, learning_rates: list[float]) -> None:
        self._learning_rates = learning_rates
        self._updates: list[tuple[Tensor, list[str]]] = []
        self._copied: torch.Event | None = None

    def add(self, values: Tensor, metric_names: list[str]) -> None:
        """Start to bring an update's priorities and metrics to the host, before the next one overwrites them."""
        on_host = values if values.is_cpu else values.to("cpu", non_blocking=values.is_cuda)
        self._updates.append((on_host, metric_names))
        if values.is_cuda:
            self._copied = torch.cuda.current_stream(values.device).record_event()

    @property
    def is_ready(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    @property
    def priorities(self) -> Array:
        """[K, B]"""
        return self._results[0]

    @property
    def metrics(self) -> list[dict[str, float]]:
        """One dict for each update."""
        return self._results[1]

    @cached_property
    def _results(self) -> tuple[Array, list[dict[str, float]]]:
        if self._copied:
            self._copied.synchronize()
        priorities, metrics = [], []
        for (tensor, names), learning_rate in zip(self._updates, self._learning_rates, strict=True):
            values = tensor.numpy()
            priorities.append(values[: -len(names)])
            metrics.append(dict(zip(names, values[-len(names) :].tolist(), strict=True)))
            metrics[-1]["learning_rate"] = learning_rate
        return np.array(priorities), metrics


def to_device(values: Array | Tensor, device: torch.device) -> Tensor:
    """Copy an array to the device by way of pinned memory. From other memory, the copy would wait for the GPU."""
    if isinstance(values, Tensor):
        return values
    tensor = torch.from_numpy(values)
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def in_one_upload(arrays: list[Array], device: torch.device) -> list[Tensor]:
    """`to_device` for several arrays, as one copy of their bytes. Those with wider elements must come first."""
    on_host = [torch.from_numpy(array) for array in arrays]
    if device.type == "cpu":
        return on_host
    joined = to_device(np.concatenate([array.ravel().view(np.uint8) for array in arrays]), device)
    pieces = joined.split_with_sizes([array.nbytes for array in arrays])
    return [piece.view(like.dtype).view(like.shape) for piece, like in zip(pieces, on_host, strict=True)]
