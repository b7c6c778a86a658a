"""Replays a function's kernels on a GPU with one launch."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from apex.agents.compiling.recording import Graph, TensorFunction, plain_operators

log = logging.getLogger(__name__)

_USE_THE_HOST = ("constant", "aten.normal.Tensor_Tensor", "aten.normal.float_Tensor", "aten.linalg_", "aten._linalg_")
"""These copy from the host, or check a value there."""


def can_be_captured(graph: Graph) -> bool:
    """A capture would freeze the value of a tensor on the host, and fails at an operator that waits for the GPU."""
    is_on_gpu = all(each.device.type == "cuda" for each in graph.inputs)
    return is_on_gpu and not any(call.operator.startswith(_USE_THE_HOST) for call in graph.calls)


class CudaGraph:
    """Each call runs the function once. Its outputs last until the next call."""

    def __init__(self, function: TensorFunction, device: torch.device) -> None:
        self._function = function
        self._device = device
        self._arguments: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._has_failed = False

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        if not self._arguments:  # A first call loads kernels and takes workspaces, which a capture may not do.
            self._arguments = [argument.clone(memory_format=torch.contiguous_format) for argument in arguments]
            return self._function(*self._arguments)
        torch._foreach_copy_(self._arguments, list(arguments))
        if self._graph is None and not self._has_failed:
            self._capture()
        if self._graph is None:
            return self._function(*self._arguments)
        self._graph.replay()
        return self._outputs

    def _capture(self) -> None:
        """It runs nothing. The prefetcher goes on copying batches meanwhile, on its own thread and stream."""
        # torch captures on the current GPU, and after a failure it does not go back to the stream that it left.
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.current_stream()), plain_operators():
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
            try:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._outputs = self._function(*self._arguments)
                self._graph = graph
            except RuntimeError as error:
                self._has_failed, cause = True, str(error.__context__ or error).strip().partition("\n")[0]
                log.warning("a CUDA graph could not be captured, so its kernels are launched one by one: %s", cause)
