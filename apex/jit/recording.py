"""Records the operators that one call of a function runs, those of its backward pass and optimizer included.

torch's own tracers take 3 s to import. A recording takes milliseconds, so a process can find its code in the cache as
it starts. It is also plain data, so the compiler's process needs none of the user's code.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

TensorFunction = Callable[..., Sequence[Tensor]]

MOST_CALLS = 6_000
"""Each takes about 0.05 s to compile."""
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__)
"""These read a tensor's memory without running an operator."""


@dataclass(frozen=True)
class Variable:
    number: int


class Input(NamedTuple):
    variable: Variable
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Call(NamedTuple):
    operator: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: list[Variable | None]
    is_on_cpu: bool
    """Whether it makes tensors, and only on the CPU."""


class Graph(NamedTuple):
    inputs: list[Input]
    calls: list[Call]
    outputs: list[Variable]


class Recording(NamedTuple):
    graph: Graph
    state: list[Tensor]
    """What the function read or changed besides its arguments, such as parameters. In `inputs` it follows those."""
    obstacle: str | None
    """Why the graph cannot stand in for the function, if it cannot."""
    compile_obstacle: str | None
    """Why it cannot be compiled even so. A CUDA graph does not mind that."""


def record(function: TensorFunction, arguments: Sequence[Tensor]) -> tuple[Sequence[Tensor], Recording]:
    """The call is a real one, and runs to its end whatever obstacle it meets."""
    recorder = _Recorder([argument.clone(memory_format=torch.contiguous_format) for argument in arguments])
    with plain_operators(), _ReadDetector(recorder), recorder:
        outputs = function(*recorder.tensors[: len(arguments)])
    graph = Graph(recorder.inputs, recorder.calls, [recorder.variable(output) for output in outputs])
    if recorder.has_survivors(outputs) and (gc.collect(), recorder.has_survivors(outputs))[1]:
        recorder.obstacles.append("it keeps a new tensor for later, where it could change a buffer in place")
    state = recorder.tensors[len(arguments) :]
    return outputs, Recording(graph, state, next(iter(recorder.obstacles), None), recorder.compile_obstacle)


class _Recorder(TorchDispatchMode):
    """It knows a tensor by its place in memory, since autograd makes new objects for the ones that it saves."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs: list[Input] = []
        self.tensors: list[Tensor] = []
        self.calls: list[Call] = []
        self.obstacles: list[str] = []
        self._variables: dict[StorageWeakRef, dict[object, Variable]] = {}
        self._count = 0
        self._shares_memory = False
        for argument in arguments:
            self.variable(argument)

    @property
    def compile_obstacle(self) -> str | None:
        if self._shares_memory:
            return "two of its tensors share their memory, as the weights of cuDNN's recurrent layers do"
        if len(self.calls) > MOST_CALLS:
            return f"it has more than {MOST_CALLS:,} operators"
        return None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.obstacles and (obstacle := _obstacle(func, args, kwargs)):
            self.obstacles.append(obstacle)
        if self.obstacles:
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            with torch._C.DisableTorchFunction():  # This reading is not the function's own.
                name, arguments, keywords = "constant", (args[0].tolist(),), {"like": _layout(args[0])}
        else:
            name = str(func)
            arguments, keywords = tree_map(self._argument, (args, kwargs))
        result = func(*args, **kwargs)
        leaves = tree_leaves(result)
        results = [self._define(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
        devices = {leaf.device.type for leaf in leaves if isinstance(leaf, Tensor)}
        self.calls.append(Call(name, arguments, keywords, results, is_on_cpu=devices == {"cpu"}))
        return result

    def variable(self, tensor: Tensor) -> Variable:
        """A tensor that no recorded operator has made becomes an input."""
        views = self._variables.get(_memory(tensor), {})
        if variable := views.get(_view(tensor)):
            return variable
        if views:
            self._shares_memory = True
        self.inputs.append(Input(self._define(tensor), *_layout(tensor)))
        self.tensors.append(tensor)
        return self.inputs[-1].variable

    def has_survivors(self, outputs: Sequence[Tensor]) -> bool:
        expected = {_memory(tensor) for tensor in (*self.tensors, *outputs)}
        return any(not memory.expired() for memory in self._variables.keys() - expected)  # type: ignore[no-untyped-call]

    def _argument(self, value: object) -> object:
        """What the graph holds in the place of an operator's argument."""
        if isinstance(value, torch.UntypedStorage):  # Its values are not part of the graph.
            self._shares_memory = True
            return "storage"
        return self.variable(value) if isinstance(value, Tensor) else value

    def _define(self, tensor: Tensor) -> Variable:
        self._count += 1
        self._variables.setdefault(_memory(tensor), {})[_view(tensor)] = variable = Variable(self._count)
        return variable


class _ReadDetector(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS:
            self._recorder.obstacles.append(f"it reads a tensor's values with {func.__name__}")
        return func(*args, **kwargs or {})


def _obstacle(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str | None:
    leaves = tree_leaves((arguments, keywords))
    if torch.Tag.data_dependent_output in operator.tags or operator is torch.ops.aten.is_nonzero.default:
        return "it reads a tensor's value, as .item() or an `if` does"
    if torch.Tag.dynamic_output_shape in operator.tags and not _indexes_by_position(operator, arguments):
        return f"the shape of a result of {operator} depends on the data"
    if operator.namespace != "aten":
        return f"{operator} is not one of torch's operators on tensors"
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        return "it draws from a torch.Generator of its own"
    if any(leaf.layout != torch.strided for leaf in (*leaves, keywords) if isinstance(leaf, Tensor)):
        return "it uses a sparse tensor"
    return None


def _indexes_by_position(operator: Any, arguments: tuple[Any, ...]) -> bool:
    if operator is not torch.ops.aten.index.Tensor:
        return False
    return not any(index.dtype in (torch.bool, torch.uint8) for index in arguments[1] if index is not None)


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def _layout(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _view(tensor: Tensor) -> object:
    return tensor.storage_offset(), _layout(tensor)


@contextmanager
def plain_operators() -> Iterator[None]:
    """A distribution checks its arguments by reading their values, and oneDNN's fused LSTM cannot be compiled."""
    validates, fuses = Distribution._validate_args, torch._C._get_mkldnn_enabled()
    Distribution.set_default_validate_args(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validates)
        torch._C._set_mkldnn_enabled(fuses)
