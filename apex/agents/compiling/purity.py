"""Notices Python state that a function changes, which a graph of its tensors' operators would leave out."""

import random
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np
from torch import Tensor, nn

_DEPTH, _WIDTH = 3, 256
"""How far it looks into the containers and objects that an attribute holds."""


def python_state(owners: Iterable[object]) -> dict[str, object]:
    """The global generators, and the attributes of these objects and their submodules, in a form that compares."""
    state: dict[str, object] = {"Python's global generator": random.getstate()}
    state["NumPy's global generator"] = repr(np.random.get_state())
    parts = (part for owner in owners for part in (owner.modules() if isinstance(owner, nn.Module) else [owner]))
    for number, part in enumerate(parts):
        attributes = dict(getattr(part, "__dict__", {}))
        attributes |= attributes.pop("_parameters", {}) | attributes.pop("_buffers", {})
        for name, value in attributes.items():
            state[f"{type(part).__name__}.{name}#{number}"] = _comparable(value, _DEPTH)
    return state


def first_change(before: dict[str, object], after: dict[str, object]) -> str | None:
    return next((name.partition("#")[0] for name, value in after.items() if before.get(name) != value), None)


def _comparable(value: object, depth: int) -> object:
    if isinstance(value, Tensor):  # Its values may change in place, but it must stay where it is.
        return id(value), value.data_ptr()
    if isinstance(value, int | float | str):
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
