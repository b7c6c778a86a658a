"""A function of tensors that starts eagerly, and switches to compiled code when that is ready."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

from torch import Tensor

from apex.jit.compiler import Compiler
from apex.jit.cuda_graph import CudaGraph, capture_obstacle
from apex.jit.loading import Kernel
from apex.jit.purity import first_change, outer_variables, python_state
from apex.jit.recording import Recording, TensorFunction, record

SECONDS_BEFORE_COMPILING = 20.0
"""Compiling costs about a minute of one core. A function that has not yet used this much may never repay that."""
AUDIT_EVERY = 2_048
"""One call in so many is recorded again, to notice a change that has come from outside, such as by the clock."""


class CompiledFunction:
    """`owners` are the objects whose attributes the function might change. Whatever fails, it still runs eagerly.

    `_stage` is what the next call does: warm up, record twice, run eagerly until there is code, then run that.
    Compiled code and CUDA graphs run none of the function's Python, so they are right only while that changes nothing.
    """

    def __init__(self, function: TensorFunction, compiler: Compiler, owners: Sequence[object]) -> None:
        self.is_compiled = False
        self._function = self._eager = function
        self._compiler = compiler
        self._owners = owners
        self._stage: TensorFunction = self._warm_up
        self._recording: Recording
        self._code: Future[Kernel] | None = None
        self._seconds_left = 0.0 if compiler.wait or compiler.device.type == "cuda" else SECONDS_BEFORE_COMPILING
        self._signature: list[object] = []
        self._cuda_graph: CudaGraph | None = None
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

    def _warm_up(self, *arguments: Tensor) -> Sequence[Tensor]:
        """A first call may set things up that later ones do not."""
        outputs, self._stage = self._function(*arguments), self._record
        return outputs

    def _record(self, *arguments: Tensor) -> Sequence[Tensor]:
        with outer_variables() as self._variables:
            outputs, self._recording = self._checked_recording(arguments)
        self._stage = self._confirm
        return outputs

    def _confirm(self, *arguments: Tensor) -> Sequence[Tensor]:
        with outer_variables() as variables:
            outputs, again = self._checked_recording(arguments)
        if obstacle := self._obstacle(again):
            self._give_up(obstacle)
        elif changed := first_change(variables | self._variables, variables):
            self._give_up(f"it uses the variable {changed}, which changes from call to call")
        elif again.compile_obstacle:
            self._give_up_compiling(again.compile_obstacle)
        elif kernel := self._compiler.find(again.graph):
            self._switch_to(kernel)
        else:
            self._stage, self._eager = self._await_code, self._on_device(self._function)
        return outputs

    def _audit(self, *arguments: Tensor) -> Sequence[Tensor]:
        outputs, again = record(self._function, arguments)
        if obstacle := self._obstacle(again):
            self._give_up(obstacle)
        return outputs

    def _obstacle(self, again: Recording) -> str | None:
        """Why the first recording cannot stand in for the function, in the light of a later one."""
        first = self._recording
        if obstacle := first.obstacle or again.obstacle:
            return obstacle
        if repr(again.graph) != repr(first.graph):  # In text, NaN equals NaN.
            return "it does not run the same operators with the same numbers each time"
        if [tensor.data_ptr() for tensor in again.state] != [tensor.data_ptr() for tensor in first.state]:
            return "a tensor that it uses has been replaced, where it could be changed in place"
        return None

    def _checked_recording(self, arguments: Sequence[Tensor]) -> tuple[Sequence[Tensor], Recording]:
        before = python_state(self._owners)
        outputs, recording = record(self._function, arguments)
        if changed := first_change(before, python_state(self._owners)):
            recording = recording._replace(obstacle=f"it changes {changed}, where it may change only tensors, in place")
        return outputs, recording

    def _await_code(self, *arguments: Tensor) -> Sequence[Tensor]:
        if self._code is None and self._seconds_left <= 0:
            self._code = self._compiler.submit(self._recording.graph)
            while self._compiler.wait and not self._code.done() and self._compiler.wait():
                wait([self._code], timeout=0.1)
        if self._code and self._code.done():
            if error := self._code.exception():
                self._compiler.say_why_not(error)
                self._stage = self._eager
            else:
                self._switch_to(self._code.result())
            return self._stage(*arguments)
        started, outputs = time.monotonic(), self._eager(*arguments)
        self._seconds_left -= time.monotonic() - started
        return outputs

    def _switch_to(self, kernel: Kernel) -> None:
        state = self._recording.state
        compiled = self._on_device(lambda *arguments: kernel([*map(_contiguous, arguments), *state]))
        self._stage, self._eager = self._or_eagerly(compiled), self._function
        self.is_compiled = True

    def _on_device(self, function: TensorFunction) -> TensorFunction:
        """On CUDA, most of the gain is from launching all kernels at once, which needs no compiler."""
        if self._compiler.device.type != "cuda":
            return function
        if obstacle := capture_obstacle(self._recording.graph):
            self._compiler.say_why_not_replayed(obstacle)
            return function
        self._cuda_graph = CudaGraph(function, self._compiler)
        return self._cuda_graph

    def _or_eagerly(self, function: TensorFunction) -> TensorFunction:
        def run(*arguments: Tensor) -> Sequence[Tensor]:
            try:
                return function(*arguments)
            except RuntimeError as error:
                self._give_up_compiling(str(error).strip().partition("\n")[0])
            return self._function(*arguments)

        return run

    def _give_up(self, reason: str) -> None:
        self._compiler.say_why_not(reason)
        if self._compiler.device.type == "cuda":
            self._compiler.say_why_not_replayed(reason)
        self._stage = self._function
        self._cuda_graph = None
        self.is_compiled = False

    def _give_up_compiling(self, reason: str) -> None:
        self._compiler.say_why_not(reason)
        self._stage = self._on_device(self._function)
        self.is_compiled = False


def _contiguous(tensor: Tensor) -> Tensor:
    """`contiguous` lets go of the interpreter lock even with nothing to do, and another thread may then keep it."""
    return tensor if tensor.is_contiguous() else tensor.contiguous()
