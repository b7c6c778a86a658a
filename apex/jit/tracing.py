"""Traces the operators that one call of a function runs, and notices what such a trace would leave out.

A trace includes the backward pass and the optimizer. It takes milliseconds, where torch's own tracers take 3 s to
import, so a process finds its code in the cache as it starts. It is also plain data, so the compiler's process needs
none of the user's code.
"""

import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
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
_DEPTH, _WIDTH = 3, 256
"""How far `python_state` looks into the containers and objects that an attribute holds."""
_LIBRARIES = {"apex", "numpy", "torch", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Variable:
    number: int


class Input(NamedTuple):
    variable: Variable
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class OperatorCall(NamedTuple):
    operator: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: list[Variable | None]
    is_on_cpu: bool
    """Whether it makes tensors, and only on the CPU."""


class Graph(NamedTuple):
    inputs: list[Input]
    calls: list[OperatorCall]
    outputs: list[Variable]


class Trace(NamedTuple):
    graph: Graph
    state: list[Tensor]
    """What the function read or changed besides its arguments, such as parameters. In `inputs` it follows those."""
    graph_break: str | None
    """Why the graph cannot stand in for the function, if it cannot."""
    why_not_compilable: str | None
    """Why it cannot be compiled even so. It can still be replayed as a CUDA graph."""


def trace(function: TensorFunction, arguments: Sequence[Tensor]) -> tuple[Sequence[Tensor], Trace]:
    """Calls the function, and returns its outputs and its trace. The call runs to its end even if the graph breaks."""
    tracer = _Tracer([argument.clone(memory_format=torch.contiguous_format) for argument in arguments])
    with plain_operators(), _ReadDetector(tracer), tracer:
        outputs = function(*tracer.tensors[: len(arguments)])
    graph = Graph(tracer.inputs, tracer.calls, [tracer.variable(output) for output in outputs])
    if tracer.has_survivors(outputs):
        gc.collect()  # They may only be garbage in a cycle.
        if tracer.has_survivors(outputs):
            tracer.break_graph("it keeps a new tensor for later, where it could change a buffer in place")
    return outputs, Trace(graph, tracer.tensors[len(arguments) :], tracer.graph_break, tracer.why_not_compilable)


def self_test() -> None:
    """Raises if tracing does not work with this version of torch, before a real update can be broken off midway."""
    one = torch.ones(1, device="cpu")
    _, traced = trace(lambda x: [x + one], [one])
    if traced.graph_break or len(traced.graph.calls) != 1 or len(traced.state) != 1:
        raise RuntimeError(traced.graph_break or "the trace of a sum is wrong")


class _Tracer(TorchDispatchMode):
    """Lists the operators that run. It knows a tensor by its memory, since autograd saves tensors as new objects."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs: list[Input] = []
        self.tensors: list[Tensor] = []
        self.calls: list[OperatorCall] = []
        self.graph_break: str | None = None
        self._variables: dict[StorageWeakRef, dict[object, Variable]] = {}
        self._count = 0
        self._shares_memory = False
        for argument in arguments:
            self.variable(argument)

    @property
    def why_not_compilable(self) -> str | None:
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
        call = None
        with self._breaking_on_error():
            call = self._begin_call(func, args, kwargs)
        result = func(*args, **kwargs)
        if call:
            with self._breaking_on_error():
                self._end_call(call, result)
        return result

    def break_graph(self, reason: str | None) -> None:
        """Stop tracing. The first reason is kept."""
        self.graph_break = self.graph_break or reason

    @contextmanager
    def _breaking_on_error(self) -> Iterator[None]:
        """A fault of the tracer's own must not interrupt the function."""
        try:
            yield
        except Exception as error:
            self.break_graph(f"tracing has failed ({type(error).__name__}: {error})")

    def _begin_call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> OperatorCall | None:
        """The call without its results, or None once the graph is broken."""
        self.break_graph(_graph_break_reason(operator, args, kwargs))
        if self.graph_break:
            return None
        if operator is torch.ops.aten.lift_fresh.default:
            with torch._C.DisableTorchFunction():  # This reading is not the function's own.
                return OperatorCall("constant", (args[0].tolist(),), {"like": _layout(args[0])}, [], is_on_cpu=False)
        arguments, keywords = tree_map(self._argument, (args, kwargs))
        return OperatorCall(str(operator), arguments, keywords, [], is_on_cpu=False)

    def _end_call(self, call: OperatorCall, result: object) -> None:
        leaves = tree_leaves(result)
        results = [self._define(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
        devices = {leaf.device.type for leaf in leaves if isinstance(leaf, Tensor)}
        self.calls.append(call._replace(results=results, is_on_cpu=devices == {"cpu"}))

    def variable(self, tensor: Tensor) -> Variable:
        """The tensor's name in the graph. One that no traced operator has made becomes an input."""
        views = self._variables.get(_memory(tensor), {})
        if variable := views.get(_view(tensor)):
            return variable
        if views:
            self._shares_memory = True
        self.inputs.append(Input(self._define(tensor), *_layout(tensor)))
        self.tensors.append(tensor)
        return self.inputs[-1].variable

    def has_survivors(self, outputs: Sequence[Tensor]) -> bool:
        """Whether a tensor that the function has made is still alive, other than its outputs."""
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
        variable = Variable(self._count)
        self._variables.setdefault(_memory(tensor), {})[_view(tensor)] = variable
        return variable


class _ReadDetector(TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS:
            self._tracer.break_graph(f"it reads a tensor's values with {func.__name__}")
        return func(*args, **kwargs or {})


def _graph_break_reason(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str | None:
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
    """Turns off what a graph cannot hold: distributions' checks, which read values, and oneDNN's fused LSTM."""
    validates = Distribution._validate_args
    fuses = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validates)
        torch._C._set_mkldnn_enabled(fuses)


def python_state(owners: Iterable[object]) -> dict[str, object]:
    """The global generators, and the attributes of these objects and their submodules, in a form that compares."""
    state: dict[str, object] = {"Python's global generator": random.getstate()}
    state["NumPy's global generator"] = repr(np.random.get_state())
    parts = (part for owner in owners for part in (owner.modules() if isinstance(owner, nn.Module) else [owner]))
    for number, part in enumerate(parts):
        attributes = {name: value for name, value in vars(type(part)).items() if not name.startswith("__")}
        attributes |= getattr(part, "__dict__", {})
        attributes |= attributes.pop("_parameters", {}) | attributes.pop("_buffers", {})
        for name, value in attributes.items():
            state[f"{type(part).__name__}.{name}#{number}"] = _comparable(value, _DEPTH)
    return state


@contextmanager
def outer_variables() -> Iterator[dict[str, object]]:
    """Collects the global and enclosed variables of each function that is called in the block, as it finds them.

    It leaves the libraries' own functions out, and collects nothing while a profiler runs.
    """
    variables: dict[str, object] = {}
    inner: set[CodeType] = set()  # What these functions enclose was made in the block, and does not outlast it.

    def note(frame: FrameType, event: str, _: object) -> None:
        module = frame.f_globals.get("__name__", "")
        if event != "call" or module.partition(".")[0] in _LIBRARIES:
            return
        code = frame.f_code
        values = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
        if code not in inner:
            values |= {name: frame.f_locals.get(name) for name in code.co_freevars}
        inner.update(constant for constant in code.co_consts if isinstance(constant, CodeType))
        for name, value in values.items():
            key = f"{name}#{module}.{code.co_qualname}"
            if key not in variables and not isinstance(value, ModuleType):
                variables[key] = _comparable(value, _DEPTH)

    if sys.getprofile():
        yield variables
        return
    sys.setprofile(note)
    try:
        yield variables
    finally:
        sys.setprofile(None)


def first_change(before: dict[str, object], after: dict[str, object]) -> str | None:
    """The name of the first entry that differs between two results of `python_state` or `outer_variables`."""
    return next((name.partition("#")[0] for name, value in after.items() if before.get(name) != value), None)


def _comparable(value: object, depth: int) -> object:
    if isinstance(value, Tensor):  # Its values may change in place, but it must stay where it is.
        return id(value), value.data_ptr()
    if isinstance(value, int | float | str | count):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    if isinstance(value, random.Random):
        return value.getstate()
    if not depth or callable(value):  # A module is callable, and is looked at by itself.
        return type(value)
    inner = value if isinstance(value, Mapping | list | tuple | set | deque) else getattr(value, "__dict__", ())
    members = islice(inner.values() if isinstance(inner, Mapping) else inner, _WIDTH)
    return type(value), len(inner), [_comparable(member, depth - 1) for member in list(members)]
