"""Notices Python state that a function changes, which a graph of its tensors' operators would leave out."""

import random
from collections.abc import Iterable, Iterator, Sized

import numpy as np
from torch import Tensor, nn


def python_state(owners: Iterable[object]) -> dict[str, object]:
    """The global generators, and the attributes of these objects and their submodules, in a form that compares."""
    state: dict[str, object] = {"Python's global generator": random.getstate()}
    state["NumPy's global generator"] = repr(np.random.get_state())
    for number, (owner, name, value) in enumerate(_attributes(owners)):
        state[f"{type(owner).__name__}.{name}#{number}"] = _comparable(value)
    return state


def first_change(before: dict[str, object], after: dict[str, object]) -> str | None:
    return next((name.partition("#")[0] for name, value in after.items() if before.get(name) != value), None)


def _attributes(owners: Iterable[object]) -> Iterator[tuple[object, str, object]]:
    for owner in owners:
        for part in owner.modules() if isinstance(owner, nn.Module) else [owner]:
            yield from ((part, name, value) for name, value in getattr(part, "__dict__", {}).items())


def _comparable(value: object) -> object:
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, int | float | str):
        return repr(value)
    return len(value) if isinstance(value, Sized) and not isinstance(value, Tensor | type) else type(value)
