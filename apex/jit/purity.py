"""Notices Python state that a function changes, which a graph of its tensors' operators would leave out."""

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, islice
from types import CodeType, FrameType, ModuleType

import numpy as np
from torch import Tensor, nn

_DEPTH, _WIDTH = 3, 256
"""How far it looks into the containers and objects that an attribute holds."""
_LIBRARIES = {"apex", "numpy", "torch", *sys.stdlib_module_names}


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
