"""Values that pass for either of two types, since environments differ in which one they expect."""

from copy import deepcopy
from typing import Any

import numpy as np


class DiscreteAction(int):
    """An int, with the attributes of the NumPy integer that `Discrete.sample` gives, such as `item` and `shape`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.int64(self), name)

    def __copy__(self) -> "DiscreteAction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # It may be sent to a process that has no apex.


class ListOrTuple(list[Any]):
    """An array of the settings. TOML has no tuples, and many environments want one, such as for a shape."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` goes by this as well as by the real type."""
        return tuple

    def __add__(self, other: Any) -> Any:
        if isinstance(other, list):
            return ListOrTuple([*self, *other])
        return (*self, *other) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return (*other, *self) if type(other) is tuple else NotImplemented

    def __eq__(self, other: object) -> Any:
        return list(self) == list(other) if isinstance(other, list | tuple) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return list(self) != list(other) if isinstance(other, list | tuple) else NotImplemented

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "ListOrTuple":
        return ListOrTuple(deepcopy(list(self), memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)
