"""Replays a function's kernels on a GPU with one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex.jit.compiler import Compiler
from apex.jit.recording import Graph, TensorFunction, plain_operators

_WAITING_OPERATORS = {
    "aten.normal.Tensor_Tensor",
    "aten.normal.float_Tensor",
    "aten._linalg_check_errors.default",
    "aten._linalg_eigh.default",
    "aten._linalg_svd.default",
}
"""These check a value on the host. Any other that waits for the GPU shows itself when the capture fails."""


def capture_obstacle(graph: Graph) -> str | None:
    """Why the graph cannot be captured, if that is known beforehand.

    A replay repeats only the GPU's work, so a tensor on the host would keep the value that it had at the capture.
    """
    if any(each.device.type == "cpu" for each in graph.inputs):
        return "it uses a tensor that is on the CPU"
    for call in graph.calls:
        if call.operator == "constant":
            return "it makes a tensor from Python's or NumPy's numbers, where it could keep one as a buffer"
        if call.is_on_cpu:
            return f"it runs {call.operator} on the CPU"
        if call.operator in _WAITING_OPERATORS:
            return f"{call.operator} waits for the GPU"
    return None


class CudaGraph:
    """Each call runs the function once. Its outputs last until the next call."""

    def __init__(self, function: TensorFunction, compiler: Compiler) -> None:
        self.replays = 0
        self._function = function
        self._compiler = compiler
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
        self.replays += 1
        if self.replays == 1:
            self._compiler.say_replayed()
        return self._outputs

    def _capture(self) -> None:
        """It runs nothing. The prefetcher goes on copying batches meanwhile, on its own thread and stream."""
        device = self._compiler.device
        # torch captures on the current GPU, and after a failure it does not go back to the stream that it left.
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()), plain_operators():
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
            try:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._outputs = self._function(*self._arguments)
                self._graph = graph
            except RuntimeError as error:
                self._has_failed = True
                cause = str(error.__context__ or error).strip().partition("\n")[0]
                self._compiler.say_why_not_replayed(f"the capture failed ({cause})")
