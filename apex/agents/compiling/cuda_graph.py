"""Replays a function's kernels on a GPU with one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex.agents.compiling.recording import TensorFunction


class CudaGraph:
    """Each call runs the function once. Its outputs last until the next call."""

    def __init__(self, function: TensorFunction) -> None:
        self._function = function
        self._arguments: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        if not self._arguments:  # A first call loads kernels and takes workspaces, which a capture may not do.
            self._arguments = [argument.clone() for argument in arguments]
            return self._function(*self._arguments)
        torch._foreach_copy_(self._arguments, list(arguments))
        if self._graph is None:
            # The prefetcher goes on copying batches meanwhile, on its own thread and stream.
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                self._outputs = self._function(*self._arguments)
            self._graph = graph
        self._graph.replay()
        return self._outputs
