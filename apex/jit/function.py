"""A function of tensors that starts eagerly, and switches to compiled code when that is ready."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

import torch
from torch import Tensor

from apex.jit.backend import Backend
from apex.jit.loading import CompiledGraph, UnlockedGraph, contiguous
from apex.jit.tracing import (
    Graph,
    TensorFunction,
    Trace,
    first_change,
    outer_variables,
    plain_operators,
    python_state,
    trace,
)

AUDIT_EVERY = 2_048
"""One call in so many is traced again, to notice a change that has come from outside, such as by the clock."""
_WAITING_OPERATORS = {
    "aten.normal.Tensor_Tensor",
    "aten.normal.float_Tensor",
    "aten._linalg_check_errors.default",
    "aten._linalg_eigh.default",
    "aten._linalg_svd.default",
}
"""These check a value on the host. Any other that waits for the GPU shows itself when the capture fails."""


class CompiledFunction:
    """What `Compiler.jit` returns. Whatever fails, it still runs the function eagerly.

    `_stage` is what the next call does: warm up, trace twice, run eagerly until there is code, then run that.
    Compiled code and CUDA graphs run none of the function's Python, so they are right only while that changes nothing.
    """

    def __init__(self, function: TensorFunction, backend: Backend, owners: Sequence[object]) -> None:
        self.is_compiled = False
        self._function = function
        self._eager = function
        self._backend = backend
        self._owners = owners
        self._stage: TensorFunction = self._warm_up
        self._trace: Trace
        self._code: Future[CompiledGraph] | None = None
        self._signature: list[object] = []
        self._cuda_graph: CudaGraph | None = None
        self._unlocked: UnlockedGraph | None = None
        self._variables: dict[str, object] = {}
        self._calls = 0

    @property
    def is_replayed(self) -> bool:
        """Whether its calls are now replays of a CUDA graph."""
        return self._cuda_graph is not None and self._cuda_graph.replays > 0

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        signature: list[object] = [(argument.shape, argument.dtype) for argument in arguments]
        self._signature = self._signature or signature
        if signature != self._signature:
            return self._function(*arguments)
        self._calls += 1
        if self._calls % AUDIT_EVERY == 0 and (self.is_compiled or self.is_replayed):
            return self._audit(*arguments)
        return self._stage(*arguments)

    def scan_at_once(self, columns: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """The outputs for as many of the columns' first rows as compiled code can take without coming back."""
        rows = len(columns[0])
        is_audited = self._calls % AUDIT_EVERY + rows >= AUDIT_EVERY
        if not (self._unlocked and self.is_compiled) or is_audited:
            return []
        if [((1, *column.shape[1:]), column.dtype) for column in columns] != self._signature:
            return []
        outputs = self._unlocked.scan(columns, rows)
        self._calls += len(outputs)
        if len(outputs) < rows:
            self._give_up_compiling("the compiled code has failed")
        return outputs

    def _warm_up(self, *arguments: Tensor) -> Sequence[Tensor]:
        """A first call may set things up that later ones do not."""
        outputs = self._function(*arguments)
        self._stage = self._trace_first
        return outputs

    def _trace_first(self, *arguments: Tensor) -> Sequence[Tensor]:
        with outer_variables() as self._variables:
            outputs, self._trace = self._checked_trace(arguments)
        self._stage = self._confirm
        return outputs

    def _confirm(self, *arguments: Tensor) -> Sequence[Tensor]:
        with outer_variables() as variables:
            outputs, again = self._checked_trace(arguments)
        if reason := self._graph_break(again):
            self._give_up(reason)
        elif changed := first_change(variables | self._variables, variables):
            self._give_up(f"it uses the variable {changed}, which changes from call to call")
        elif again.why_not_compilable:
            self._give_up_compiling(again.why_not_compilable)
        else:
            self._look_in_cache()
        return outputs

    def _look_in_cache(self) -> None:
        try:
            code = self._backend.find(self._trace.graph)
        except Exception as error:
            self._give_up_compiling(f"{type(error).__name__}: {error}")
            return
        if code:
            self._switch_to(code)
        else:
            self._stage = self._await_code
            self._eager = self._on_device(self._function)

    def _audit(self, *arguments: Tensor) -> Sequence[Tensor]:
        outputs, again = trace(self._function, arguments)
        if reason := self._graph_break(again):
            self._give_up(reason)
        return outputs

    def _graph_break(self, again: Trace) -> str | None:
        """Why the first trace cannot stand in for the function, in the light of a later one."""
        first = self._trace
        if reason := first.graph_break or again.graph_break:
            return reason
        if repr(again.graph) != repr(first.graph):  # In text, NaN equals NaN.
            return "it does not run the same operators with the same numbers each time"
        if [tensor.data_ptr() for tensor in again.state] != [tensor.data_ptr() for tensor in first.state]:
            return "a tensor that it uses has been replaced, where it could be changed in place"
        return None

    def _checked_trace(self, arguments: Sequence[Tensor]) -> tuple[Sequence[Tensor], Trace]:
        before = python_state(self._owners)
        outputs, traced = trace(self._function, arguments)
        if changed := first_change(before, python_state(self._owners)):
            reason = f"it changes {changed}, where it may change only tensors, in place"
            traced = traced._replace(graph_break=reason)
        return outputs, traced

    def _await_code(self, *arguments: Tensor) -> Sequence[Tensor]:
        if self._code is None and self._backend.seconds_left <= 0:
            self._code = self._backend.submit(self._trace.graph)
            while self._backend.wait and not self._code.done() and self._backend.wait():
                wait([self._code], timeout=0.1)
        if self._code and self._code.done():
            if error := self._code.exception():
                self._backend.say_why_not(error)
                self._stage = self._eager
            else:
                self._switch_to(self._code.result())
            return self._stage(*arguments)
        started = time.monotonic()
        outputs = self._eager(*arguments)
        self._backend.seconds_left -= time.monotonic() - started
        return outputs

    def _switch_to(self, code: CompiledGraph) -> None:
        state = self._trace.state
        compiled: TensorFunction
        if isinstance(code, UnlockedGraph):
            code.bind(state)
            compiled = self._unlocked = code
        else:
            compiled = self._on_device(lambda *arguments: code([*map(contiguous, arguments), *state]))
        self._stage = self._or_eagerly(compiled)
        self._eager = self._function
        self.is_compiled = True

    def _on_device(self, function: TensorFunction) -> TensorFunction:
        """Wraps it in a CUDA graph if it can. Most of a GPU's gain is from that, and it needs no compiler."""
        if self._backend.device.type != "cuda":
            return function
        if reason := _why_not_capturable(self._trace.graph):
            self._backend.say_why_not_replayed(reason)
            return function
        self._cuda_graph = CudaGraph(function, self._backend)
        return self._cuda_graph

    def _or_eagerly(self, function: TensorFunction) -> TensorFunction:
        def run(*arguments: Tensor) -> Sequence[Tensor]:
            try:
                return function(*arguments)
            except Exception as error:
                self._give_up_compiling(str(error).strip().partition("\n")[0])
            return self._function(*arguments)

        return run

    def _give_up(self, reason: str) -> None:
        self._backend.say_why_not(reason)
        if self._backend.device.type == "cuda":
            self._backend.say_why_not_replayed(reason)
        self._stage = self._function
        self._cuda_graph = None
        self.is_compiled = False

    def _give_up_compiling(self, reason: str) -> None:
        self._backend.say_why_not(reason)
        self._stage = self._on_device(self._function)
        self.is_compiled = False


def _why_not_capturable(graph: Graph) -> str | None:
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
    """Replays a function's kernels on a GPU with one launch. A call's outputs last until the next call."""

    def __init__(self, function: TensorFunction, backend: Backend) -> None:
        self.replays = 0
        self._function = function
        self._backend = backend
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
            self._backend.say_replayed()
        return self._outputs

    def _capture(self) -> None:
        """Captures the kernels without running them. The prefetcher goes on copying meanwhile, on its own stream."""
        device = self._backend.device
        # torch captures on the current GPU, and after a failure it does not go back to the stream that it left.
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream()), plain_operators():
            graph = torch.cuda.CUDAGraph()
            stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            try:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._outputs = self._function(*self._arguments)
                self._graph = graph
            except RuntimeError as error:
                self._has_failed = True
                cause = str(error.__context__ or error).strip().partition("\n")[0]
                self._backend.say_why_not_replayed(f"the capture failed ({cause})")
