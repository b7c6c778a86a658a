"""Brings batches to the learner's device, and results back, without holding its updates up."""

from contextlib import nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from apex.core.arrays import Array
from apex.replay.reader import Columns, Stacks


class DeviceTransfer:
    """On CUDA, batches are decoded into pinned memory, and cross on a stream of their own with frames unstacked."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.Stream(device) if device.type == "cuda" else None
        self.stacks_frames = self._stream is not None

    def enter_thread(self) -> None:
        """A new thread would otherwise take memory on the first GPU."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)

    def allocate(self, size: int) -> Array:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._stream is not None).numpy()

    def send(self, columns: Columns) -> dict[str, Tensor]:
        """For the prefetching thread. Once it returns, the tensors are whole and the arrays free."""
        arrays = [part for column in columns.values() for part in (column if isinstance(column, Stacks) else [column])]
        with nullcontext() if self._stream is None else self._stream:
            distinct = {id(array): array for array in arrays}
            sent = {key: self._cross(array) for key, array in distinct.items()}
            tensors = {
                name: _stack(*(sent[id(part)] for part in column)) if isinstance(column, Stacks) else sent[id(column)]
                for name, column in columns.items()
            }
        if self._stream is not None:
            self._stream.synchronize()
            for tensor in tensors.values():  # Its memory must not be handed out again while an update reads it.
                tensor.record_stream(torch.cuda.default_stream(self.device))
        return tensors

    def _cross(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=self._stream is not None)


def to_device(values: Array | Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for all that the GPU has been given to do."""
    if isinstance(values, Tensor):
        return values
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class PendingResult:
    """An update's priorities, then its metrics of these `names`. Until it `is_ready`, reading it waits for the GPU."""

    def __init__(self, results: Tensor, names: list[str], known: dict[str, float]) -> None:
        self._names = names
        self._known = known
        self._results = results if results.is_cpu else results.to("cpu", non_blocking=results.is_cuda)
        self._copied = torch.cuda.current_stream(results.device).record_event() if results.is_cuda else None

    @property
    def is_ready(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    @property
    def priorities(self) -> Array:
        return self._values[: -len(self._names)]

    @property
    def metrics(self) -> dict[str, float]:
        return dict(zip(self._names, self._values[-len(self._names) :].tolist(), strict=True)) | self._known

    @cached_property
    def _values(self) -> Array:
        if self._copied:
            self._copied.synchronize()
        return np.array(self._results.numpy())


def _stack(rows: Tensor, indices: Tensor) -> Tensor:
    items = torch.arange(len(rows), device=rows.device).view(-1, *[1] * (indices.ndim - 1))
    return rows[items, indices]
